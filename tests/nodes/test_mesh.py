"""Sixteen processes that all dial all at once."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.interop.ucx_support import eventually

SIZE = 16
WORKER = Path(__file__).with_name("mesh_worker.py")


@pytest.fixture(scope="module")
def workers():
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(SIZE):
            pipe = subprocess.PIPE
            worker = subprocess.Popen([sys.executable, WORKER], stdin=pipe, stdout=pipe, text=True)
            started.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert hear(started) == ["ready"] * SIZE
        yield started


def hear(workers):
    return [json.loads(worker.stdout.readline()) for worker in workers]


def ask(workers, orders):
    for worker, order in zip(workers, orders, strict=True):
        print(json.dumps(order), file=worker.stdin, flush=True)
    return hear(workers)


def sockets_of(workers):
    count = 0
    for worker in workers:
        for entry in os.scandir(f"/proc/{worker.pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                count += int(entry.name) > 2 and os.readlink(entry).startswith("socket:")
    return count


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize(("seed", "longest_delay"), list(enumerate([0, 0.002, 0.02, 0.1, 0.3])))
def test_they_end_with_exactly_120_connections(workers, transport, seed, longest_delay):
    addresses = ask(workers, [[rank, seed, transport, longest_delay] for rank in range(SIZE)])
    assert ask(workers, [addresses] * SIZE) == ["exchanged"] * SIZE
    # As the kernel counts them: a listener for each node, and two ends for each connection.
    eventually(lambda: sockets_of(workers) == SIZE + 2 * 120)
    assert ask(workers, [None] * SIZE) == [SIZE - 1] * SIZE
    assert ask(workers, [None] * SIZE) == ["ready"] * SIZE
