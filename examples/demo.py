"""Three jobs between processes on this host: weights, cache blocks, and training through a death.

    python examples/demo.py

Every result is checked. It needs NumPy; PyTorch's tensors take the same calls.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import time

import numpy as np

import ferrule

PATIENCE = 120
LAYERS, WIDTH = 12, 512
PAGES, PAGE_BYTES, WANTED = 512, 16 << 10, 128
MEMBERS, STEPS, VICTIM, FATAL_STEP = 4, 6, 2, 3

spawn = multiprocessing.get_context("spawn")


def check(condition, what):
    if not condition:
        raise SystemExit(f"wrong result: {what}")


@contextlib.contextmanager
def peer(function):
    """A connection to a new process that runs `function(address)`."""
    with ferrule.listen("127.0.0.1:0") as listener:
        process = spawn.Process(target=function, args=(str(listener.address),), daemon=True)
        process.start()
        with listener.accept(timeout=PATIENCE) as connection:
            yield connection
        process.join()


def new_model(seed):
    random = np.random.default_rng(seed)
    shapes = {"attention": (WIDTH, 4 * WIDTH), "norm": (WIDTH,), "output": (WIDTH, WIDTH)}
    return {
        f"layers.{layer}.{name}": random.random(shape, np.float32)
        for layer in range(LAYERS)
        for name, shape in shapes.items()
    }


def trainer(address):
    weights = new_model(seed=1)
    with ferrule.connect(address) as connection:
        connection.recv()
        connection.send_tree(weights)


def show_weights():
    weights = new_model(seed=0)
    with peer(trainer) as connection:
        start = time.perf_counter()
        connection.send(b"ready")
        connection.recv_tree(into=weights)
        took = time.perf_counter() - start
        transport = connection.transport
    for name, array in new_model(seed=1).items():
        check(np.array_equal(weights[name], array), name)
    size = sum(array.nbytes for array in weights.values())
    print(f"Weights: {len(weights)} arrays, {size / 1e6:.0f} MB, updated in place", end=" ")
    print(f"over {transport} in {took * 1e3:.0f} ms")


def new_cache(seed):
    return np.random.default_rng(seed).integers(256, size=(LAYERS, PAGES, PAGE_BYTES), dtype="u1")


def cache_owner(address):
    cache = new_cache(seed=1)
    with ferrule.connect(address) as connection, connection.expose(cache) as region:
        connection.send(region.key)
        connection.recv()  # the notice that every block has landed


def offsets_of(pages):
    return (np.arange(LAYERS)[:, None] * PAGES + pages).ravel() * PAGE_BYTES


def show_blocks():
    cache = new_cache(seed=0)
    theirs, ours = (np.random.permutation(PAGES)[:WANTED] for _ in range(2))
    with peer(cache_owner) as connection:
        key = connection.recv()
        start = time.perf_counter()
        connection.get_many(
            key, offsets_of(theirs), PAGE_BYTES, into=cache, at=offsets_of(ours), notify=b"done"
        )
        took = time.perf_counter() - start
    check(np.array_equal(cache[:, ours], new_cache(seed=1)[:, theirs]), "blocks")
    print(f"Blocks: {LAYERS * WANTED} scattered pages of {PAGE_BYTES >> 10} KiB,", end=" ")
    print(f"read in one call in {took * 1e3:.0f} ms")


def member(address, rank):
    """Its gradient is all 10 ** rank, so that the digits of a sum show who took part."""
    gradient = np.full(1 << 20, 10**rank, np.float32)
    total = np.empty_like(gradient)
    group = ferrule.Group(address, rank=rank, size=MEMBERS, timeout=PATIENCE)
    step, expected = 1, sum(10**other for other in range(MEMBERS))
    while step <= STEPS:
        try:
            group.barrier()  # so that the death finds every survivor at the same step
            if (rank, step) == (VICTIM, FATAL_STEP):
                os.kill(os.getpid(), signal.SIGKILL)
            group.allreduce(gradient, out=total)
        except ferrule.GroupBroken as error:
            group = group.shrink()
            expected -= sum(10**lost for lost in error.lost)
            news = f"  rank {min(error.lost)} was killed; {group.size} members go on"
        else:
            check((total == expected).all(), f"the sum of step {step}")
            news = f"  step {step}: {group.size} members, sum {total[0]:.0f}"
            step += 1
        if rank == 0:
            print(news, flush=True)
    group.close()


def show_allreduce():
    print("Allreduce: each member adds a digit", flush=True)
    with socket.socket() as reserved:  # keeps a free port for rank 0
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        members = [
            spawn.Process(target=member, args=(address, rank), daemon=True)
            for rank in range(MEMBERS)
        ]
        for process in members:
            process.start()
        for rank, process in enumerate(members):
            process.join()
            check(process.exitcode == (-signal.SIGKILL if rank == VICTIM else 0), f"rank {rank}")


if __name__ == "__main__":
    show_weights()
    show_blocks()
    show_allreduce()
