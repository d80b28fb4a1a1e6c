"""A connected peer sends false lengths, credits or ring contents."""

import contextlib
import resource
import struct

import numpy as np
import pytest

import ferrule
from tests.faults import by_hand as raw
from tests.faults import kit
from tests.faults.by_hand import RawClient, frame
from tests.faults.kit import PATIENCE, KiB, MiB, background, error_of

LIMITS = {"max_message_size": 64 << 30, "max_buffered": 4 * KiB}
BEGUN = frame(raw.OFFER, 5, 1, 100) + frame(raw.START, 1, 1)
ALL_ONES = 2**64 - 1

LIES = {
    "unknown kind": (frame(99), "unknown kind"),
    "kind zero": (frame(0), "unknown kind"),
    "long small message": (frame(raw.MESSAGE, length=2**32 - 1), "small message of"),
    "long arguments": (frame(raw.OFFER, length=2**32 - 1), "with 4294967295 bytes"),
    "offer over the limit": (frame(raw.OFFER, 5, 1, 65 << 30), "over our limit"),
    "offer of a negative size": (frame(raw.OFFER, 5, 1, ALL_ONES), "over our limit"),
    "too many parts": (frame(raw.OFFER, 5, 1, 8, parts=2**24 - 2), "parts"),
    "table longer than message": (frame(raw.MESSAGE, body=bytes(8), parts=2), "small message"),
    "parts too long": (frame(raw.MESSAGE, 5, 1 << 40, body=b"x", parts=1), "more than"),
    "parts that wrap": (frame(raw.MESSAGE, 5, ALL_ONES, 2, body=b"x", parts=2), "more than"),
    "parts too short": (frame(raw.MESSAGE, 5, 0, body=b"x", parts=1), "less than"),
    "parts of a transfer too short": (
        frame(raw.OFFER, 5, 1, 8, parts=1)
        + frame(raw.START, 1, 1)
        + frame(raw.DATA, body=bytes(16))
        + frame(raw.COMMIT),
        "less than",
    ),
    "more than its credit": (frame(raw.MESSAGE, 5) * 11, "credit"),
    "huge and said to be paid": (
        frame(raw.OFFER, 5, 1, 60 << 30) + frame(raw.START, 1, 1),
        "credit",
    ),
    "huge and not asked for": (frame(raw.OFFER, 5, 1, 60 << 30) + frame(raw.START, 1, 0), "asked"),
    "credit not owed": (frame(raw.CREDIT, 1), "not owed"),
    "credit that wraps": (frame(raw.CREDIT, ALL_ONES), "not owed"),
    "repeated offer": (frame(raw.OFFER, 5, 1, 8) * 2, "repeated an offer"),
    "start of nothing": (frame(raw.START, 9, 1), "not offered"),
    "data outside a transfer": (frame(raw.DATA, body=b"x"), "outside a transfer"),
    "data past the end": (BEGUN + frame(raw.DATA, length=101), "101 bytes where 100"),
    "loan past the end": (BEGUN + frame(raw.LOAN, ALL_ONES, 0, 0), "where 100 were due"),
    "early commit": (BEGUN + frame(raw.COMMIT), "100 bytes early"),
    "close in mid-message": (BEGUN + frame(raw.CLOSE), "middle of a message"),
    "withdrawal of another": (BEGUN + frame(raw.WITHDRAW, 2), "not offered"),
    "return of no loan": (frame(raw.RETURN, 8), "fetched 8 of 0"),
    "answer to no flush": (frame(raw.FLUSHED, 1), "flush"),
    "receipt for nothing": (frame(raw.RECEIPT, 1), "receipt"),
    "reply to no get": (frame(raw.REPLY, 1, 1), "get that was not made"),
    "outcome of nothing": (frame(raw.OUTCOME, 1, 0), "not waiting"),
    "transfer in a transfer": (BEGUN + frame(raw.PUT, 2, 0, 0, 0, 8), "middle of another"),
    "endless put": (frame(raw.PUT, 1, 0, 0, 0, ALL_ONES), "put of"),
}


@contextlib.contextmanager
def connected(front, transport, **options):
    listener = front.listen(kit.LOOPBACK, **options)
    with listener, RawClient(listener.address, transport) as liar:
        connection = listener.accept(timeout=PATIENCE)
        yield liar, connection
        connection.abort()


def assert_blames(connection, error, words):
    assert type(error) is ferrule.ProtocolError
    assert words in str(error)
    assert str(connection.peer_address) in str(error)
    assert type(error_of(connection.send, b"x")) is ferrule.ProtocolError


@pytest.mark.parametrize("lie", LIES)
def test_false_frame_ends_that_connection_alone(front, transport, lie):
    data, words = LIES[lie]
    with connected(front, transport, **LIMITS) as (liar, connection):
        waiting = background(connection.recv, tag=1)
        liar.write(frame(raw.MESSAGE, 2, body=b"honest") + data)
        assert_blames(connection, waiting.exception(PATIENCE), words)
        assert connection.recv(tag=2) == b"honest"


@pytest.mark.unsanitized
def test_offers_take_no_memory_and_are_bounded(peer):
    def confine(my):
        room = kit.status("VmSize") + 512 * MiB
        resource.setrlimit(resource.RLIMIT_AS, (room, room))

    address = peer.call(kit.listen_in, "tcp")
    with RawClient(address, "tcp") as liar:
        peer.call(kit.accept_in)
        peer.call(confine)
        liar.write(b"".join(frame(raw.OFFER, n, n, 8 << 30, parts=1 << 20) for n in range(1025)))
        error = peer.call(lambda my: error_of(my.connection.recv, tag=5000, timeout=PATIENCE))
    assert type(error) is ferrule.ProtocolError
    assert "too many" in str(error)


@pytest.mark.unsanitized
def test_size_of_a_wanted_message_takes_no_memory_until_its_bytes_come(peer):
    address = peer.call(kit.listen_in, "tcp")
    with RawClient(address, "tcp") as liar:
        peer.call(kit.accept_in)
        before = kit.status("VmHWM", peer.pid)
        peer.call(lambda my: setattr(my, "receive", my.connection.irecv()))
        liar.write(frame(raw.OFFER, 0, 1, 1 << 30) + frame(raw.FLUSH, 1))
        liar.wait_for(frame(raw.WANT, 1))
        liar.write(frame(raw.START, 1, 0) + frame(raw.DATA, body=b"x") + frame(raw.COMMIT))
        error = peer.call(lambda my: error_of(my.receive.wait, timeout=PATIENCE))
    assert "bytes early" in str(error)
    assert kit.status("VmHWM", peer.pid) - before < 16 * MiB


@pytest.mark.unsanitized
def test_table_of_parts_takes_no_memory_until_their_bytes_come(peer):
    count = 32768
    with RawClient(peer.call(kit.listen_in, "tcp"), "tcp") as liar:
        peer.call(kit.accept_in)
        before = kit.status("VmHWM", peer.pid)
        peer.start(lambda my: error_of(my.connection.recv_parts, timeout=PATIENCE))
        liar.write(frame(raw.OFFER, 0, 1, count * 4096, parts=count))
        liar.wait_for(frame(raw.WANT, 1))
        table = frame(raw.DATA, body=struct.pack("<Q", 4096) * count + b"x")
        liar.write(frame(raw.START, 1, 0) + table + frame(raw.COMMIT))
        assert "bytes early" in str(peer.result())
    assert kit.status("VmHWM", peer.pid) - before < 16 * MiB


def test_message_after_a_close_is_never_delivered(front, transport):
    with connected(front, transport) as (liar, connection):
        liar.write(frame(raw.CLOSE) + frame(raw.MESSAGE, body=b"late"))
        assert type(error_of(connection.recv)) in (ferrule.Closed, ferrule.ProtocolError)


def test_peer_that_asks_and_never_reads_the_answers_is_cut_off(front):
    with connected(front, "tcp") as (liar, connection):
        waiting = background(connection.recv)
        with contextlib.suppress(ConnectionError):
            for _ in range(256):
                liar.write(frame(raw.FLUSH, 1) * (MiB // 16))
        assert_blames(connection, waiting.exception(PATIENCE), "does not read")


def test_peer_that_piles_up_gets_is_cut_off(front):
    with connected(front, "tcp") as (liar, connection):
        key = struct.unpack("<2Q", connection.expose(bytes(32 * MiB)).key)
        waiting = background(connection.recv)
        liar.write(b"".join(frame(raw.GET, n, *key, 0, 32 * MiB) for n in range(1, 1000)))
        assert_blames(connection, waiting.exception(PATIENCE), "gets waiting")


@pytest.mark.parametrize("size", [0, 256 * KiB + 1, 2**31, 2**32 - 1])
def test_false_record_size_in_the_ring(front, size):
    with connected(front, "shm") as (liar, connection):
        waiting = background(connection.recv)
        liar.fill_slot(b"", size)
        assert_blames(connection, waiting.exception(PATIENCE), f"record of {size} bytes")


@pytest.mark.parametrize("value", [1 << 40, ALL_ONES - (1 << 20) + 1])
@pytest.mark.parametrize("index", [raw.SLOTS_READ, raw.BULK_READ])
def test_false_read_position_in_the_ring(front, index, value):
    with connected(front, "shm") as (liar, connection):
        liar.store(index, value)
        error = error_of(connection.send_parts, [bytes(60 * KiB)] * 10, timeout=PATIENCE)
        assert_blames(connection, error, "never wrote")


def test_loan_of_memory_that_is_not_there_is_declined(front, transport):
    with connected(front, transport) as (liar, connection):
        waiting = background(connection.recv, tag=5)
        streamed = frame(raw.DATA, body=bytes(range(100))) + frame(raw.COMMIT)
        liar.write(BEGUN + frame(raw.LOAN, 100, 4096, 0) + streamed)
        assert waiting.result(PATIENCE) == bytes(range(100))


@pytest.mark.parametrize(("start", "size"), [(-4096, 4096), (MiB - 1, 2), (0, ALL_ONES)])
def test_receiver_cannot_have_the_sender_copy_what_it_did_not_lend(start, size):
    memory, target = np.ones(3 * MiB, "u1"), np.zeros(2 * MiB, "u1")
    lent, (open_job, failed) = memory[MiB : 2 * MiB], (1, 4)
    with connected(ferrule, "shm", max_buffered=MiB) as (liar, connection):
        send = connection.isend(lent)
        liar.write(frame(raw.WANT, 1))
        job = struct.pack("<4Q", lent.ctypes.data + start, 0, target.ctypes.data, size)
        liar.memory[raw.JOB + 8 : raw.JOB + 40] = job
        liar.store(raw.JOB, open_job)
        kit.eventually(lambda: liar.memory[raw.JOB] == failed)
        assert not target.any()
        assert not send.done()
