"""Large messages, from and to any place in a page."""

import mmap
import os
import socket
from pathlib import Path

import pytest

import ferrule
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
def test_large_messages_are_copied_once_from_any_place_in_a_page(peer, size, count):
    with connect_to(peer, ferrule, "shm") as connection:
        before = kit.status("RssShmem")
        send_shifted(peer, connection, size, range(0, 19 * count, 19))
        assert kit.status("RssShmem") - before < 128 * KiB, "they went through the ring"


def congestion_controls():
    kind = "available" if os.geteuid() == 0 else "allowed"
    return Path(f"/proc/sys/net/ipv4/tcp_{kind}_congestion_control").read_text().split()


@pytest.mark.parametrize("name", congestion_controls())
def test_the_hosts_congestion_control_is_left_alone(peer, name):
    option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
    with connect_to(peer, ferrule, "tcp") as connection, kit.tcp_socket_of(connection) as sock:
        sock.setsockopt(*option, name.encode())
        send_shifted(peer, connection, MiB, range(40))
        assert sock.getsockopt(*option, 16).rstrip(b"\0").decode() == name
