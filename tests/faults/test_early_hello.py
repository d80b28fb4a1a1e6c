"""`connect` says hello from the calling thread when it can. That must change nothing else."""

import functools
import itertools
import socket
import sys

import pytest

import ferrule
from ferrule._runtime.reactor import get_reactor
from tests.faults import kit
from tests.faults.kit import PATIENCE, background, error_of


@pytest.fixture(params=[True, False], ids=["early", "late"], autouse=True)
def early(request, monkeypatch):
    for connection in kit.pair(ferrule, "tcp"):  # the first loads modules, and is never early
        connection.abort()
    monkeypatch.setattr(get_reactor(), "idle", lambda: request.param)


@pytest.mark.parametrize("secret", [None, "sesame"])
def test_the_connection_is_the_same(front, secret):
    with front.listen("tcp://127.0.0.1:0", secret=secret) as listener:
        dialing = background(front.connect, listener.address, private_data=b"v1", secret=secret)
        with listener.accept(timeout=PATIENCE) as server, dialing.result(PATIENCE) as client:
            assert server.private_data == b"v1"
            assert client.local_address == server.peer_address
            assert client.peer_address == server.local_address
            with kit.tcp_socket_of(client) as sock:
                assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            kit.round_trip(client, server)


def test_a_port_where_nobody_listens_refuses(front):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        error = error_of(front.connect, bound.getsockname(), transports=["tcp"])
    assert type(error) is ConnectionRefusedError


def test_a_host_that_is_slow_to_answer_gets_its_hello_later():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as door:
        door.settimeout(PATIENCE)
        address = door.getsockname()
        with socket.create_connection(address):  # fills the queue, so the next request is dropped
            dial = functools.partial(ferrule.connect, address, transports=["tcp"])
            kit.eventually(lambda: "opening a TCP connection" in str(error_of(dial, timeout=0.1)))
            dialing = background(dial)
            door.accept()[0].close()
            with door.accept()[0] as caller:
                assert caller.recv(8, socket.MSG_WAITALL) == b"\x89ferrule"
    assert type(dialing.exception(PATIENCE)) is ferrule.PeerLost


def test_what_a_signal_handler_raises_at_any_step_reaches_the_caller():
    def strike(frame, event, _):
        if event == "return" and frame.f_code.co_name == "start_connect":
            sys.setprofile(None)
        elif event == "c_return" and next(events) == step:
            struck.append(step)
            raise TimeoutError("alarm")

    struck = []
    with socket.create_server(("127.0.0.1", 0), backlog=256) as door:
        dial = functools.partial(ferrule.connect, door.getsockname(), transports=["tcp"])
        for step in range(256):
            events = itertools.count()
            sys.setprofile(strike)
            try:
                dial(timeout=0)
            except TimeoutError as error:
                if step not in struck:
                    break
                assert str(error) == "alarm"
    assert 5 < len(struck) < 256
