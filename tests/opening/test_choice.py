import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule


@contextlib.contextmanager
def connected(address, server_options, client_options):
    with ThreadPoolExecutor() as pool, ferrule.listen(address, **server_options) as listener:
        accepting = pool.submit(listener.accept)
        bare = listener.address.host, listener.address.port
        with ferrule.connect(bare, **client_options) as client, accepting.result() as server:
            client.send(b"hello")
            assert server.recv() == b"hello"
            assert client.transport == server.transport
            yield client, server


@pytest.mark.parametrize("address", ["127.0.0.1:0", "[::1]:0", "localhost:0"])
def test_bare_address_on_one_host_gets_shared_memory(address):
    with connected(address, {}, {}) as (client, _):
        assert (client.transport, client.stats()["passed_over"]) == ("shm", {})


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:0", "tcp://[::1]:0"])
def test_stats_say_why_better_transports_were_passed_over(address):
    with connected(address, {}, {}) as (client, server):
        assert client.transport == "tcp"
        assert list(client.stats()["passed_over"]) == ["shm", "rdma"]
        assert "leave it out" in client.stats()["passed_over"]["shm"]
        assert "leave it out" in server.stats()["passed_over"]["shm"]


def test_the_clients_order_of_preference_holds():
    with connected("127.0.0.1:0", {}, {"transports": ["tcp", "shm"]}) as (client, _):
        assert client.transport == "tcp"


def test_source_is_used():
    with connected("127.0.0.1:0", {}, {"source": "127.0.0.9"}) as (_, server):
        assert server.peer_address.host == "127.0.0.9"


@pytest.mark.parametrize(("served", "demanded"), [("tcp", "shm"), ("shm", "tcp"), ("tcp", "rdma")])
def test_demanded_transport_never_falls_back(served, demanded):
    with ferrule.listen(f"{served}://127.0.0.1:0") as listener:
        with pytest.raises(ferrule.TransportUnavailable, match=demanded):
            ferrule.connect(("127.0.0.1", listener.address.port), transports=[demanded])
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0.05)


def test_other_protocols_end_their_socket_and_never_reach_the_application():
    with ferrule.listen("127.0.0.1:0") as listener:
        with socket.create_connection(("127.0.0.1", listener.address.port), 30) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert stranger.recv(1) == b""
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0.05)


def test_server_of_another_protocol_is_named_as_such():
    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as server:
        dialing = pool.submit(ferrule.connect, server.getsockname())
        with server.accept()[0] as sock:
            sock.sendall(b"SSH-2.0\x1b[2J")
            with pytest.raises(ferrule.ProtocolError, match=r"began with 'SSH-2\.0\\x1b"):
                dialing.result()
