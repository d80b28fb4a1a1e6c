"""On a link that registers memory, neither side waits for the other to take it up or let it go."""

from tests.protocol.sessions import Pair

LOAN = 100_000  # the fake link's largest


def turn(pair, side):
    """The slow calls that this side makes about what the other has sent."""
    side.link.calls.clear()
    pair.carry(pair.a if side is pair.b else pair.b, 1 << 20)
    side.progress()
    return side.link.calls


def test_receiver_registers_on_a_start_that_leaves_before_the_sender_has():
    pair, into = Pair(min_loan=4000, registers=True), bytearray(LOAN)
    pair.b.irecv_into(into, 0)
    pair.a.isend(bytes(LOAN), 0)
    assert pair.a.link.calls == ["write", "lend", "write"]
    del pair.a.link.outgoing[-32:]  # the LOAN
    assert turn(pair, pair.b) == ["prepare_fetch"]
    assert pair.b.link.holds(into)


def test_each_side_answers_first_and_then_deals_with_its_memory():
    pair, data = Pair(min_loan=4000, registers=True), b"x" * 2 * LOAN
    receiving, sending = pair.b.irecv(0), pair.a.isend(data, 0)
    assert turn(pair, pair.b) == ["write", "prepare_fetch"]
    assert turn(pair, pair.a) == ["reclaim", "lend", "write"]
    assert turn(pair, pair.b) == ["write", "stop_fetch"]
    assert turn(pair, pair.a) == ["write", "reclaim"]
    assert sending.finished
    turn(pair, pair.b)
    assert receiving.result() == data


def test_commit_that_does_not_wait_for_the_return_finds_the_memory_released():
    pair, into = Pair(min_loan=4000, registers=True), bytearray(LOAN)
    receiving = pair.b.irecv_into(into, 0)
    pair.a.isend(bytes(LOAN), 0)
    pair.a.link.outgoing += b"\x08" + bytes(15)
    turn(pair, pair.b)
    assert receiving.result() == LOAN
    assert not pair.b.link.holds(into)


def test_small_message_that_waited_for_credit_is_one_write_and_no_loan():
    pair = Pair(window=0, min_loan=4000, registers=True)
    pair.b.irecv(0)
    pair.a.isend(b"small", 0)
    turn(pair, pair.b)
    assert turn(pair, pair.a) == ["write"]
