"""A connected peer sends false lengths, credits or ring contents."""

import contextlib
import resource
import struct

import numpy as np
import pytest

import ferrule
from tests.faults import by_hand as raw
from tests.faults import kit
from tests.faults.by_hand import RawClient, announce, eager, end, frame
from tests.faults.kit import PATIENCE, KiB, MiB, background, error_of

LIMITS = {"max_message_size": 64 << 30, "max_buffered": 4 * KiB}
ALL_ONES = 2**64 - 1
BEGUN = announce(1, 5, 2048)
OFFERED = BEGUN + frame(raw.READ, 1, 0, 4096, 2048)
PUTTING = frame(raw.PUT, 1, 0, 0, 0, 2048)

LIES = {
    "unknown kind": (frame(24), "unknown kind"),
    "kind zero": (frame(0), "unknown kind"),
    "parts where there are none": (frame(raw.FLUSH, parts=1), "unknown kind"),
    "long eager message": (frame(raw.EAGER, length=65538), "has 65538 bytes"),
    "eager message with no verdict": (frame(raw.EAGER), "has 0 bytes"),
    "long arguments": (frame(raw.ANNOUNCE, length=2**32 - 1), "has 4294967295 bytes"),
    "short arguments": (frame(raw.ANNOUNCE, 1, 5, 8), "has 16 bytes"),
    "empty data": (BEGUN + frame(raw.DATA, 1), "has 0 bytes"),
    "long end": (BEGUN + end(1, b"11"), "has 2 bytes"),
    "long reason": (frame(raw.ABORT, length=1025), "has 1025 bytes"),
    "half a block": (frame(raw.GET, 1, 0, 0, 0), "has 24 bytes"),
    "too many blocks": (frame(raw.PUT, 1, length=16 * MiB + 32), "has 16777248 bytes"),
    "too many ranges": (frame(raw.EXPOSE, length=MiB + 48), "has 1048624 bytes"),
    "size over the limit": (announce(1, 5, 65 << 30, raw.UNPAID), "max_message_size"),
    "negative size": (announce(1, 5, ALL_ONES), "max_message_size"),
    "too many parts": (announce(1, 5, 8, raw.UNPAID, parts=2**20 + 1), "no sense"),
    "bytes in no parts": (announce(1, 5, 8, parts=0), "no sense"),
    "unknown way of paying": (announce(1, 5, 8, 3), "no sense"),
    "table longer than its frame": (frame(raw.EAGER, body=bytes(16), parts=2), "do not fit"),
    "parts too long": (eager(5, b"x", sizes=[1 << 40]), "do not add up"),
    "parts that wrap": (eager(5, b"x", sizes=[ALL_ONES, 2]), "do not add up"),
    "parts too short": (eager(5, b"x", sizes=[0]), "do not add up"),
    "parts of a transfer too short": (
        announce(1, 5, 8, parts=1) + frame(raw.DATA, 1, body=bytes(16)),
        "do not add up",
    ),
    "more than its credit": (eager(5) * 11, "more than its credit"),
    "huge and said to be paid": (announce(1, 5, 60 << 30), "more than its credit"),
    "release of credit that it lacks": (frame(raw.RELEASE, 4 * KiB), "more than its credit"),
    "credit not owed": (frame(raw.CREDIT, 1), "never given"),
    "credit that wraps": (frame(raw.CREDIT, ALL_ONES), "never given"),
    "serial zero": (announce(0, 5, 8), "out of order"),
    "repeated serial": (announce(1, 5, 8) * 2, "out of order"),
    "serial of a reply": (announce(raw.REPLY + 1, 5, 8), "out of order"),
    "get with a message's serial": (BEGUN + frame(raw.GET, 1, 0, 0), "out of order"),
    "put with a message's serial": (BEGUN + PUTTING, "out of order"),
    "sought without a search": (announce(1, 5, 8, raw.SOUGHT), "search that was not made"),
    "miss without a search": (frame(raw.MISS, 5), "search that was not made"),
    "data of nothing": (frame(raw.DATA, 9, body=b"x"), "not under way"),
    "data past the end": (BEGUN + frame(raw.DATA, 1, length=2049), "2049 bytes that were not"),
    "data before a request": (
        announce(1, 5, 60 << 30, raw.UNPAID) + frame(raw.DATA, 1, body=b"x"),
        "not asked for",
    ),
    "data during a read": (OFFERED + frame(raw.DATA, 1, body=b"x"), "not asked for"),
    "end of another": (BEGUN + end(2, raw.VOID), "not under way"),
    "early commit": (BEGUN + end(1), "had not sent"),
    "commit before a request": (announce(1, 5, 0, raw.UNPAID) + end(1), "had not sent"),
    "commit during a read": (OFFERED + end(1), "had not sent"),
    "read of nothing": (frame(raw.READ, 1, 0, 4096, 2048), "not under way"),
    "read of a put": (PUTTING + frame(raw.READ, 1, 0, 4096, 2048), "not a message"),
    "read before a request": (
        announce(1, 5, 8 * KiB, raw.UNPAID) + frame(raw.READ, 1, 0, 4096, 8 * KiB),
        "out of turn",
    ),
    "second read": (OFFERED + frame(raw.READ, 1, 0, 4096, 2048), "out of turn"),
    "read in crumbs": (BEGUN + frame(raw.READ, 1, 0, 8, 1, 16, 1, 24, 2046), "out of turn"),
    "read past the end": (BEGUN + frame(raw.READ, 1, 0, 4096, 2049), "where 2048 are left"),
    "read at no address": (BEGUN + frame(raw.READ, 1, 0, ALL_ONES, 2048), "impossible place"),
    "read of a size that wraps": (
        BEGUN + frame(raw.READ, 1, 0, 8, ALL_ONES, 16, 2049),
        "impossible place",
    ),
    "request for nothing": (frame(raw.REQUEST, 1, 8), "never announced"),
    "end of no read": (frame(raw.READ_DONE, 1, 8, 0), "never announced"),
    "answer to no flush": (frame(raw.FLUSHED, 1), "flush that was not sent"),
    "reply to no get": (frame(raw.DATA, raw.REPLY + 1, body=b"x"), "not under way"),
    "end of a reply": (end(raw.REPLY + 1), "ended a reply"),
    "outcome of nothing": (frame(raw.OUTCOME, 1, 0, 0), "not waiting"),
    "close in mid-message": (BEGUN + frame(raw.CLOSE), "middle of a message"),
}


def send(connection):
    return connection.isend(bytes(2 * MiB))


def get(connection):
    return connection.iget(bytes(16), bytearray(8))


def put(connection):
    return connection.iput(bytes(16), bytes(64 * MiB))


# Each follows a call, whose transfer has the serial 1.
FALSE_ANSWERS = {
    "request past the end": (send, frame(raw.REQUEST, 1, 2 * MiB + 1), "out of turn"),
    "request for less": (send, frame(raw.REQUEST, 1, 9) + frame(raw.REQUEST, 1, 8), "out of turn"),
    "second request": (send, frame(raw.REQUEST, 1, 2 * MiB) * 2, "out of turn"),
    "read that was not offered": (send, frame(raw.READ_DONE, 1, 0, 0), "was not offered"),
    "long reply": (get, frame(raw.DATA, raw.REPLY + 1, body=bytes(9)), "not asked for"),
    "get granted without its data": (get, frame(raw.OUTCOME, 1, 0, 0), "not waiting"),
    "fault in a block that is not there": (get, frame(raw.OUTCOME, 1, 3, 1), "not waiting"),
    "reply to a put": (put, frame(raw.DATA, raw.REPLY + 1, body=b"x"), "not under way"),
    "put granted early": (put, frame(raw.OUTCOME, 1, 0, 0), "not waiting"),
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
        liar.write_at_once(eager(2, b"honest") + data)
        assert_blames(connection, waiting.exception(PATIENCE), words)
        assert connection.recv(tag=2) == b"honest"


@pytest.mark.parametrize("lie", FALSE_ANSWERS)
def test_false_answer_fails_the_call(transport, lie):
    start, data, words = FALSE_ANSWERS[lie]
    with connected(ferrule, transport) as (liar, connection):
        operation = start(connection)
        liar.write_at_once(data)
        assert_blames(connection, error_of(operation.wait, timeout=PATIENCE), words)


@pytest.mark.parametrize(
    ("sent", "words"), [(b"abc", "put that it had not sent"), (b"abcde", "not asked for")]
)
def test_put_of_another_size_than_its_blocks(front, transport, sent, words):
    with connected(front, transport) as (liar, connection):
        memory = bytearray(8)
        region = connection.expose(memory, writable=True)
        put = frame(raw.PUT, 1, *struct.unpack("<2Q", region.key), 0, 4)
        liar.write(put + frame(raw.DATA, 1, body=sent) + end(1))
        assert_blames(connection, error_of(connection.recv, timeout=PATIENCE), words)
        assert memory[4:] == bytes(4)


def test_blocks_that_would_take_too_long_a_list_are_denied(front):
    with connected(front, "tcp") as (liar, connection):
        memory = memoryview(bytes(4096))
        region = connection.expose([memory[start : start + 1] for start in range(0, 4096, 2)])
        liar.write(frame(raw.GET, 1, *struct.unpack("<2Q", region.key), *[0, 2048] * 2200))
        liar.wait_for(frame(raw.OUTCOME, 1, 6, 0))  # in too many pieces
        assert not connection.closed


def test_region_at_no_address(front):
    with connected(front, "shm") as (liar, connection):
        liar.write(frame(raw.EXPOSE, 0, 1, 2, 3, 1, ALL_ONES, 8))
        assert_blames(connection, error_of(connection.recv, timeout=PATIENCE), "impossible place")


@pytest.mark.unsanitized
def test_announcements_take_no_memory_and_are_bounded(peer):
    def confine(my):
        room = kit.status("VmSize") + 512 * MiB
        resource.setrlimit(resource.RLIMIT_AS, (room, room))

    address = peer.call(kit.listen_in, "tcp")
    with RawClient(address, "tcp") as liar:
        peer.call(kit.accept_in)
        peer.call(confine)
        for number in range(1, 1026):
            liar.write(announce(number, number, 8 << 30, raw.UNPAID, parts=1 << 20))
        error = peer.call(lambda my: error_of(my.connection.recv, tag=5000, timeout=PATIENCE))
    assert type(error) is ferrule.ProtocolError
    assert "more than 1024" in str(error)


@pytest.mark.unsanitized
def test_size_of_a_wanted_message_takes_no_memory_until_its_bytes_come(peer):
    address = peer.call(kit.listen_in, "tcp")
    with RawClient(address, "tcp") as liar:
        peer.call(kit.accept_in)
        before = kit.status("VmHWM", peer.pid)
        peer.call(lambda my: setattr(my, "receive", my.connection.irecv()))
        liar.write(announce(1, 0, 1 << 30, raw.UNPAID))
        liar.wait_for(frame(raw.REQUEST, 1, 1 << 30))
        liar.write(frame(raw.DATA, 1, body=b"x") + end(1))
        error = peer.call(lambda my: error_of(my.receive.wait, timeout=PATIENCE))
    assert "had not sent" in str(error)
    assert kit.status("VmHWM", peer.pid) - before < 16 * MiB


@pytest.mark.unsanitized
def test_table_of_parts_takes_no_memory_until_their_bytes_come(peer):
    count = 32768
    with RawClient(peer.call(kit.listen_in, "tcp"), "tcp") as liar:
        peer.call(kit.accept_in)
        before = kit.status("VmHWM", peer.pid)
        peer.start(lambda my: error_of(my.connection.recv_parts, timeout=PATIENCE))
        liar.write(announce(1, 0, count * 4096, raw.UNPAID, parts=count))
        liar.wait_for(frame(raw.REQUEST, 1, count * (8 + 4096)))
        liar.write(frame(raw.DATA, 1, body=struct.pack("<Q", 4096) * count))
        liar.write(frame(raw.DATA, 1, body=b"x") + end(1))
        assert "had not sent" in str(peer.result())
    assert kit.status("VmHWM", peer.pid) - before < 16 * MiB


@pytest.mark.parametrize("late", [eager(0, b"late"), eager(0, b"late")[:-2], BEGUN], ids=len)
def test_message_after_a_close_is_never_delivered(front, transport, late):
    with connected(front, transport) as (liar, connection):
        liar.write_at_once(frame(raw.CLOSE) + late)
        error = error_of(connection.recv, timeout=PATIENCE)
        assert type(error) in (ferrule.Closed, ferrule.ProtocolError)


def test_peer_that_asks_and_never_reads_the_answers_is_cut_off(front):
    with connected(front, "tcp") as (liar, connection):
        waiting = background(connection.recv)
        with contextlib.suppress(ConnectionError):
            for _ in range(256):
                liar.write(frame(raw.FLUSH, 1) * (MiB // 16))
        assert_blames(connection, waiting.exception(PATIENCE), "does not read")


def test_peer_that_piles_up_gets_is_cut_off(front):
    with connected(front, "tcp") as (liar, connection):
        region = connection.expose(bytes(32 * MiB))
        key = struct.unpack("<2Q", region.key)
        waiting = background(connection.recv)
        liar.write(b"".join(frame(raw.GET, n, *key, 0, 32 * MiB) for n in range(1, 1000)))
        assert_blames(connection, waiting.exception(PATIENCE), "gets and puts waiting")


@pytest.mark.parametrize("size", [0, 256 * KiB + 1, 2**31, 2**32 - 1])
def test_false_record_size_in_the_ring(front, size):
    with connected(front, "shm") as (liar, connection):
        waiting = background(connection.recv)
        liar.fill_slot(b"", size)
        assert_blames(connection, waiting.exception(PATIENCE), "impossible record")


@pytest.mark.parametrize("value", [1 << 40, ALL_ONES - (1 << 20) + 1])
@pytest.mark.parametrize("index", [raw.SLOTS_READ, raw.BULK_READ])
def test_false_read_position_in_the_ring(front, index, value):
    with connected(front, "shm") as (liar, connection):
        liar.store(index, value)
        error = error_of(connection.send_many, [bytes(60 * KiB)] * 10, timeout=PATIENCE)
        assert_blames(connection, error, "never wrote")


def test_read_of_memory_that_is_not_there_is_declined(front):
    with connected(front, "tcp") as (liar, connection):
        waiting = background(connection.recv, tag=5)
        liar.write(OFFERED)
        liar.wait_for(frame(raw.READ_DONE, 1, 0, 0))
        liar.write(frame(raw.DATA, 1, body=b"x" * 2048) + end(1))
        assert waiting.result(PATIENCE) == b"x" * 2048


@pytest.mark.parametrize(
    ("start", "size", "key_error", "writing", "allowed"),
    [
        (0, 4096, 0, False, True),
        (-4096, 4096, 0, False, False),
        (MiB - 1, 2, 0, False, False),
        (0, ALL_ONES, 0, False, False),
        (0, 4096, 1, False, False),
        (0, 4096, 4096, False, False),
        (0, 4096, 0, True, False),
    ],
)
def test_owner_copies_for_its_peer_only_what_it_exposed(start, size, key_error, writing, allowed):
    memory, target = np.ones(3 * MiB, "u1"), np.zeros(2 * MiB, "u1")
    exposed, nonce = memory[MiB : 2 * MiB], np.array([1, 2], "u8")
    (open_job, done, failed), own_key = (1, 3, 4), 4096
    with connected(ferrule, "shm") as (liar, connection), connection.expose(exposed):
        liar.memory[raw.NONCE : raw.NONCE + 24] = struct.pack("<3Q", *nonce, nonce.ctypes.data)
        liar.store(raw.GRANTS, own_key)
        [key] = struct.unpack_from("<Q", liar.memory, raw.SIDE + raw.GRANTS + 8)
        theirs, ours = (key + key_error, exposed.ctypes.data + start), (own_key, target.ctypes.data)
        liar.memory[raw.JOB + 8 : raw.JOB + 56] = struct.pack("<6Q", *theirs, *ours, size, writing)
        liar.store(raw.JOB, open_job)
        kit.eventually(lambda: liar.memory[raw.JOB] in (done, failed))
        assert liar.memory[raw.JOB] == (done if allowed else failed)
        assert target.sum() == (size if allowed else 0)
        assert memory.all()
