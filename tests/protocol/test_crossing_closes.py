"""What is under way when the peer's CLOSE is already on the link."""

import pytest

from tests.protocol.sessions import Pair

KEY = b"k" * 16


def succeeded(*operations):
    return all(operation.finished and operation.error is None for operation in operations)


@pytest.mark.parametrize("capacity", [1, 16, 33])
def test_closes_on_a_full_link_report_what_was_delivered(capacity):
    pair = Pair(capacity=capacity)
    operations = [pair.a.isend(b"last words" * 10, 0), pair.a.close(), pair.b.close()]
    for _ in range(200):  # b answers before a has a turn to use the room
        for _ in range(20):
            for side in pair.sides:
                pair.carry(side, capacity)
            pair.b.progress()
        pair.a.progress()
    assert succeeded(*operations)
    assert pair.b.irecv(0).result() == b"last words" * 10


def test_side_that_has_stopped_waiting_still_returns_credit():
    pair = Pair(window=1 << 20)
    pair.a.isend(bytes(200_000), 0)  # too little for its credit to be returned unasked
    pair.b.irecv(0)
    pair.settle()
    impatient = pair.b.close()
    operations = [pair.a.isend(bytes(900_000), 0), pair.a.close()]
    pair.carry(pair.b, 1 << 20)
    assert not impatient.cancel()
    pair.settle()
    assert succeeded(impatient, *operations)


@pytest.mark.parametrize("closes_too", [False, True])
def test_flush_gets_its_answer(closes_too):
    pair = Pair()
    operations = [pair.a.close(), pair.b.isend(b"last words", 0), pair.b.flush()]
    if closes_too:
        operations.append(pair.b.close())
    pair.carry(pair.a, 1 << 20)
    pair.b.progress()
    pair.settle()
    assert succeeded(*operations)
    assert all(side.link.closed for side in pair.sides)


def test_put_before_a_close_gets_its_answer():
    pair, region = Pair(), bytearray(4)
    pair.a.expose(region, True, KEY)
    operations = [pair.a.close(), pair.b.access_memory(KEY, b"data", 0, True), pair.b.close()]
    pair.carry(pair.a, 1 << 20)
    pair.b.progress()
    pair.settle()
    assert succeeded(*operations)
    assert region == b"data"
