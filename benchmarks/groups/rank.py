"""One process of a team. It sleeps on a socket until it is told to time a case."""

import json
import os
import socket
import sys
import time

import numpy as np

KIB, MIB = 1 << 10, 1 << 20
CASES = {
    "barrier": ("barrier", 0),
    "all_reduce 8 B": ("all_reduce", 8),
    "all_reduce 64 KiB": ("all_reduce", 64 * KIB),
    "all_reduce 1 MiB": ("all_reduce", MIB),
    "all_reduce 64 MiB": ("all_reduce", 64 * MIB),
    "async all_reduce 8 B": ("waited", 8),
    "async all_reduce 8 MiB beside Python": ("beside_python", 8 * MIB),
    "all_gather 8 B": ("all_gather", 8),
    "all_gather 1 MiB": ("all_gather", MIB),
    "broadcast 8 B": ("broadcast", 8),
    "broadcast 1 MiB": ("broadcast", MIB),
    "DDP step": ("ddp", 0),
}


def compute_until(done):
    """Holds the GIL, and looks up about ten times a millisecond."""
    while not done():
        sum(number * number for number in range(2000))


class Library:
    """`calls` has, for each kind of case, a function of the data and of room for all ranks'."""

    wrap = staticmethod(lambda array: array)

    def training_step(self):
        return None

    def close(self):
        pass


class Torch(Library):
    def __init__(self, backend, folder, rank, ranks):
        import torch
        import torch.distributed as dist

        if backend == "ferrule":
            import ferrule.torch  # noqa: F401

        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
        self.wrap, self.close = torch.from_numpy, dist.destroy_process_group
        self.barrier = dist.barrier

        def beside_python(data, _):
            work = dist.all_reduce(data, async_op=True)
            compute_until(work.is_completed)
            work.wait()

        self.calls = {
            "all_reduce": lambda data, _: dist.all_reduce(data),
            "waited": lambda data, _: dist.all_reduce(data, async_op=True).wait(),
            "beside_python": beside_python,
            "all_gather": lambda data, out: dist.all_gather_single(out, data),
            "broadcast": lambda data, _: dist.broadcast(data, 0),
        }

    def training_step(self):
        """2.1 million parameters, so 8 MiB of gradients, on a batch of 4."""
        import torch
        from torch import nn

        torch.manual_seed(0)
        layers = [part for _ in range(8) for part in (nn.Linear(512, 512), nn.ReLU())]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=2)
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(4, 512)

        def step(*_):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()

        for _ in range(3):  # DDP rebuilds its buckets after the first step.
            step()
        return step


class Group(Library):
    def __init__(self, _, folder, rank, ranks):
        import ferrule

        # The team has a network of its own, so the port need only differ from the other teams'.
        port = 7000 + int(os.path.basename(folder))
        group = ferrule.Group(f"127.0.0.1:{port}", rank=rank, size=ranks)
        self.barrier, self.close = group.barrier, group.close

        def beside_python(data, _):
            operation = group.iallreduce(data)
            compute_until(operation.done)
            operation.wait()

        self.calls = {
            "all_reduce": lambda data, _: group.allreduce(data),
            "waited": lambda data, _: group.iallreduce(data).wait(),
            "beside_python": beside_python,
            "all_gather": lambda data, out: group.allgather(data, out=out),
            "broadcast": lambda data, _: group.broadcast(data),
        }


class Mpi(Library):
    def __init__(self, *_):
        from mpi4py import MPI

        world, in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        self.barrier = world.Barrier
        self.calls = {
            "all_reduce": lambda data, _: world.Allreduce(in_place, data),
            "waited": lambda data, _: world.Iallreduce(in_place, data).Wait(),
            "beside_python": lambda data, _: compute_until(world.Iallreduce(in_place, data).Test),
            "all_gather": lambda data, out: world.Allgather(data, out),
            "broadcast": lambda data, _: world.Bcast(data, 0),
        }


LIBRARIES = {"gloo": Torch, "ferrule": Torch, "Group": Group, "mpi4py": Mpi}


def prepare(library, kind, size, rank, ranks):
    """A call and its arguments. Its result is checked here, once."""
    if kind == "barrier":
        return library.barrier, ()
    if kind == "ddp":
        return library.training_step(), ()
    pattern = np.arange(1, min(size // 4, 1024) + 1, dtype=np.float32)
    data = np.tile(pattern * (rank + 1), size // pattern.nbytes)
    out = np.zeros(len(data) * ranks if kind == "all_gather" else 0, np.float32)
    call, arguments = library.calls[kind], (library.wrap(data), library.wrap(out))
    call(*arguments)
    if kind == "all_gather":
        result, factors = out, np.arange(1, ranks + 1)
    else:
        result, factors = data, np.array([1 if kind == "broadcast" else ranks * (ranks + 1) // 2])
    if not (
        result.reshape(len(factors), -1, len(pattern)) == factors[:, None, None] * pattern
    ).all():
        raise SystemExit(f"{kind} of {size} bytes gave a wrong result")
    data[:] = 0  # so that repeated sums stay finite
    return call, arguments


def mean_time(barrier, call, arguments, count):
    barrier()
    call(*arguments)
    barrier()
    start = time.perf_counter()
    for _ in range(count):
        call(*arguments)
    return (time.perf_counter() - start) / count


def main(name, folder, ranks, rank=None):
    ranks, rank = int(ranks), int(rank or os.environ["OMPI_COMM_WORLD_RANK"])
    library, prepared = LIBRARIES[name](name, folder, rank, ranks), {}
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(f"{folder}/control")
        for case, count in map(json.loads, link.makefile()):
            if case not in prepared:
                prepared = {case: prepare(library, *CASES[case], rank, ranks)}
            seconds = prepared[case][0] and mean_time(library.barrier, *prepared[case], count)
            link.sendall(json.dumps(seconds).encode() + b"\n")
    library.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
