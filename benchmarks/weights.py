"""Publishes a model's weights to readers that update in place: ferrule beside Gloo's broadcast.

ferrule runs `publish` of examples/publish_weights.py. Gloo broadcasts every tensor, all started at
once. A time runs until the trainer knows that every reader has the weights, which are then checked.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import ferrule
from benchmarks.tables import print_table
from examples.publish_weights import publish

TRANSPORTS = "shm", "tcp"
WAYS = *TRANSPORTS, "gloo"


def join(rank, options, folder):
    """Returns the weights, in memory of their own rather than mapped from the file."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    weights = {name: value.clone() for name, value in load_file(options.file).items()}
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), options.readers + 1, rank
    )
    return weights


def turns(options):
    """Round 0 warms up."""
    for number in range(options.rounds + 1):
        for index in range(len(WAYS)):
            yield number, WAYS[(number + index) % len(WAYS)]


def broadcast(weights):
    for work in [dist.broadcast(value, 0, async_op=True) for value in weights.values()]:
        work.wait()
    dist.barrier()


def read(rank, options, folder, address):
    weights = join(rank, options, folder)
    expected = load_file(options.file)
    trainers = {name: ferrule.connect(address, transports=[name]) for name in TRANSPORTS}
    for _, way in turns(options):
        for value in weights.values():
            value.zero_()
        dist.barrier()
        if way == "gloo":
            broadcast(weights)
        else:
            version, _ = trainers[way].recv_tree(into=(None, weights))
            trainers[way].send_tree(version)
        dist.barrier()  # so that checking takes no core from a reader that is still timed
        if not all(torch.equal(value, expected[name]) for name, value in weights.items()):
            raise SystemExit(f"{way} delivered wrong weights")
    dist.barrier()


def measure(options, folder, listener):
    weights, times = join(0, options, folder), {way: [] for way in WAYS}
    readers = [listener.accept(timeout=120) for _ in range(options.readers * len(TRANSPORTS))]
    for number, way in turns(options):
        chosen = [reader for reader in readers if reader.transport == way]
        dist.barrier()
        start = time.perf_counter()
        if way == "gloo":
            broadcast(weights)
        else:
            publish(chosen, number, weights)
        times[way].append(time.perf_counter() - start)
        dist.barrier()
    dist.barrier()
    size = sum(value.nbytes for value in weights.values())
    print(f"{len(weights)} tensors, {size / 1e6:.0f} MB, {options.readers} readers\n")
    return {way: values[1:] for way, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a model.safetensors")
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ferrule.listen("127.0.0.1:0") as listener:
        shared = options, folder, str(listener.address)
        processes = [
            spawn.Process(target=read, args=(rank + 1, *shared), daemon=True)
            for rank in range(options.readers)
        ]
        for process in processes:
            process.start()
        times = measure(options, folder, listener)
        for process in processes:
            process.join(60)
        dist.destroy_process_group()
    rows = {
        "Gloo" if way == "gloo" else f"ferrule {way}": [
            {"ms": 1e3 * ours, "times Gloo's speed": gloo / ours}
            for ours, gloo in zip(times[way], times["gloo"], strict=True)
        ]
        for way in WAYS
    }
    print_table("library", rows)


if __name__ == "__main__":
    main()
