"""Dask's tcp:// beside ferrule://, taking turns in one run. See docs/performance.md.

python -m benchmarks.dask_comms [comms] [workloads]
"""

import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import time
import warnings

import dask
import numpy as np
from distributed import wait
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import to_serialize

from tests.dask import namespace
from tests.dask.cluster import PATIENCE, Cluster
from tests.dask.workloads import WORKLOADS

ROUNDS = 5
PINGS = 1500
ARRAYS = 8
ARRAY_SIZE = 64 << 20
SIDE = 3600  # of a matrix of int64, which makes 104 MB
PORTS = {"tcp": 8786, "ferrule": 8787}
ROUTES = {
    "tcp://": ("tcp", None),
    "ferrule://": ("ferrule", None),
    "ferrule:// held to TCP": ("ferrule", ["tcp"]),
}


def report(title, figures):
    """The first entry is the baseline. A ratio is taken within each round."""

    def spread(values):
        return f"{statistics.median(values):.3g} [{min(values):.3g}-{max(values):.3g}]"

    print(title)
    baseline = next(iter(figures.values()))
    for name, values in figures.items():
        ratios = [value / base for value, base in zip(values, baseline, strict=True)]
        ratio = "" if values is baseline else f"ratio {spread(ratios)}"
        print(f"  {name:24}{spread(values):24}{ratio}", flush=True)


def in_turn(names, round_number):
    return list(names)[:: -1 if round_number % 2 else 1]


async def serve():
    async def acknowledge(comm):
        with contextlib.suppress(CommClosedError):
            while True:
                await comm.read()
                await comm.write({"status": "OK"})

    for scheme, port in PORTS.items():
        await listen(f"{scheme}://127.0.0.1:{port}", acknowledge)
    await asyncio.Event().wait()


async def round_trip(comm, message, count):
    """The mean time, after one to warm up."""
    for number in range(1 + count):
        if number == 1:
            start = time.perf_counter()
        await comm.write(message)
        await comm.read()
    return (time.perf_counter() - start) / count


async def compare_comms():
    comms = {}
    for name, (scheme, transports) in ROUTES.items():
        with dask.config.set({"distributed.comm.ferrule.transports": transports}):
            comms[name] = await connect(f"{scheme}://127.0.0.1:{PORTS[scheme]}")
    array = {"data": to_serialize(np.random.default_rng(1).random(ARRAY_SIZE // 8))}
    small, large = ({name: [] for name in comms} for _ in range(2))
    for number in range(ROUNDS):
        for name in in_turn(comms, number):
            small[name].append(await round_trip(comms[name], {"op": "ping"}, PINGS) * 1e6)
            large[name].append(ARRAY_SIZE / await round_trip(comms[name], array, ARRAYS) / 1e9)
    report("small round trip, microseconds", small)
    report("64 MiB array, GB/s", large)
    for comm in comms.values():
        await comm.close()


def comms():
    with subprocess.Popen([sys.executable, "-m", __spec__.name, "serve"]) as server:
        try:
            asyncio.run(compare_comms())
        finally:
            server.kill()


def time_workload(client, workload, source, check):
    def task_count():
        return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    idle = task_count()
    start = time.perf_counter()
    result = client.persist(workload.apply(source))
    wait(result, timeout=PATIENCE)
    seconds = time.perf_counter() - start
    if check:
        workload.check(client.compute(result).result(PATIENCE))
    del result
    while task_count() > idle:  # or the next round would find its results ready
        assert time.perf_counter() < start + PATIENCE
        time.sleep(0.01)
    return seconds


def workloads():
    warnings.filterwarnings("ignore", "Sending large graph")
    with namespace.second_host() as far, contextlib.ExitStack() as stack:
        clients = {
            f"{scheme}://": stack.enter_context(Cluster(scheme, far, port)).start().client
            for scheme, port in PORTS.items()
        }
        for title, kind in WORKLOADS.items():
            workload, sources, seconds = kind(SIDE), {}, {name: [] for name in clients}
            for name, client in clients.items():
                with client.as_current():
                    sources[name] = client.persist(workload.source())
                    wait(sources[name], timeout=PATIENCE)
                    client.rebalance()
                    time_workload(client, workload, sources[name], check=True)
            for number in range(ROUNDS):
                for name in in_turn(clients, number):
                    with clients[name].as_current():
                        took = time_workload(clients[name], workload, sources[name], check=False)
                    seconds[name].append(took)
            report(f"{title}, seconds", seconds)


if __name__ == "__main__":
    parts = {"comms": comms, "workloads": workloads, "serve": lambda: asyncio.run(serve())}
    if not namespace.is_inside():
        os.execvp("env", namespace.isolated(sys.executable, "-m", __spec__.name, *sys.argv[1:]))
    for part in sys.argv[1:] or ("comms", "workloads"):
        parts[part]()
