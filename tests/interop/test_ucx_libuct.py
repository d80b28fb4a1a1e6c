"""UCX's TCP transport against an unmodified libuct."""

import ctypes
import logging
import os
import random
import time

import pytest

import ferrule
from tests.interop.ucx_support import WAIT, Recorder, eventually
from tests.peers.uct import Transport, from_hex

SIZES = [0, 1, 7, 8, 9, 4095, 8191, 8192, 8193, 65535, 65536]


@pytest.fixture
def uct(request):
    with Transport(**getattr(request, "param", {})) as peer:
        yield peer
        if peer.process.poll() != -9:
            assert peer.wait() == 0  # and so no assertion of its own has failed


def open_beside(uct, order):
    """An interface whose address is lower or higher than the peer's, by its port."""
    ports = range(uct.port - 1, 1024, -1) if order == "lower" else range(uct.port + 1, 65536)
    for port in ports[:1000]:
        try:
            return Recorder(("127.0.0.1", port))
        except OSError:
            continue
    raise AssertionError("no free port")


@pytest.fixture(params=["lower", "higher"])
def ours(request, uct):
    with open_beside(uct, request.param) as interface:
        yield interface


def sockets_of(uct):
    directory = f"/proc/{uct.process.pid}/fd"
    count = 0
    for name in os.listdir(directory):
        try:
            count += os.readlink(f"{directory}/{name}").startswith("socket:")
        except FileNotFoundError:
            continue
    return count


def exchange(ours, endpoint, uct, text=b"hello"):
    endpoint.send(1, text)
    uct.do("bcopy", 0, 2, text)
    uct.do("flush", 0)
    endpoint.flush(timeout=WAIT)
    assert uct.next_message() == (1, text)
    assert ours.next_message() == (2, text)


def test_our_addresses_are_the_ones_that_ucx_would_give(uct):
    with Recorder() as ours:
        assert len(ours.device_address) == 18
        assert ours.device_address.startswith(uct.addresses[0])
        assert uct.do("reach", *ours.addresses) == ["1"]


def test_we_dial_and_then_it_reuses_the_socket(ours, uct):
    idle = sockets_of(uct)
    endpoint = ours.connect(*uct.addresses)
    endpoint.send(7, b"first")
    assert uct.next_message() == (7, b"first")
    uct.do("connect", 0, *ours.addresses)
    exchange(ours, endpoint, uct)
    assert sockets_of(uct) == idle + 1


def test_it_dials_and_then_we_reuse_the_socket(ours, uct):
    idle = sockets_of(uct)
    uct.do("connect", 0, *ours.addresses)
    uct.do("bcopy", 0, 7, b"first")
    assert ours.next_message() == (7, b"first")
    exchange(ours, ours.connect(*uct.addresses), uct)
    assert sockets_of(uct) == idle + 1


def test_both_dial_and_one_socket_survives(ours, uct, caplog):
    caplog.set_level(logging.DEBUG, "ferrule")
    idle = sockets_of(uct)
    uct.do("pause")
    endpoint = ours.connect(*uct.addresses)
    endpoint.send(7, b"queued")
    uct.do("connect", 0, *ours.addresses)
    verdict = "hold it" if ours.address.port < uct.port else "keep it"
    eventually(lambda: f"dialed us as we dialed it: {verdict}" in caplog.text)
    uct.do("resume")
    assert uct.next_message() == (7, b"queued")
    exchange(ours, endpoint, uct)
    eventually(lambda: sockets_of(uct) == idle + 1)


@pytest.mark.parametrize(
    "uct",
    [{"UCX_TCP_CONN_NB": "n"}, {"UCX_TCP_CONN_NB": "y"}],
    ids=["blocking", "nb"],
    indirect=True,
)
def test_fifty_random_races_each_end_on_one_socket(ours, uct, caplog):
    caplog.set_level(logging.DEBUG, "ferrule")
    chance = random.Random(ours.address.port < uct.port)
    idle = sockets_of(uct)
    for race in range(50):
        paused = chance.random() < 0.5
        uct.do("pause" if paused else "resume")
        starts = [
            lambda: uct.start("connect", 0, *ours.addresses),
            lambda: ours.connect(*uct.addresses),
        ]
        chance.shuffle(starts)
        first = starts[0]()
        time.sleep(chance.choice([0, 0, 0.0001, 0.0005, 0.002]) * chance.random())
        endpoint = starts[1]() or first
        uct.expect("ok")
        uct.do("resume")
        exchange(ours, endpoint, uct, b"race %d" % race)
        eventually(lambda: sockets_of(uct) == idle + 1)
        closes = [endpoint.close, lambda: uct.do("close", 0)]
        for close in chance.sample(closes, 2):
            close()
        eventually(lambda: sockets_of(uct) == idle)
    assert "dialed us as we dialed it" in caplog.text
    assert ours.messages.empty()
    assert uct.unread("am") == uct.unread("failed") == []


@pytest.mark.parametrize("first", ["ours", "uct"])
def test_endpoint_to_endpoint(ours, uct, first):
    endpoint = ours.endpoint()
    theirs = from_hex(uct.do("ep", 0)[0])
    steps = [
        lambda: endpoint.connect(uct.addresses[0], theirs),
        lambda: uct.do("pair", 0, ours.device_address, endpoint.endpoint_address),
    ]
    for step in steps if first == "ours" else steps[::-1]:
        step()
    exchange(ours, endpoint, uct)
    endpoint.close()
    assert uct.expect("failed")[0] == "0"  # this mode has no clean end


def test_messages_of_every_size_go_both_ways(ours, uct):
    chance = random.Random(0)
    endpoint = ours.connect(*uct.addresses)
    uct.do("connect", 0, *ours.addresses)
    for size in SIZES + [chance.randrange(65537) for _ in range(10)]:
        id, data = size % 31, chance.randbytes(size)
        endpoint.send(id, data)
        assert uct.next_message() == (id, data)
        for way in ["zcopy"] + ["bcopy"] * (size <= 8192) + ["short"] * (8 <= size <= 8192):
            uct.do(way, 0, id, data)
            assert ours.next_message() == (id, data)


def test_a_burst_is_echoed_whole_and_in_order(ours, uct):
    chance = random.Random(1)
    uct.do("connect", 0, *ours.addresses)
    uct.do("echo", 0)
    endpoint = ours.connect(*uct.addresses)
    messages = [(number % 31, chance.randbytes(chance.choice(SIZES))) for number in range(300)]
    for message in messages:
        endpoint.send(*message)
    assert [ours.next_message() for _ in messages] == messages


def test_a_flush_waits_until_the_peer_has_read(ours, uct):
    endpoint = ours.connect(*uct.addresses)
    endpoint.flush(timeout=WAIT)
    uct.do("pause")
    endpoint.send(1, b"x")
    endpoint.keepalive()
    with pytest.raises(TimeoutError):
        endpoint.flush(timeout=0.1)
    uct.do("resume")
    endpoint.flush(timeout=WAIT)
    assert uct.next_message() == (1, b"x")


def test_after_either_close_the_other_side_still_sends(ours, uct):
    endpoint = ours.connect(*uct.addresses)
    uct.do("connect", 0, *ours.addresses)
    exchange(ours, endpoint, uct)
    uct.do("close", 0)
    endpoint.send(1, b"after its close")
    assert uct.next_message() == (1, b"after its close")
    endpoint = ours.connect(*uct.addresses)
    uct.do("connect", 0, *ours.addresses)
    exchange(ours, endpoint, uct)
    endpoint.close()
    uct.do("check", 0)
    uct.do("bcopy", 0, 2, b"after our close")
    assert ours.next_message() == (2, b"after our close")
    assert uct.unread("failed") == []


def test_closing_the_interface_delivers_what_was_sent(ours, uct):
    endpoint = ours.connect(*uct.addresses)
    for number in range(200):
        endpoint.send(1, bytes([number]) * 5000)
    ours.close(timeout=WAIT)
    assert [uct.next_message()[1][0] for _ in range(200)] == list(range(200))


def test_a_put_ends_the_connection_and_writes_nothing(ours, uct, caplog):
    target = ctypes.create_string_buffer(b"untouched")
    uct.do("connect", 0, *ours.addresses)
    uct.start("put", 0, hex(ctypes.addressof(target)), b"overwrite")
    uct.expect("error")
    assert target.value == b"untouched"
    assert "PUT of 9 bytes" in caplog.text
    uct.kill()


def test_a_killed_peer_fails_the_flush_and_later_sends(ours, uct):
    endpoint = ours.connect(*uct.addresses)
    endpoint.flush(timeout=WAIT)
    uct.do("pause")
    endpoint.send(1, b"unread")
    uct.kill()
    with pytest.raises(ferrule.PeerLost, match=str(uct.port)):
        endpoint.flush(timeout=WAIT)
    with pytest.raises(ferrule.PeerLost):
        endpoint.send(1, b"")
    assert endpoint.closed
