import os
import signal

import dask
import pytest
from distributed import Client, LocalCluster, Security
from distributed.comm import Comm

from tests.certificates import Authority, name_in
from tests.dask import namespace
from tests.dask.cluster import PATIENCE, Cluster
from tests.dask.workloads import WORKLOADS

SIDE = 720


@pytest.fixture(scope="module")
def cluster():
    with namespace.second_host() as far, Cluster("ferrule", far) as cluster:
        yield cluster.start()


def transports_by_peer(client):
    def on_worker(dask_worker):
        comms = [comm for comm in Comm._instances if not comm.closed()]
        return dask_worker.name, {comm.peer_address: comm.extra_info["transport"] for comm in comms}

    return dict(client.run(on_worker).values())


def addresses(client):
    return {
        name: address for address, name in client.run(lambda dask_worker: dask_worker.name).items()
    }


@pytest.mark.parametrize("name", WORKLOADS)
def test_results_match_numpy_and_pandas(cluster, name):
    workload = WORKLOADS[name](SIDE)
    workload.check(cluster.client.compute(workload.apply(workload.source())).result(PATIENCE))


def test_workers_use_shm_within_a_host_and_tcp_between_hosts(cluster):
    client = cluster.client
    data = client.submit(bytes, 1 << 20, workers=["near-1"])
    for name in ("near-2", "far"):
        assert client.submit(len, data, workers=[name], pure=False).result(PATIENCE) == 1 << 20
    places, transports = addresses(client), transports_by_peer(client)
    assert places["far"].startswith(f"ferrule://{namespace.FAR}:")
    assert transports["near-2"][places["near-1"]] == "shm"
    assert transports["far"][places["near-1"]] == "tcp"


@pytest.mark.parametrize(
    ("name", "victim"), [("transpose-sum", "near-1"), ("rechunk", "far"), ("shuffle", "near-2")]
)
def test_results_match_when_a_worker_is_killed_midway(cluster, name, victim):
    def die_when_a_peer_calls_about_data(dask_worker):
        def die(**_):
            os.kill(os.getpid(), signal.SIGKILL)

        if dask_worker.name == victim:
            dask_worker.handlers.update(get_data=die, shuffle_receive=die)

    client, workload = cluster.client, WORKLOADS[name](SIDE)
    client.wait_for_workers(3, timeout=PATIENCE)
    client.run(die_when_a_peer_calls_about_data)
    workload.check(client.compute(workload.apply(workload.source())).result(PATIENCE))
    assert cluster.workers[victim].wait(PATIENCE) == -signal.SIGKILL
    cluster.add_worker(f"{victim}-again")


def test_local_cluster_needs_only_the_protocol():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(protocol="ferrule", **options) as local, Client(local) as client:
        assert local.scheduler_address.startswith("ferrule://127.0.0.1:")
        data = client.submit(bytes, 1 << 20, workers=[0])
        assert client.submit(len, data, workers=[1]).result(PATIENCE) == 1 << 20
        assert set(transports_by_peer(client)[1].values()) == {"shm"}


def test_roles_keep_their_own_certificates_under_required_encryption(tmp_path):
    def names_of_peers():
        comms = [comm for comm in Comm._instances if not comm.closed()]
        assert all(comm._connection.encrypted for comm in comms)
        return [comm.extra_info["peercert"] for comm in comms]

    authority, files = Authority(tmp_path), {}
    for role in "scheduler", "worker", "client":
        files[f"tls_{role}_cert"], files[f"tls_{role}_key"] = authority.issue(role, "DNS:dask")
    security = Security(require_encryption=True, tls_ca_file=authority.file, **files)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.comm.ferrule.transports": ["tcp"]}),
        LocalCluster(protocol="ferrule", security=security, **options) as local,
        Client(local) as client,
    ):
        data = client.submit(bytes, 1 << 20, workers=[0])
        assert client.submit(len, data, workers=[1]).result(PATIENCE) == 1 << 20
        for certificates in client.run(names_of_peers).values():
            assert set(map(name_in, certificates)) == {"scheduler", "worker"}
        [comm] = [each.comm for each in local.scheduler.client_comms.values()]
        assert name_in(comm.extra_info["peercert"]) == "client"
        with pytest.raises(OSError, match="the client does not use ssl"):
            Client(local.scheduler_address, set_as_default=False)
