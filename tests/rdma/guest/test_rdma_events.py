"""What fabrics and adapters report: failovers, faults, refusals and timeouts.

Where the software devices never say such a thing, the test changes or makes up their report.
"""

import contextlib
import errno
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule import sidr
from ferrule._runtime.reactor import get_reactor
from ferrule._transports.rdma import async_events, cm, endpoints, paths, receives, sysfs
from ferrule._transports.rdma import verbs as bindings
from ferrule._transports.rdma.manager import Manager
from ferrule._transports.rdma.rdmacm import Event
from ferrule.compat import verbs
from tests.rdma.guest.support import (
    PATIENCE,
    PROVIDER,
    A,
    B,
    call,
    connect_to,
    eventually,
    is_listening,
    kernel_resources,
    pair,
    shell,
    spare_device,
)
from tests.rdma.guest.test_rdma_compat import pair as plain_pair

rxe, siw = pytest.mark.provider("rxe"), pytest.mark.provider("siw")


def manager():
    return call(get_reactor().service, Manager)


def report_event(name, kind, number=0):
    monitor = call(manager().monitor, name)
    call(monitor.dispatch, kind, number)


@pytest.fixture
def rewrite(monkeypatch):
    """Passes each of the connection manager's reports through a function."""
    real = Manager.dispatch
    return lambda change: monkeypatch.setattr(
        Manager, "dispatch", lambda self, report: real(self, change(report))
    )


def exchange(client, server):
    with client, server:
        client.send(b"hello")
        assert server.recv(timeout=PATIENCE) == b"hello"


@contextlib.contextmanager
def bond(host):
    """It takes the address of the port that is active, as one over InfiniBand does."""
    with contextlib.ExitStack() as undo:
        shell("ip link add both0 type bond mode active-backup fail_over_mac active")
        undo.callback(shell, "ip link delete both0")
        for port in "first0", "second0":
            shell(f"ip link add {port} type dummy")
            undo.callback(shell, f"ip link delete {port}")
            shell(f"ip link set {port} master both0")
        shell("ip link set both0 up")
        shell(f"ip address add {host}/24 dev both0")
        shell(f"rdma link add {PROVIDER}8 type {PROVIDER} netdev both0")
        yield


@rxe
def test_listener_outlasts_the_failover_of_a_bond(caplog):
    caplog.set_level(logging.INFO, "ferrule")
    host = "192.0.2.8"
    with bond(host), ferrule.listen(f"rdma://{host}:0") as listener:
        shell("ip link set both0 type bond active_slave second0")
        eventually(lambda: "listening again" in caplog.text)
        exchange(*connect_to(listener, source=host))
    eventually(lambda: f"{PROVIDER}8" not in shell("rdma link"))


@rxe
def test_listener_waits_a_while_for_its_address_to_come_back(monkeypatch):
    def fail_over():
        shell(f"ip address delete {host}/24 dev spare0")
        passive = listener._listener.passive
        report = cm.Report(passive.id.handle, Event.ADDR_CHANGE, 0, b"", cm.Parameters(), None)
        call(manager().dispatch, report)

    monkeypatch.setattr(endpoints, "RELISTEN_TRIES", 1000)
    with spare_device() as (_, host), ferrule.listen(f"rdma://{host}:0") as listener:
        fail_over()
        assert not is_listening(listener.address.port)
        shell(f"ip address add {host}/24 dev spare0")
        eventually(lambda: is_listening(listener.address.port))
        exchange(*connect_to(listener, source=host))
        monkeypatch.setattr(endpoints, "RELISTEN_TRIES", 2)
        fail_over()
        with pytest.raises(ferrule.Closed, match="address moved"):
            listener.next_request(timeout=PATIENCE)


@siw
def test_refusals_are_told_apart_on_an_iwarp_adapter(rewrite, monkeypatch):
    def refusal(module, status, answer):
        rewrite(lambda r: r._replace(status=status) if r.event == Event.REJECTED else r)
        with module.listen(f"rdma://{A}:0") as listener, ThreadPoolExecutor() as pool:
            dialing = pool.submit(module.connect, listener.address, source=B)
            listener.next_request(timeout=PATIENCE).reject(answer)
            return dialing.exception()

    monkeypatch.setattr(sysfs, "is_software", lambda name: False)
    assert refusal(ferrule, -errno.ECONNREFUSED, b"no").private_data == b"no"
    assert type(refusal(verbs, -errno.ECONNREFUSED, b"")) is ferrule.Rejected
    assert type(refusal(verbs, -errno.ECONNRESET, b"")) is ConnectionRefusedError
    assert refusal(verbs, -errno.ECONNRESET, b"no").private_data == b"no"


@rxe
def test_route_that_times_out_is_asked_for_again(monkeypatch):
    def start_resolving(endpoint, resolve, timeouts):
        def lose_some(milliseconds):
            if not lost:
                return resolve(milliseconds)
            report = endpoint.id.handle, Event.ROUTE_ERROR, lost.pop(), b"", cm.Parameters(), None
            return endpoint.reactor.call_soon(endpoint.manager.dispatch, cm.Report(*report))

        real(endpoint, lose_some if resolve == endpoint.id.resolve_route else resolve, timeouts)

    real = endpoints.Endpoint._start_resolving
    monkeypatch.setattr(endpoints.Endpoint, "_start_resolving", start_resolving)
    with ferrule.listen(f"rdma://{A}:0") as listener:
        lost = [-errno.ETIMEDOUT] * 2
        exchange(*connect_to(listener))
        assert not lost
        lost = [-errno.ETIMEDOUT] * 3
        with pytest.raises(ferrule.PeerLost, match="no route to it"):
            ferrule.connect(listener.address, source=B)


@rxe
def test_client_whose_queue_pair_the_peer_remembers_asks_again(caplog):
    caplog.set_level(logging.INFO, "ferrule")
    domain = bindings.Domain(bindings.Device("rxe1"))
    with contextlib.closing(domain), contextlib.closing(bindings.QueuePair(domain, 1, 1)) as last:
        upcoming = last.number + 1  # Soft-RoCE counts upwards
    with plain_pair(verbs, {"qp_num": 0x4321}, qp_num=upcoming), plain_pair() as ends:
        exchange(*ends)
    assert "asking again" in caplog.text


@rxe
def test_service_id_requests_on_infiniband_share_a_path(monkeypatch):
    def note_device(endpoint):
        real_note(endpoint)
        endpoint._ethernet = endpoint.machine.state.name == "REQUESTED"

    def start_resolving(endpoint, resolve, timeouts):
        queries.append(resolve == endpoint.id.resolve_route)
        real_start(endpoint, resolve, timeouts)

    def queries_for(count):
        queries.clear()
        for _ in range(count):
            asking = client.irequest(listener.address, b"?")
            listener.next_request(timeout=PATIENCE).accept(b"!")
            assert asking.wait(timeout=PATIENCE) == b"!"
        return sum(queries)

    real_note, real_start = endpoints.Endpoint._note_device, endpoints.Endpoint._start_resolving
    queries = []
    monkeypatch.setattr(endpoints.Endpoint, "_note_device", note_device)
    monkeypatch.setattr(endpoints.Endpoint, "_start_resolving", start_resolving)
    monkeypatch.setattr(paths, "LIFETIME", PATIENCE)
    with sidr.listen((A, 0)) as listener, sidr.Client(source=B) as client:
        assert queries_for(4) == 1
        report_event("rxe1", min(async_events.PORT_CHANGES), 1)
        monkeypatch.setattr(paths, "LIFETIME", 0)
        assert queries_for(2) == 2


@rxe
def test_port_that_goes_down_is_logged(caplog):
    with spare_device() as (name, host), ferrule.listen(f"rdma://{host}:0") as listener:
        exchange(*connect_to(listener, source=host))
        shell("ip link set spare0 down")
        eventually(lambda: f"{name}, port 1: port error" in caplog.text)


@siw
def test_owner_of_a_refused_key_learns_why_the_connection_ended():
    with plain_pair() as (client, server), server.register(bytes(8)) as region:
        client.write(region.address, region.key, b"not ours")
        with pytest.raises(ferrule.PeerLost, match=r"stopped the queue pair \(.*error\)"):
            server.recv(timeout=PATIENCE)


@rxe
def test_fault_of_a_queue_pair_or_a_device_is_not_taken_for_a_disconnect():
    with pair() as (client, server), plain_pair() as (first, _), plain_pair() as (second, _):
        report_event("rxe1", min(async_events.PAIR_FAULTS), first._endpoint.pair.number)
        with pytest.raises(ferrule.PeerLost, match="catastrophic error"):
            first.recv(timeout=PATIENCE)
        assert not second.closed and not client.closed
        report_event("rxe1", async_events.DEVICE_FAULT)
        for end in second, client:
            with pytest.raises(ferrule.PeerLost, match="the RDMA device failed"):
                end.recv(timeout=PATIENCE)
        with pytest.raises(ferrule.PeerLost):
            server.recv(timeout=PATIENCE)
    with pair() as ends:
        exchange(*ends)


@rxe
@pytest.mark.parametrize("reported", [True, False])
def test_shared_receive_that_an_adapter_flushes_late_is_posted_again(reported, monkeypatch):
    class Slow(bindings.QueuePair):
        """Holds its completions back, as an adapter does with a message that is half there."""

        holding = False

        def poll(self):
            return [] if self.holding else super().poll()

    monkeypatch.setattr(bindings, "QueuePair", Slow)
    monkeypatch.setattr(sysfs, "is_software", lambda name: False)
    monkeypatch.setattr(receives, "DRAIN_PATIENCE", 10 * PATIENCE if reported else 0.5)
    shared = {"shared_receive_queue": True, "receive_depth": 1}
    with plain_pair(verbs, shared, receive_depth=2) as (client, server):
        with plain_pair(verbs, shared, receive_depth=2) as (other_client, other_server):
            slow = other_server._endpoint.pair
            slow.holding = True
            other_client.send(b"takes the only receive")
            eventually(lambda: call(lambda: not other_client._inner._posted))
            call(lambda: (other_server._inner.abort(), setattr(slow, "holding", False)))
        if reported:
            report_event("rxe0", async_events.LAST_RECEIVE, slow.number)
        client.send(b"still served")
        assert server.recv(timeout=PATIENCE) == b"still served"
        report_event("rxe0", async_events.LAST_RECEIVE, server._endpoint.pair.number)
    eventually(lambda: kernel_resources()["srq"] == 0)
