"""ferrule at either end of the programs that come with librdmacm, libfabric and UCX."""

import itertools
import os
import socket
import string
import struct
import sys

import pytest

import ferrule
from ferrule.compat import libfabric, ucx, verbs
from tests.rdma.guest.support import (
    PATIENCE,
    PROVIDER,
    SCRATCH,
    A,
    B,
    eventually,
    is_listening,
    output_of,
    program,
)
from tests.rdma.harness import ROOT

RPING = [sys.executable, ROOT / "examples/rping.py"]
FABRIC = {**os.environ, "FI_PROVIDER": "verbs"}
PINGPONG = ["fi_pingpong", "-p", "verbs", "-e", "msg", "-d", f"{PROVIDER}0", "-c", "-I", 20]
PORTS = itertools.count(7100)  # below those that the kernel hands out


def test_python_rping_is_a_client_of_rping():
    port = next(PORTS)
    with program("rping", "-s", "-a", A, "-p", port, "-C", 5, "-V", "-v") as server:
        eventually(lambda: is_listening(port))
        with program(*RPING, "client", f"{A}:{port}", 5) as client:
            assert output_of(client).count("pong: ferrule-ping-") == 5
        assert "server ping data: ferrule-ping-4: ..." in output_of(server)


def test_python_rping_is_a_server_of_rping():
    with program(*RPING, "server", f"{A}:0") as server:
        port = server.stdout.readline().rpartition(":")[2].strip()
        with program("rping", "-c", "-I", B, "-a", A, "-p", port, "-C", 5, "-V", "-v") as client:
            assert output_of(client).count("ping data: rdma-ping-") == 5
        assert "ping: b'rdma-ping-4: EFGH" in output_of(server)


def test_client_of_rdma_server():
    port = next(PORTS)
    with program("rdma_server", "-s", A, "-p", port) as server:
        eventually(lambda: is_listening(port))
        with verbs.connect((A, port), source=B) as connection:
            connection.send(b"sixteen bytes...")
            assert connection.recv(timeout=PATIENCE) == bytes(16)
            with pytest.raises(ferrule.Closed):
                connection.recv(timeout=PATIENCE)
        assert "rdma_server: end 0" in output_of(server)


def test_server_of_rdma_client():
    with (
        verbs.listen((A, 0)) as listener,
        program("rdma_client", "-s", A, "-p", listener.address.port) as client,
        listener.accept(timeout=PATIENCE) as connection,
    ):
        assert connection.recv(timeout=PATIENCE) == bytes(16)
        connection.send(b"sixteen bytes...")
        assert "rdma_client: end 0" in output_of(client)


def pingpong_pattern(iteration, size):
    alphabet = (string.digits + string.ascii_letters).encode()
    start = iteration * 7 % len(alphabet)
    return (alphabet * (size // len(alphabet) + 2))[start : start + size]


def play_pingpong(control, connection, size, *, client):
    """`control` is fi_pingpong's TCP socket."""

    def exchange(question, answer):
        if client:
            control.sendall(question)
        expected = answer if client else question
        assert control.recv(len(expected), socket.MSG_WAITALL) == expected
        if not client:
            control.sendall(answer)

    def turn(message):
        if client:
            connection.send(message)
        assert connection.recv(timeout=PATIENCE) == message
        if not client:
            connection.send(message)

    exchange(b"q\0", b"a\0")
    for iteration in range(20):
        turn(pingpong_pattern(iteration, size))
    exchange(b"20".ljust(10, b"\0"), b"cnt ok\0")
    turn(b"fin\0")


def test_client_of_fi_pingpong():
    port = next(PORTS)

    def reach():
        control = socket.socket()
        return control.close() if control.connect_ex((A, port)) else control

    command = [*PINGPONG, "-S", 40000, "-B", port]
    with program(*command, env=FABRIC) as server, eventually(reach) as control:
        (length,) = struct.unpack("!I4x", control.recv(8, socket.MSG_WAITALL))
        _, port = struct.unpack_from("!HH", control.recv(length, socket.MSG_WAITALL))
        with libfabric.connect((A, port), source=B) as connection:
            play_pingpong(control, connection, 40000, client=True)
            assert "=20" in output_of(server)


def test_server_of_fi_pingpong():
    with socket.create_server((A, 0)) as listening, libfabric.listen((A, 0)) as listener:
        listening.settimeout(PATIENCE)
        command = [*PINGPONG, "-S", 64, "-P", listening.getsockname()[1], A]
        with program(*command, env=FABRIC) as client, listening.accept()[0] as control:
            name = struct.pack("=H", socket.AF_INET)
            name += struct.pack("!H4s8x", listener.address.port, socket.inet_aton(A))
            sockaddr_in = 2
            control.sendall(struct.pack("!I", len(name)) + struct.pack("=I", sockaddr_in) + name)
            with listener.accept(timeout=PATIENCE) as connection:
                play_pingpong(control, connection, 64, client=False)
                assert "=20" in output_of(client)


def test_libfabric_server_accepts_and_rejects_with_data_of_each_size():
    with program(f"{SCRATCH}/fabric_peer", "server", A, next(PORTS), env=FABRIC) as server:
        address = A, int(server.stdout.readline().removeprefix("listening"))
        for size in range(libfabric.MAX_PRIVATE_DATA + 1):
            with pytest.raises(ferrule.Rejected) as caught:
                libfabric.connect(address, private_data=b"c" * size, source=B)
            assert caught.value.private_data == b"r" * size
            with libfabric.connect(address, private_data=b"c" * size, source=B) as connection:
                assert connection.private_data == b"a" * size
                connection.send(b"m" * (size + 1))
                assert connection.recv(timeout=PATIENCE) == b"m" * (size + 1)
        assert output_of(server).endswith(" 55\n")


def test_libfabric_client_is_accepted_and_rejected_with_data_of_each_size():
    with (
        libfabric.listen((A, next(PORTS))) as listener,
        program(f"{SCRATCH}/fabric_peer", "client", A, listener.address.port, env=FABRIC) as client,
    ):
        for size in range(libfabric.MAX_PRIVATE_DATA + 1):
            request = listener.next_request(timeout=PATIENCE)
            assert request.private_data == b"c" * size
            request.reject(b"r" * size)
            with listener.next_request(timeout=PATIENCE).accept(b"a" * size) as connection:
                connection.send(connection.recv(timeout=PATIENCE))
                with pytest.raises(ferrule.Closed):
                    connection.recv(timeout=PATIENCE)
        assert output_of(client).endswith(" 55\n")


def uct_peer(mode, port, text):
    return program(f"{SCRATCH}/uct_cm_peer", "rdmacm", mode, A, port, text, PATIENCE)


def uct_address(server):
    assert server.stdout.readline().endswith(" 54\n")
    return f"rdma://{A}:{server.stdout.readline().removeprefix('listening').strip()}"


GID_OF_A = bytes(10) + b"\xff\xff" + socket.inet_aton(A or "0")


@pytest.mark.provider("rxe")  # UCX needs datagram queue pairs, which iWARP lacks
class TestUcx:
    def test_its_server_accepts(self):
        with uct_peer("accept", 0, "w" * 54) as server:
            data = bytes(range(54))
            with ucx.connect(uct_address(server), private_data=data, source=B) as connection:
                assert connection.private_data == b"w" * 54
                assert connection.peer_fabric_address == ("ethernet", GID_OF_A, None)
                assert server.stdout.readline() == f"request {data.hex()}\n"
                assert server.stdout.readline() == "notified\n"
            assert output_of(server) == "disconnected\n"

    def test_its_server_rejects(self):
        with uct_peer("reject", 0, "") as server:
            with pytest.raises(ferrule.Rejected):
                ucx.connect(uct_address(server), private_data=b"hi")
            assert server.stdout.readline() == "request 6869\n"
            output_of(server)

    def test_its_client_is_accepted(self):
        with (
            ucx.listen(f"rdma://{A}:0") as listener,
            uct_peer("connect", listener.address.port, "h" * 54) as client,
        ):
            request = listener.next_request(timeout=PATIENCE)
            assert (request.private_data, request.peer_fabric_address.gid) == (b"h" * 54, GID_OF_A)
            with request.accept(b"yes") as connection:
                connection.wait_closed(timeout=PATIENCE)
            assert output_of(client).endswith("connected 796573\ndisconnected\n")

    def test_its_client_is_rejected(self):
        with (
            ucx.listen(f"rdma://{A}:0") as listener,
            uct_peer("connect", listener.address.port, "") as client,
        ):
            listener.next_request(timeout=PATIENCE).reject()
            assert output_of(client, status=4).endswith("rejected\n")
