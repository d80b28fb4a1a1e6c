"""Runs a test's body on several ranks, each forked from this process with PyTorch loaded."""

import faulthandler
import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import tempfile
import time
from datetime import timedelta

import torch
import torch._dynamo  # once here, and not in every rank that makes an optimizer
import torch.distributed as dist

import ferrule._connect.groups.changing
import ferrule._connect.groups.forming
import ferrule.torch  # noqa: F401

FORK = multiprocessing.get_context("fork")
PATIENCE = 60

torch.set_num_threads(1)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_ranks(body, size, killed=()):
    """Calls `body(rank)` in each. The ranks in `killed` must die, and the others succeed."""

    def be(rank):
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)
        body(rank)

    processes = [FORK.Process(target=be, args=(rank,)) for rank in range(size)]
    expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
    for process in processes:
        process.start()
    try:
        running = {process.sentinel: rank for rank, process in enumerate(processes)}
        while running:
            rank = running.pop(multiprocessing.connection.wait(running)[0])
            processes[rank].join()
            if (status := processes[rank].exitcode) != expected[rank]:
                time.sleep(0.5)  # for the others to print their side
                raise AssertionError(f"rank {rank} ended with {status}")
    finally:
        for process in processes:
            process.kill()
            process.join()


def on_ranks(size=3, *, killed=(), init=True):
    """The test gets `rank`, and `folder` if it asks. With `init` the default group is there."""

    def decorate(test):
        parameters = inspect.signature(test).parameters

        def body(folder, arguments, rank):
            if init:
                join(rank, size, f"file://{folder}/store")
            test(rank, **arguments, **({"folder": folder} if "folder" in parameters else {}))
            if dist.is_initialized():
                dist.destroy_process_group()

        @functools.wraps(test)
        def forking(**arguments):
            with tempfile.TemporaryDirectory() as folder:
                run_ranks(functools.partial(body, folder, arguments), size, killed)

        kept = [each for name, each in parameters.items() if name not in ("rank", "folder")]
        forking.__signature__ = inspect.Signature(kept)
        return forking

    return decorate


def join(rank, size, method, seconds=PATIENCE, **options):
    dist.init_process_group("ferrule", method, timedelta(seconds=seconds), size, rank, **options)


def signal_to(folder, name):
    """With `wait_for`, an order between ranks that does not use the group."""
    open(f"{folder}/{name}", "w").close()


def wait_for(folder, *names):
    while not all(os.path.exists(f"{folder}/{name}") for name in names):
        time.sleep(0.005)


def total_of(value, group=None):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def sockets(state):
    """This process's TCP sockets: the local address of each, and the bytes that it has sent."""
    listing = subprocess.check_output(["ss", "-HOntpi", "state", state], text=True)
    for line in listing.splitlines():
        if f"pid={os.getpid()}," in line:
            sent = line.partition("bytes_sent:")[2].split()[:1]
            yield line.split()[2].rpartition(":")[0], int(sent[0]) if sent else 0


def listening():
    return {host for host, _ in sockets("listening")}
