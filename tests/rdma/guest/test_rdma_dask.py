"""The guest has no outside network. Its scheduler and workers share a process, to start sooner."""

import asyncio
import os

import pytest

from tests.rdma.guest.support import A, B


@pytest.mark.timeout(400)
@pytest.mark.provider("siw")  # either would do, and that guest has less to run
def test_small_dask_cluster_runs_over_rdma():
    import dask
    from distributed import Client, Scheduler, Worker
    from distributed.comm import Comm

    data = os.urandom(500_000)
    local = {"protocol": "ferrule", "dashboard_address": "127.0.0.1:0"}

    async def run():
        async with (
            Scheduler(host=A, port=0, dashboard=False, **local) as scheduler,
            Worker(scheduler.address, host=A, name="a", nthreads=1, **local) as a,
            Worker(scheduler.address, host=B, name="b", nthreads=1, **local) as b,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            first = await client.scatter(data, workers=["a"])
            doubled = client.submit(bytes.__add__, first, first, workers=["b"])
            assert await client.submit(bytes.upper, doubled, workers=["a"]) == data.upper() * 2
            assert len(a.transfer_incoming_log) == len(b.transfer_incoming_log) == 1
            assert {comm.extra_info["transport"] for comm in Comm._instances} == {"rdma"}

    config = {
        "distributed.comm.ferrule.transports": ["rdma"],
        "distributed.comm.timeouts.connect": "200s",
        "distributed.admin.system-monitor.interval": "1h",
        "distributed.admin.tick.interval": "1h",
        "distributed.admin.low-level-log-length": 10,
        "distributed.worker.memory.monitor-interval": "1h",
        "distributed.worker.profile.enabled": False,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    with dask.config.set(config):
        asyncio.run(run())
