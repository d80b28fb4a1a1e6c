"""What is under way when the peer's CLOSE is already in the stream."""

import pytest

from tests.protocol.sessions import (
    KEY,
    Accessing,
    Closing,
    Exposure,
    Flushing,
    Pair,
    Receiving,
    Sending,
    statuses,
)


@pytest.mark.parametrize("capacity", [1, 16, 33])
def test_closes_on_a_full_stream_report_what_was_delivered(capacity):
    with Pair(capacity=capacity) as pair:
        calls = [Sending(pair.a, 0, [b"last words" * 10]), Closing(pair.a), Closing(pair.b)]
        for _ in range(200):  # b answers before a has a turn to use the room
            for _ in range(20):
                for side in pair.sides:
                    pair.carry(side, capacity)
                pair.b.progress()
            pair.a.progress()
        assert statuses(*calls) == {"succeeded"}
        assert Receiving(pair.b, 0).collect() == b"last words" * 10


def test_side_that_has_sent_its_close_still_returns_credit():
    with Pair(max_buffered=1 << 20) as pair:
        Sending(pair.a, 0, [bytes(200_000)])  # too little for its credit to be returned unasked
        Receiving(pair.b, 0)
        pair.settle()
        calls = [Closing(pair.b), Sending(pair.a, 0, [bytes(900_000)]), Closing(pair.a)]
        pair.settle()
        assert statuses(*calls) == {"succeeded"}
        assert Receiving(pair.b, 0).collect() == bytes(900_000)


@pytest.mark.parametrize("closes_too", [False, True])
def test_flush_gets_its_answer(closes_too):
    with Pair() as pair:
        calls = [Closing(pair.a), Sending(pair.b, 0, [b"last words"]), Flushing(pair.b)]
        if closes_too:
            calls.append(Closing(pair.b))
        pair.carry(pair.a)
        pair.b.progress()
        pair.settle()
        assert statuses(*calls) == {"succeeded"}
        assert pair.a.is_over and pair.b.is_over


def test_put_before_a_close_gets_its_answer():
    with Pair() as pair:
        region = bytearray(4)
        Exposure(pair.a, KEY, [region], True)
        calls = [Closing(pair.a), Accessing(pair.b, KEY, [(0, 4)], b"data", True), Closing(pair.b)]
        pair.carry(pair.a)
        pair.b.progress()
        pair.settle()
        assert statuses(*calls) == {"succeeded"}
        assert region == b"data"


def test_close_that_the_peer_never_confirms_is_not_a_success():
    with Pair() as pair:
        Sending(pair.a, 0, [b"last words"])
        closing = Closing(pair.a)
        for now in range(1, 30):
            pair.a.tick(now)
        assert closing.status == "pending"
        pair.a.stream.hung_up = True
        pair.a.progress()
        assert (closing.status, pair.a.ending[0]) == ("ended", "lost")
