"""A name stands for all of its addresses."""

import contextlib
import errno
import os
import socket

import pytest

import ferrule
from ferrule._runtime import sockets
from ferrule.compat import ucx
from tests.faults.kit import FRONTS, PATIENCE, background, eventually, front_named
from tests.opening.names import NAME, resolve_to

ELSEWHERE = "192.0.2.1"  # only ever bound, which sends nothing


@pytest.fixture(params=[*FRONTS, "ucx"])
def api(request):
    return ucx if request.param == "ucx" else front_named(request.param)


@contextlib.contextmanager
def silent(host, port=0):
    """A port whose queue is full, so that the kernel drops what asks to connect."""
    with (
        socket.create_server((host, port), backlog=0) as sock,
        socket.create_connection(sock.getsockname()),
    ):
        yield sock.getsockname()[1]


def host_reached(api, listener, host):
    dialing = background(api.connect, f"tcp://{host}:{listener.address.port}")
    with listener.accept(timeout=PATIENCE), dialing.result(PATIENCE) as client:
        return client.peer_address.host


def descriptors():
    return set(os.listdir("/proc/self/fd"))


def test_connect_gets_past_silent_and_refusing_addresses(api, monkeypatch):
    resolve_to(monkeypatch, "127.0.0.2", "127.0.0.3", "127.0.0.4", "127.0.0.5")
    with api.listen("tcp://127.0.0.5:0") as listener:
        port = listener.address.port
        with silent("127.0.0.2", port), silent("127.0.0.4", port):
            assert host_reached(api, listener, NAME) == "127.0.0.5"


def test_address_that_answers_late_is_still_taken(monkeypatch):
    resolve_to(monkeypatch, "127.0.0.2", "127.0.0.3")
    with socket.create_server(("127.0.0.2", 0), backlog=0) as slow:
        port = slow.getsockname()[1]
        with socket.create_connection(slow.getsockname()), pytest.MonkeyPatch.context() as patch:
            dialed, start = [], sockets._start_dialing
            patch.setattr(sockets, "_start_dialing", lambda *a: dialed.append(a[1]) or start(*a))
            dialing = background(ferrule.connect, (NAME, port))
            eventually(lambda: len(dialed) == 2)
            slow.accept()[0].close()
            with slow.accept()[0] as sock:
                assert sock.recv(8) == b"\x89ferrule"
    assert type(dialing.exception(PATIENCE)) is ferrule.PeerLost


def test_errors_list_the_addresses_tried_and_leave_nothing_open(api, monkeypatch):
    resolve_to(monkeypatch, "127.0.0.2", "127.0.0.2", "::1")
    api.listen("tcp://127.0.0.1:0").close()
    before = descriptors()
    with silent("127.0.0.2") as port, pytest.raises(TimeoutError) as caught:
        api.connect(f"tcp://{NAME}:{port}", timeout=2)
    assert f"{NAME}:{port} (tried 127.0.0.2: no answer; ::1: refused)" in str(caught.value)
    eventually(lambda: descriptors() <= before)
    with pytest.raises(ConnectionRefusedError) as caught:
        api.connect(f"tcp://{NAME}:{port}")
    assert f"{NAME}:{port} (tried 127.0.0.2: refused; ::1: refused)" in str(caught.value)
    assert caught.value.errno == errno.ECONNREFUSED


def test_source_name_stands_for_its_addresses_too(monkeypatch):
    resolve_to(monkeypatch, ELSEWHERE, "::1", "127.0.0.7")
    with ferrule.listen("127.0.0.1:0") as listener:
        dialing = background(ferrule.connect, listener.address, source=NAME)
        with listener.accept(timeout=PATIENCE) as server, dialing.result(PATIENCE):
            assert server.peer_address.host == "127.0.0.7"


def test_listener_has_every_address_that_this_host_has(api, monkeypatch):
    resolve_to(monkeypatch, ELSEWHERE, "127.0.1.1", "::1", "127.0.0.3", "127.0.1.1")
    with api.listen(f"tcp://{NAME}:0") as listener:
        for host in "127.0.1.1", "[::1]", "127.0.0.3":
            assert host_reached(api, listener, host) == host.strip("[]")
        with pytest.raises(ConnectionRefusedError):
            api.connect(f"tcp://127.0.0.4:{listener.address.port}")
    with pytest.raises(ConnectionRefusedError):
        api.connect(f"tcp://127.0.0.3:{listener.address.port}")


def test_listening_fails_whole_if_one_address_is_taken_or_none_is_here(api, monkeypatch):
    resolve_to(monkeypatch, "127.0.0.2", "127.0.0.3")
    with socket.create_server(("127.0.0.3", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=r"\(127.0.0.2, 127.0.0.3\)") as caught:
            api.listen(f"tcp://{NAME}:{port}")
        assert caught.value.errno == errno.EADDRINUSE
        socket.create_server(("127.0.0.2", port)).close()
    resolve_to(monkeypatch, ELSEWHERE)
    with pytest.raises(OSError, match=ELSEWHERE) as caught:
        api.listen(f"tcp://{NAME}:0")
    assert caught.value.errno == errno.EADDRNOTAVAIL


def test_free_port_that_is_taken_at_another_address_is_passed_over(monkeypatch):
    def bind_one(reactor, local, *rest, real=sockets._bind_one):
        if local.port and not taken:
            taken.append(stack.enter_context(socket.create_server((local.host, local.port))))
        return real(reactor, local, *rest)

    resolve_to(monkeypatch, "127.0.0.2", "127.0.0.3")
    monkeypatch.setattr(sockets, "_bind_one", bind_one)
    taken = []
    with contextlib.ExitStack() as stack, ferrule.listen(f"{NAME}:0") as listener:
        assert listener.address.port != taken[0].getsockname()[1]
        assert host_reached(ferrule, listener, "127.0.0.3") == "127.0.0.3"


def test_nodes_listen_on_and_dial_every_address(monkeypatch):
    resolve_to(monkeypatch, "127.0.0.2", "127.0.0.3")
    with ferrule.Node(f"{NAME}:0") as first, ferrule.Node("127.0.0.1:0") as second:
        port = first.address.port
        resolve_to(monkeypatch, "127.0.0.4", "127.0.0.3")
        with silent("127.0.0.4", port):
            assert second.connect((NAME, port)).peer_address.host == "127.0.0.3"


def test_ucx_interface_takes_one_address_that_this_host_has(monkeypatch):
    resolve_to(monkeypatch, ELSEWHERE, "127.0.0.2", "127.0.0.3")
    with ucx.Interface(f"{NAME}:0") as interface, pytest.raises(ConnectionRefusedError):
        assert interface.address.host == "127.0.0.2"
        socket.create_connection(("127.0.0.3", interface.address.port))
