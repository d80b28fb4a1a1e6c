"""The connection manager, on the real kernel."""

import errno
import logging
import os
import queue
import socket

import pytest

from ferrule._base.address import Address
from ferrule._base.errors import (
    Closed,
    Error,
    MessageTooLarge,
    PeerLost,
    ProtocolError,
    Rejected,
    TransportUnavailable,
)
from ferrule._protocol.rdma_headers import Header
from ferrule._runtime.reactor import get_reactor
from ferrule._transports.rdma import cm, sockaddr, starting, verbs
from ferrule._transports.rdma.endpoints import Endpoint, Passive
from ferrule._transports.rdma.manager import Manager
from ferrule._transports.rdma.rdmacm import Cause, PortSpace, State
from ferrule._transports.rdma.ucx_header import UcxHeader
from ferrule.compat.libfabric._header import LibfabricHeader
from ferrule.sidr._protocol import SIDR_ROOM
from tests.rdma.guest.support import PLAIN, A, B, call, eventually, result, run, start

PARAMETERS = cm.Parameters(1, 1, retry_count=7, rnr_retry_count=7)


def packed(host, port=0):
    return sockaddr.pack(Address(host, port))


def give_queue_pair(endpoint):
    domain = endpoint.hold(verbs.Domain(endpoint.device))
    endpoint.attach(endpoint.hold(verbs.QueuePair(domain, 4, 4)))


class Stage:
    """A listener, and endpoints that are all closed at the end."""

    def __init__(self, header, port_space=PortSpace.TCP):
        self.header, self.port_space = header, port_space
        self.requests, self.holders = queue.Queue(), []
        self.passive = run(self._listen())

    async def _listen(self):
        passive = await starting.listen(
            get_reactor(), Address(A, 0), self.header, 64, port_space=self.port_space
        )
        passive.on_request = lambda request: self.requests.put(self.keep(request))
        return self.keep(passive)

    def keep(self, holder):
        self.holders.append(holder)
        return holder

    def client(self, header=None):
        return self.keep(call(Endpoint, get_reactor(), header or self.header, self.port_space))

    def dial(self, data=b"", header=None, parameters=PARAMETERS):
        client = self.client(header)

        async def connect():
            await client.resolve(self.passive.local_address, Address(B, 0))
            if self.port_space is PortSpace.TCP and not parameters.qp_num:
                give_queue_pair(client)
            return await client.connect(data, parameters)

        return client, start(connect())

    def request(self):
        return self.requests.get(timeout=60)

    def accept(self, request, data=b"", timeout=None):
        async def accept():
            give_queue_pair(request)
            await request.accept(data, PARAMETERS, timeout)

        return start(accept())

    def connect(self):
        client, answer = self.dial()
        server = self.request()
        accepted = self.accept(server)
        result(answer)
        call(client.confirm)
        result(accepted)
        return client, server

    def close(self):
        for holder in self.holders:
            call(holder.close)


@pytest.fixture
def stage():
    stage = Stage(UcxHeader())
    yield stage
    stage.close()


def manager():
    return call(get_reactor().service, Manager)


def test_one_channel_serves_many_connections_answered_in_any_order(stage):
    dials = [stage.dial(bytes([number])) for number in range(8)]
    requests = sorted((stage.request() for _ in dials), key=lambda request: request.private_data)
    accepts = [stage.accept(request, request.private_data * 2) for request in reversed(requests)]
    for number, (client, answer) in enumerate(dials):
        assert result(answer) == bytes([number, number])
        call(client.confirm)
    for accepted in accepts:
        result(accepted)
    assert open_files().count("/dev/infiniband/rdma_cm") == 1


def open_files():
    paths = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return [os.readlink(path) for path in paths if os.path.lexists(path)]


@pytest.mark.parametrize("data", [b"", b"\0", b"ends in zeros\0\0", bytes(range(54))])
def test_private_data_keeps_its_true_length_in_all_three_messages(stage, data):
    _, answer = stage.dial(data)
    request = stage.request()
    assert request.private_data == data
    stage.accept(request, data[::-1])
    assert result(answer) == data[::-1]
    _, answer = stage.dial()
    call(stage.request().reject, data)
    with pytest.raises(Rejected) as caught:
        result(answer)
    assert caught.value.private_data == data


def test_too_much_private_data_is_refused_before_the_call(stage):
    with pytest.raises(MessageTooLarge, match="at most 54"):
        result(stage.dial(bytes(55))[1])
    _, answer = stage.dial(b"second")
    request = stage.request()
    assert request.private_data == b"second"
    with pytest.raises(MessageTooLarge):
        run(request.accept(bytes(55), PARAMETERS))
    with pytest.raises(MessageTooLarge):
        call(request.reject, bytes(55))
    stage.accept(request, b"still possible")
    assert result(answer) == b"still possible"


def test_length_byte_that_claims_too_much_is_rejected_or_a_protocol_error(stage):
    with pytest.raises(Rejected):
        result(stage.dial(b"\xff\0", Header())[1])
    assert stage.requests.empty()
    _, answer = stage.dial()
    request = stage.request()
    request.header = Header()
    stage.accept(request, b"\xff\0")
    with pytest.raises(ProtocolError, match="claims 255 bytes"):
        result(answer)


def test_server_learns_the_device_the_port_and_the_fabric_address(stage):
    client, _ = stage.dial()
    request = stage.request()
    assert (request.device_name[-1], client.device_name[-1], request.port_number) == ("0", "1", 1)
    assert request.local_address == stage.passive.local_address
    assert request.peer_address == client.local_address
    assert request.fabric_address == (
        "ethernet",
        bytes(10) + b"\xff\xff" + socket.inet_aton(B),
        None,
    )


def test_request_with_no_usable_fabric_address_is_rejected_and_freed(stage, monkeypatch):
    def unusable(*args, **facts):
        raise ValueError("no address")

    # An earlier test's connection lingers for a second or two if both of its ends aborted.
    eventually(lambda: list(manager().owners.values()) == [stage.passive])
    monkeypatch.setattr("ferrule._transports.rdma.endpoints.FabricAddress", unusable)
    monkeypatch.setattr("ferrule._transports.rdma.endpoints.fabric_address", unusable)
    client, answer = stage.dial()
    with pytest.raises(Rejected):
        result(answer)
    assert set(manager().owners.values()) == {client, stage.passive}


def test_nobody_listening_is_not_a_rejection(stage):
    call(stage.passive.close)
    with pytest.raises(ConnectionRefusedError, match="nobody is listening") as caught:
        result(stage.dial()[1])
    assert not isinstance(caught.value, Rejected)


def test_failure_names_its_step_and_spares_other_connections(stage):
    client, server = stage.connect()
    with pytest.raises(TransportUnavailable, match=r"resolving the address.*rdma link"):
        run(stage.client().resolve(Address(PLAIN, 1)))
    with pytest.raises(PeerLost, match=r"resolving the address.*unreachable"):
        run(stage.client().resolve(Address("192.0.2.77", 1)))
    assert client.machine.state is server.machine.state is State.CONNECTED


@pytest.mark.provider("rxe")
def test_server_is_connected_only_once_the_client_confirms(stage):
    client, answer = stage.dial()
    server = stage.request()
    accepted = stage.accept(server)
    result(answer)
    assert (client.machine.state, server.machine.state) == (State.RESPONDED, State.ACCEPTING)
    call(client.confirm)
    result(accepted)


@pytest.mark.provider("rxe")
def test_client_that_cannot_use_the_response_resets_the_server(stage):
    client, answer = stage.dial()
    server = stage.request()
    accepted = stage.accept(server)
    result(answer)
    call(client.close)
    with pytest.raises(PeerLost, match="reset"):
        result(accepted)


@pytest.mark.provider("rxe")
def test_client_that_never_confirms_costs_only_the_timeout(stage):
    stage.dial()
    with pytest.raises(PeerLost, match="did not confirm"):
        result(stage.accept(stage.request(), timeout=0.3))


@pytest.mark.provider("rxe")
def test_server_that_leaves_before_the_confirmation_resets_the_client(stage):
    client, answer = stage.dial()
    server = stage.request()
    stage.accept(server)
    result(answer)
    call(server.close)
    eventually(lambda: client.error)
    with pytest.raises(PeerLost, match="reset"):
        call(client.confirm)


@pytest.mark.provider("rxe")
def test_queue_pair_may_be_only_a_number(stage):
    stage.dial(parameters=cm.Parameters(qp_num=0xABCDE))
    assert stage.request().peer_parameters.qp_num == 0xABCDE


@pytest.mark.provider("rxe")
def test_service_id_requests_share_the_manager():
    header = LibfabricHeader()
    header.room = SIDR_ROOM._replace(accept=135)
    stage = Stage(header, PortSpace.UDP)
    try:
        _, answer = stage.dial(b"ask")
        request = stage.request()
        run(request.accept(request.private_data * 45, cm.Parameters()))
        assert result(answer) == b"ask" * 45
        _, answer = stage.dial()
        call(stage.request().reject, b"no")
        with pytest.raises(Rejected):
            result(answer)
    finally:
        stage.close()


def test_disconnect_reaches_the_peer_and_is_answered(stage):
    client, server = stage.connect()
    call(client.disconnect)
    eventually(lambda: client.error and server.error)
    assert client.machine.cause is server.machine.cause is Cause.DISCONNECTED


def test_passive_endpoint_can_be_bound_anew_until_it_listens(stage):
    passive = stage.keep(call(Passive, get_reactor(), Header()))
    call(passive.bind, packed(A))
    call(passive.bind, packed(B))
    chosen = passive.local_address
    with pytest.raises(OSError) as caught:
        call(passive.bind, packed(A, stage.passive.local_address.port))
    assert caught.value.errno == errno.EADDRINUSE
    call(passive.listen, 4)
    assert (passive.local_address, chosen.host) == (chosen, B)
    with pytest.raises(Error, match="listening"):
        call(passive.bind, packed(A))


def test_source_address_stays_when_a_new_one_fails(stage):
    client = stage.client()
    call(client.bind, packed(B))
    source = client.local_address
    with pytest.raises(TransportUnavailable, match="no RDMA device has the address"):
        call(client.bind, packed(PLAIN))
    run(client.resolve(stage.passive.local_address))
    assert (client.local_address, client.peer_address) == (source, stage.passive.local_address)
    assert client.pair is None


def test_unknown_event_is_logged_and_changes_nothing(stage, caplog):
    client, _ = stage.connect()
    with caplog.at_level(logging.WARNING, "ferrule"):
        call(manager().dispatch, cm.Report(client.id.handle, 99, 0, b"", cm.Parameters(), None))
    assert "unknown RDMA event 99" in caplog.text
    assert client.machine.state is State.CONNECTED


def test_closing_the_manager_ends_every_waiter_and_leaves_nothing(stage):
    client, server = stage.connect()
    _, answer = stage.dial()
    stage.request()
    fd = manager()._channel.fd
    for holder in stage.holders:
        call(holder.when_ended, holder.close)
    call(manager().close)
    with pytest.raises(Closed):
        result(answer)
    eventually(lambda: call(lambda: not get_reactor().service(Manager).owners))
    assert client.closed and server.closed
    assert fd not in get_reactor()._watched
    assert "/dev/infiniband/rdma_cm" not in open_files()
