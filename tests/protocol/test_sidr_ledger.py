"""The layouts of service-id requests, and the memory that recognises a repeated message."""

import contextlib
import random

import pytest

from ferrule._base.errors import PeerLost, ProtocolError, Rejected
from ferrule.sidr import _protocol as sidr
from ferrule.sidr._protocol import Ledger, Message, Receipt, RequestHeader, Retries, Stream

MESSAGE = Message(31, b"hi", b"streamid", 0x01020304, 0x01020300, 61)


def take(ledger, message, now=0):
    if ledger.is_repeat(message, now) or not ledger.has_room(message, now):
        return False
    ledger.record(message, now)
    return True


def test_message_has_the_documented_bytes():
    raw = b"\xfe\x01\x1f\x02streamid\x01\x02\x03\x04\x00\x04\x00\x3dhi"
    assert MESSAGE.pack() == raw
    assert Message.unpack(raw.ljust(180, b"\0"), "peer") == MESSAGE
    assert (sidr.MAX_PAYLOAD, *RequestHeader.room) == (160, 178, 134, 134)


@pytest.mark.parametrize(
    "raw",
    [
        MESSAGE.pack()[:19],
        MESSAGE.pack()[:21],
        b"\xfe\x02" + MESSAGE.pack()[2:],
        MESSAGE._replace(id=32).pack(),
        MESSAGE._replace(floor=MESSAGE.sequence - sidr.WINDOW).pack(),
        MESSAGE._replace(sequence=0, floor=-1).pack(),
        MESSAGE._replace(lifetime=sidr.MAX_LIFETIME + 1).pack(),
    ],
)
def test_malformed_message_is_refused(raw):
    with pytest.raises(ProtocolError, match="peer"):
        Message.unpack(raw, "peer")


@pytest.mark.parametrize("raw", [b"", bytes(136), sidr.MAGIC, sidr.MAGIC + b"\x04"])
def test_only_a_messengers_reply_is_a_receipt(raw):
    with pytest.raises(ProtocolError):
        Receipt.unpack(raw, "peer")


@pytest.mark.parametrize(
    ("raw", "kind"), [(b"\0\xe9", Rejected), (b"", PeerLost), (b"\xff\xe9", ProtocolError)]
)
def test_only_private_data_makes_a_refusal_a_rejection(raw, kind):
    assert type(RequestHeader().refusal(raw.ljust(136, b"\0"), "peer")) is kind


def test_waits_double_up_to_a_limit_and_the_receiver_remembers_for_longer():
    retries = Retries(0.25, 20)
    assert [retries.wait(tries) for tries in (0, 1, 2, 3, 4, 10**9)] == [0.25, 0.5, 1, 2, 2, 2]
    assert retries.lifetime > sum(map(retries.wait, range(21)))
    assert Retries(1e300, 2**62).lifetime == sidr.MAX_LIFETIME


@pytest.mark.parametrize("seed", range(10))
def test_message_is_taken_once_whatever_is_lost_repeated_or_late(seed):
    chance, ledger = random.Random(seed), Ledger()
    streams = [Stream(bytes([number]) * 8) for number in range(3)]
    in_flight, sent, taken = {}, [], set()
    for _ in range(3000):
        if chance.random() < 0.3 or not in_flight:
            stream = chance.choice(streams)
            sent.append(Message(0, b"", stream.name, stream.begin(), stream.floor, 60))
            in_flight[sent[-1]] = stream
        message = chance.choice(chance.choice([sent, list(in_flight)]))
        if take(ledger, message):
            assert message not in taken
            taken.add(message)
        if message in in_flight:
            assert message in taken
        if chance.random() < 0.5:  # its receipt arrives
            with contextlib.suppress(KeyError):
                in_flight.pop(message).end(message.sequence)
    assert len(taken) > 800


def test_memory_for_a_stream_is_bounded_even_behind_a_straggler():
    ledger, stream = Ledger(), Stream(b"a")
    stream.begin()
    while not stream.exhausted:
        number = stream.begin()
        assert take(ledger, Message(0, b"", b"a", number, stream.floor, 60))
        stream.end(number)
    assert ledger.streams[b"a"].bits.bit_length() == sidr.WINDOW
    assert take(ledger, Message(0, b"", b"a", 0, 0, 60))
    assert take(ledger, Message(0, b"", b"a", 2**32 - 1, 2**32 - 1, 60))
    assert ledger.streams[b"a"].bits == 1


def test_full_ledger_turns_strangers_away_rather_than_forget_a_sender_that_may_repeat():
    ledger = Ledger(capacity=2)
    first, second, third = (Message(0, b"", name, 0, 0, 60) for name in (b"1", b"2", b"3"))
    assert take(ledger, first) and take(ledger, second)
    assert not take(ledger, third, now=59)
    assert ledger.is_repeat(first, now=59)
    assert take(ledger, third, now=61)
    assert set(ledger.streams) == {b"1", b"3"}
