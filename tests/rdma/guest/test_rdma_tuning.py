"""The traffic class and the ACK timeout, as the packets on the guest's own cable show them."""

import contextlib
import itertools
import socket
import struct

import pytest

import ferrule
from tests.rdma.guest.support import PATIENCE, A, B, connect_to, netem

ROCE_PORT, MANAGEMENT_PAIR, SEND_ONLY = 4791, 1, 4
ALL_PROTOCOLS, TIMESTAMP = 3, 29

pytestmark = pytest.mark.provider("rxe")


@contextlib.contextmanager
def sends_on(interface):
    """Yields an iterator of the sender, traffic class, sequence number and time of each send."""

    def sends():
        while True:
            frame, [(_, _, stamp)], _, _ = tap.recvmsg(64, socket.CMSG_SPACE(16))
            ip, udp, bth = frame[14:34], frame[34:42], frame[42:54]
            is_roce = frame[12:14] == b"\x08\0" and int.from_bytes(udp[2:4]) == ROCE_PORT
            if is_roce and bth[0] == SEND_ONLY and int.from_bytes(bth[5:8]) != MANAGEMENT_PAIR:
                seconds, microseconds = struct.unpack("ll", stamp)
                yield socket.inet_ntoa(ip[12:16]), ip[1], bth[9:12], seconds + microseconds / 1e6

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS)) as tap:
        tap.bind((interface, ALL_PROTOCOLS))
        tap.setsockopt(socket.SOL_SOCKET, TIMESTAMP, 1)
        tap.settimeout(PATIENCE)
        yield sends()


def classes_seen(sends):
    seen = {}
    while len(seen) < 2:
        sender, traffic_class, _, _ = next(sends)
        seen[sender] = traffic_class
    return seen[B], seen[A]


@pytest.mark.parametrize(
    ("address", "dialer", "listener", "expected"),
    [
        (f"rdma://{A}:0", 104, None, (104, 104)),
        (f"rdma://{A}:0", None, 160, (0, 160)),
        (f"{A}:0", 104, 160, (104, 160)),
    ],
)
def test_packets_carry_the_traffic_class(address, dialer, listener, expected):
    with ferrule.listen(address, transports=["rdma"], traffic_class=listener) as listening:
        client, server = connect_to(listening, transports=["rdma"], traffic_class=dialer)
    with client, server, sends_on("veth0") as sends:
        client.send(b"there")
        server.send(b"back")
        assert classes_seen(sends) == expected


def test_unacknowledged_packet_is_sent_again_while_a_cancel_would_wait():
    with ferrule.listen(f"rdma://{A}:0") as listening:
        client, server = connect_to(listening)
    with client, server, sends_on("veth0") as sends, netem("loss 100%", "veth0"):
        client.send(b"its acknowledgement is lost")
        first = next(sends)
        repeats = itertools.islice((send for send in sends if send[:3] == first[:3]), 2)
        times = [send[3] for send in (first, *repeats)]
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) < 1.5
