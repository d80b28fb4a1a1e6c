"""The bytes of version 1, which every later release must still speak. Never change them."""

import struct

import pytest

import ferrule
from ferrule._transports.shm import ring
from tests.protocol.sessions import Pair, new_session

KEY = bytes(range(16))


def frame(kind, word=0, *arguments, body=b"", parts=None):
    body = struct.pack(f"<{len(arguments)}Q", *arguments) + body
    return (
        struct.pack("<IIQ", kind | (0 if parts is None else parts + 1) << 8, len(body), word) + body
    )


def said(side):
    return bytes(side.link.outgoing)


def exchange(pair, side):
    """What this side says now, which the other then hears."""
    data = said(side)
    pair.carry(side, len(data) or 1)
    (pair.b if side is pair.a else pair.a).progress()
    return data


def test_small_messages():
    session = new_session()
    session.isend(b"hi", 5)
    session.isend_parts([b"a", b"bc"], 6)
    assert said(session) == bytes.fromhex(
        "01000000 02000000 0500000000000000 6869"
        "01030000 13000000 0600000000000000 0100000000000000 0200000000000000 616263"
    )


def test_offer_want_and_withdrawal():
    pair = Pair(window=0)
    pair.a.isend(b"hi", 5)
    pair.a.isend(b"no", 6).cancel()
    pair.b.irecv(5)
    assert exchange(pair, pair.a) == frame(2, 5, 1, 2) + frame(11) + frame(2, 6, 2, 2) + frame(9, 2)
    assert exchange(pair, pair.b) == frame(3, 1)
    assert exchange(pair, pair.a) == frame(4, 1, 0) + frame(5, body=b"hi") + frame(8)


def test_loan_credit_flush_and_close():
    pair = Pair(window=100_000, min_loan=1000)
    data = bytearray(70_000)
    pair.a.isend(data, 0)
    pair.b.irecv(0)
    opening = said(pair.a)
    address = int.from_bytes(opening[-16:-8], "little")
    assert opening == frame(2, 0, 1, 70_000) + frame(4, 1, 1) + frame(6, 70_000, address, 7)
    pair.carry(pair.a, 70_000)
    pair.b.progress()
    assert exchange(pair, pair.b) == frame(7, 70_000)
    pair.a.flush()
    pair.a.close()
    assert exchange(pair, pair.a) == frame(8) + frame(12, 1) + frame(14, 0)
    pair.b.progress()
    assert exchange(pair, pair.b) == frame(10, 70_384) + frame(13, 1) + frame(14, 1)


def test_a_receipt_even_within_a_transfer():
    session = new_session()
    session.link.incoming += frame(2, 0, 1, 5) + frame(4, 1, 1) + frame(3, 2**63 + 4096)
    session.progress()
    assert said(session) == frame(22, 4096)


def test_get_and_put():
    pair = Pair()
    pair.b.expose(b"abcd", False, KEY)
    pair.a.access_memory(KEY, bytearray(2), 1, False)
    pair.a.access_memory(KEY, b"x", 3, True)
    key = struct.unpack("<2Q", KEY)
    put = frame(16, 2, *key, 3, 1) + frame(5, body=b"x") + frame(8)
    assert exchange(pair, pair.a) == frame(15, 1, *key, 1, 2) + put
    assert said(pair.b) == frame(18, 2, 3) + frame(17, 1, 1) + frame(5, body=b"bc") + frame(8)


def test_shared_memory_size():
    assert ring.SIZE == 2 * (4096 + 256 * 128 + 256 * 1024)


@pytest.mark.parametrize(
    "data",
    [
        frame(0),
        frame(22),
        frame(23),
        frame(1, body=bytes(1)) + frame(1, body=bytes(65537)),
        frame(1, body=bytes(7), parts=1),
        frame(1, 0, 2, body=b"abc", parts=1),
        frame(1, 0, 2**64 - 1, 4, body=b"abc", parts=2),
        frame(1, body=b"abc", parts=0),
        frame(1, body=bytes(60_000)) * 20,
        frame(2, 0, 1, 2**40),
        frame(2, 0, 1, 5) * 2,
        frame(2, 0, 1),
        b"".join(frame(2, 0, serial, 5) for serial in range(1025)),
        frame(2, 0, 1, 5) + frame(4, 1, 0),
        frame(2, 0, 1, 2**29) + frame(4, 1, 1),
        frame(2, 0, 1, 5) + frame(4, 1, 1) + frame(5, body=bytes(6)),
        frame(2, 0, 1, 5) + frame(4, 1, 1) + frame(6, 6, 0, 0),
        frame(2, 0, 1, 5) + frame(4, 1, 1) + frame(8),
        frame(2, 0, 1, 5) + frame(14),
        frame(4, 1, 1),
        frame(5, body=b"x"),
        frame(7, 1),
        frame(9, 1),
        frame(10, 1),
        frame(13, 1),
        frame(17, 1, 1),
        frame(18, 1, 0),
    ],
    ids=lambda data: data[:8].hex() + f"-{len(data)}",
)
def test_false_frames_end_the_session(data):
    session = new_session()
    receive = session.irecv(9)
    session.link.incoming += data
    for _ in range(20):
        session.progress()
    assert isinstance(receive.error, ferrule.ProtocolError)
    assert session.link.closed
