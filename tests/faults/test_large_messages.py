"""The ways in which the links speed up large messages."""

import mmap
import os
import socket
import struct
from pathlib import Path

import pytest

import ferrule
from tests.faults import by_hand as raw
from tests.faults import kit
from tests.faults.kit import PATIENCE, KiB, MiB, connect_to, payload

PAGE = 4096


def in_pages(data):
    memory = memoryview(mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE))
    memory[:] = data
    return memory


def receive_shifted(my, size, shifts):
    """Returns the shifts at which a message came wrong."""
    expected = payload(0, size + PAGE)
    landings = [in_pages(bytes(size + 128)) for _ in shifts]
    my.connection.send(b"ready")
    for shift, landing in zip(shifts, landings, strict=True):
        my.connection.recv_into(landing[shift % 67 :], timeout=PATIENCE)
    return [
        shift
        for shift, landing in zip(shifts, landings, strict=True)
        if bytes(landing)
        != (bytes(shift % 67) + expected[shift : shift + size]).ljust(size + 128, b"\0")
    ]


def send_shifted(peer, connection, size, shifts):
    source = in_pages(payload(0, size + PAGE))
    peer.start(receive_shifted, size, shifts)
    connection.recv(timeout=PATIENCE)
    for shift in shifts:
        connection.send(source[shift : shift + size], timeout=PATIENCE)
    assert peer.result() == []


@pytest.mark.parametrize("size", [3 * KiB + 1, 128 * KiB - 88])
def test_the_ring_takes_a_buffer_at_any_place_in_its_page(peer, size):
    with connect_to(peer, ferrule, "shm") as connection:
        send_shifted(peer, connection, size, range(0, PAGE, 7))


@pytest.mark.parametrize(("size", "count"), [(300 * KiB + 1, 200), (13 * MiB + 5, 12)])
def test_a_run_of_large_messages_tries_the_ring_too(peer, size, count):
    with connect_to(peer, ferrule, "shm", spin=5.0) as connection:
        before = kit.status("RssShmem")
        send_shifted(peer, connection, size, range(0, 19 * count, 19))
        assert kit.status("RssShmem") - before > 128 * KiB


def congestion_controls():
    kind = "available" if os.geteuid() == 0 else "allowed"
    return Path(f"/proc/sys/net/ipv4/tcp_{kind}_congestion_control").read_text().split()


@pytest.mark.parametrize("name", congestion_controls())
def test_only_bbr_is_replaced_and_only_on_a_short_path(peer, name):
    def in_use():
        return sock.getsockopt(*option, 16).rstrip(b"\0").decode()

    option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
    with connect_to(peer, ferrule, "tcp") as connection, kit.tcp_socket_of(connection) as sock:
        sock.setsockopt(*option, name.encode())
        for _ in range(100):  # a busy machine may never show a short path
            before = shortest_trip(sock)
            send_shifted(peer, connection, MiB, range(4))
            if before <= 10:
                assert in_use() == ("reno" if name.startswith("bbr") else name)
                break
            assert in_use() == name or shortest_trip(sock) <= 10


def shortest_trip(sock):
    """tcpi_min_rtt, in microseconds."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 152)
    return struct.unpack_from("I", info, 148)[0]


def test_tcp_writes_long_bodies_further_into_a_page_than_buffers_start():
    sent = payload(0, 5 * MiB)
    with (
        ferrule.listen("tcp://127.0.0.1:0") as listener,
        raw.RawClient(listener.address, "tcp") as client,
        listener.accept(timeout=PATIENCE) as connection,
    ):
        send = connection.isend(sent)
        client.write(raw.frame(raw.WANT, 1))
        stream = client.sock.makefile("rb")
        stream.read(struct.unpack("<BH", stream.read(3))[1])  # the greeting's ACCEPT
        bodies, leads, lead, kind = [], [], 0, None
        while kind != raw.COMMIT:
            kind, length, word = struct.unpack("<IIQ", stream.read(16))
            body = stream.read(length)
            lead += 16 + length
            assert kind in (raw.OFFER, raw.STARVED, raw.START, raw.DATA, raw.COMMIT) or (
                (kind, word) == (raw.WANT, 0)
            )
            if kind == raw.DATA:
                bodies.append(body)
                leads.append(lead - length)
                lead = 0
        stream.close()
        send.wait(timeout=PATIENCE)
        connection.abort()
    assert b"".join(bodies) == sent
    assert len(leads) > 1
    assert all(64 + 32 <= lead < 256 for lead in leads)
