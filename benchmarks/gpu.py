"""Times one tensor from a GPU in one process to a GPU in another: python -m benchmarks.gpu"""

import argparse
import datetime
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed

import ferrule

PATIENCE = 120
WARM_UPS = 2


def ways(link: ferrule.Connection, tensor: Any, sends: bool) -> dict[str, Callable[[], object]]:
    """Gloo sends only from host memory, but it broadcasts from a GPU."""
    host = torch.empty_like(tensor, device="cpu")

    def receive_by_hand() -> None:
        link.recv_into(host)
        host.to(tensor.device)

    return {
        "ferrule": lambda: link.send(tensor) if sends else link.recv_into(tensor),
        "by hand": (lambda: link.send(tensor.cpu())) if sends else receive_by_hand,
        "Gloo": lambda: distributed.broadcast(tensor, 0),
    }


def side(rank: int, address: Any, store: str, arguments: argparse.Namespace) -> dict[str, float]:
    """`address` is a listener for rank 0, which sends."""
    link = ferrule.connect(address) if rank else address.accept(timeout=PATIENCE)
    patience = datetime.timedelta(seconds=PATIENCE)
    distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    tensor = torch.full((arguments.mebibytes << 20,), 1 - rank, dtype=torch.uint8)
    tensor = tensor.to(arguments.device)
    seconds = {}
    with link:
        for name, move in ways(link, tensor, rank == 0).items():
            times = []
            for _ in range(WARM_UPS + arguments.repeats):
                start = time.perf_counter()
                move()
                if tensor.is_cuda:
                    torch.cuda.synchronize()
                if rank:
                    link.send(b"")
                else:
                    link.recv(timeout=PATIENCE)
                times.append(time.perf_counter() - start)
            seconds[name] = statistics.median(times[WARM_UPS:])
            if not tensor.all():
                raise RuntimeError("the tensor did not arrive")
    distributed.destroy_process_group()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    on_gpu = arguments.device.startswith("cuda")
    print(f"{arguments.mebibytes} MiB on {torch.cuda.get_device_name() if on_gpu else 'the host'}")
    for transport in "shm", "tcp":
        with (
            tempfile.TemporaryDirectory() as folder,
            ferrule.listen(f"{transport}://127.0.0.1:0") as listener,
        ):
            store = f"file://{folder}/store"
            peer = multiprocessing.get_context("spawn").Process(
                target=side, args=(1, str(listener.address), store, arguments), daemon=True
            )
            peer.start()
            seconds = side(0, listener, store, arguments)
            peer.join(PATIENCE)
        for name, taken in seconds.items():
            rate, ratio = (arguments.mebibytes << 20) / taken / 1e9, seconds["by hand"] / taken
            label = name if name == "Gloo" else f"{name} over {transport}"
            print(f"{label:18}{rate:7.2f} GB/s {ratio:6.2f} times by hand")


if __name__ == "__main__":
    main()
