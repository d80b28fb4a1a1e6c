"""A transfer that is taken back at any byte harms nothing, whatever stands in for its rest."""

import itertools

import pytest

import ferrule
from tests.protocol.sessions import Pair

KEY = b"k" * 16
PARTS = [b"a" * 20, b"", b"b" * 30, b"c" * 5]
WHOLE = b"".join(PARTS)


def message(send, receive):
    def start(pair):
        receiving, sending = receive(pair.b), send(pair.a)

        def check():
            if sending.error is None:
                assert receiving.result() in (WHOLE, [WHOLE], PARTS, len(WHOLE))
            else:
                assert receiving.cancel()

        return sending, sending.cancel, check

    return start


def put(pair):
    region = bytearray(len(WHOLE))
    pair.b.expose(region, True, KEY)
    putting = pair.a.access_memory(KEY, WHOLE, 0, True)

    def check():
        assert region == WHOLE or (putting.error and region == bytes(len(WHOLE)))

    return putting, putting.cancel, check


def reply(pair):
    exposure, into = pair.a.expose(WHOLE, False, KEY), bytearray(len(WHOLE))
    getting = pair.b.access_memory(KEY, into, 0, False)

    def check():
        assert getting.finished
        assert into == (bytes(len(WHOLE)) if getting.error else WHOLE)
        assert getting.error is None or type(getting.error) is ferrule.AccessDenied

    return getting, lambda: pair.a.revoke(exposure, False), check


SENDS = {
    "send": lambda side: side.isend(WHOLE, 0),
    "send_parts": lambda side: side.isend_parts(PARTS, 0),
}
RECEIVES = {
    "recv": lambda side: side.irecv(0),
    "recv_into": lambda side: side.irecv_into(bytearray(len(WHOLE)), 0),
    "recv_parts": lambda side: side.irecv_parts(0),
}
TRANSFERS = {"put": put, "reply": reply} | {
    f"{send}-{receive}": message(SENDS[send], RECEIVES[receive])
    for send in SENDS
    for receive in RECEIVES
}
LINKS = {"streamed": {}, "lent": {"min_loan": 8}, "registered": {"min_loan": 8, "registers": True}}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("transfer", TRANSFERS)
def test_withdrawal_at_each_byte_leaves_the_connection_whole(transfer, link):
    for steps in itertools.count():
        pair = Pair(window=0, capacity=1, **LINKS[link])
        pair.b.link.reads_recalled = True
        operation, withdraw, check = TRANSFERS[transfer](pair)
        for side in pair.sides * steps:
            pair.carry(side, 1)
            side.progress()
        too_late = operation.finished
        withdraw()
        following = pair.b.irecv(1)
        pair.a.isend(b"following", 1)
        pair.settle()
        assert following.result() == b"following"
        check()
        if too_late:
            break
    assert steps > len(WHOLE)
    assert operation.error is None


@pytest.mark.parametrize("writing", [False, True], ids=["get", "put"])
def test_loan_that_is_read_after_its_lender_aborted_leaves_nothing_behind(writing):
    pair, target = Pair(min_loan=8), bytearray(len(WHOLE))
    pair.b.link.reads_recalled = True
    if writing:
        pair.b.expose(target, True, KEY)
        pair.a.access_memory(KEY, WHOLE, 0, True)
    else:
        pair.a.expose(WHOLE, False, KEY)
        pair.b.access_memory(KEY, target, 0, False)
        pair.carry(pair.b, 1 << 20)
        pair.a.progress()
    pair.a.abort()
    pair.settle()
    assert type(pair.b.refusal) is ferrule.PeerLost
    assert target == bytes(len(WHOLE))


def test_cancelling_a_receive_leaves_the_fetch_of_another_message_alone():
    pair = Pair(window=0, min_loan=8)
    moving, waiting = (pair.b.irecv_into(bytearray(len(WHOLE)), tag) for tag in (0, 1))
    for tag in (0, 1):
        pair.a.isend(WHOLE, tag)
    for side in pair.sides * 2:
        pair.carry(side, 1 << 20)
        side.link.peer.fetchable = 1
        (pair.b if side is pair.a else pair.a).progress()
    assert waiting.cancel()
    assert "stop_fetch" not in pair.b.link.calls
    assert moving.cancel()
    assert pair.b.link.calls.count("stop_fetch") == 1
