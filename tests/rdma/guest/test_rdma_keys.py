"""What the device lets a peer reach, when that peer checks nothing and forgets nothing."""

import contextlib
import struct

import pytest

import ferrule
from tests.rdma.guest.by_hand import DECLINE, KEY, NOTE, OFFER, WANT, Client, slot
from tests.rdma.guest.support import PATIENCE, PROVIDER, A, eventually, without_windows

EAGER, DATA, READ_DONE = 1, 4, 6
# Registered memory is lent only where there are windows.
LOANS = ["large", "registered", "large, without windows"] if PROVIDER == "rxe" else ["large"]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def listener(stack):
    return stack.enter_context(ferrule.listen(f"rdma://{A}:0"))


def assert_connection_lives(client):
    client.stream.send(slot(struct.pack("<IIQ", EAGER, 6, 0) + b"alive\1"))
    assert client.server.recv(timeout=PATIENCE) == b"alive"


@pytest.mark.parametrize("ending", ["cancel", "success"])
@pytest.mark.parametrize("loan", LOANS)
def test_key_of_a_send_is_void_once_it_has_ended(loan, ending, listener, stack):
    memory = bytearray(b"lent" * (1 << (20 if "large" in loan else 16)))
    if loan == "registered":
        stack.enter_context(ferrule.register(memory))
    if "without windows" in loan:
        stack.enter_context(without_windows())
    client = Client(listener, stack)
    send = client.server.isend(memory)
    address, key = client.next_key()
    assert client.read(address, key, 4) == b"lent"
    if ending == "cancel":
        assert send.cancel()
    else:
        client.send_frame(READ_DONE, 1, len(memory), 0)
        send.wait(timeout=PATIENCE)
    memory[:6] = b"secret"
    assert client.read(address, key, 6) is None
    assert_connection_lives(client)

    client.dial_rail()
    client.server.isend(memory)
    assert client.read(*client.next_key(), 6) == b"secret"


@pytest.mark.parametrize(
    "case", ["allowed", "read-only", "out of bounds", "closed", "another connection"]
)
def test_device_guards_a_region_within_registered_memory(case, listener, stack):
    memory = bytearray(b"shared|private")
    stack.enter_context(ferrule.register(memory))
    client = Client(listener, stack)
    region = client.server.expose(memoryview(memory)[:6], writable=case != "read-only")
    address, key = client.next_key()
    assert client.read(address, key, 6) == b"shared"
    if case == "closed":
        region.close()
    elif case == "another connection":
        client = Client(listener, stack)
    written = client.write(address, key, b"x" * (7 if case == "out of bounds" else 6))
    assert written == (case == "allowed")
    assert memory == (b"xxxxxx|private" if written else b"shared|private")
    assert_connection_lives(client)


def test_part_of_a_registered_buffer_is_not_lent_where_that_would_open_the_rest(listener, stack):
    memory = bytearray(1 << 22)
    stack.enter_context(ferrule.register(memory))
    client = Client(listener, stack)
    client.server.isend(memoryview(memory)[1:])
    assert "copied" in client.server.stats()["slow_path"]
    assert client.stream.recv(timeout=PATIENCE)[44] == DATA  # after the ANNOUNCE


def test_second_connection_cannot_read_a_loan_or_the_first_ones_probed_memory(listener, stack):
    memory = bytearray(b"lent" * (1 << 20))
    first, second = Client(listener, stack), Client(listener, stack)
    first.server.isend(memory)
    address, key = first.next_key()
    assert second.read(address, key, 4) is None
    assert first.read(address, key, 4) == b"lent"
    second.dial_rail()
    assert second.read(*first.probe, 1024) in (None, bytes(1024))


@pytest.mark.parametrize(
    "records", [[(9, 0, 1, 0, 8)], [(KEY, 1, 1, 8, 8)], [(KEY, 1, 1, 8, 16), (KEY, 2, 1, 0, 8)]]
)
def test_bad_record_costs_only_the_rail(records, listener, stack):
    client = Client(listener, stack)
    client.rail.send(slot(b"".join(struct.pack("<IIQQQ", *record) for record in records)))
    client.next_offer()
    assert "it sent" in client.server.stats()["slow_path"]
    assert_connection_lives(client)


def test_notes_that_make_no_sense_are_ignored_and_a_refusal_stays_text(listener, stack):
    client = Client(listener, stack)
    for note in (b"\xff", bytes([WANT]), bytes([OFFER, 0]), bytes([DECLINE, 200])):
        client.stream.send(slot(note, NOTE))
    client.rail.abort()
    client.next_offer()
    client.stream.send(slot(bytes([DECLINE, 0]) + b"\x1b[2Jno", NOTE))
    eventually(lambda: "at the peer" in client.server.stats()["slow_path"])
    assert client.server.stats()["slow_path"].isprintable()
    assert_connection_lives(client)
