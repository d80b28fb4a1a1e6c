"""A transfer that is taken back at any byte harms nothing."""

import itertools

import pytest

from tests.protocol.sessions import KEY, Accessing, Exposure, Pair, Receiving, Sending, make_plans

BLANK, REUSED = b"\xff", b"\xfe"


def is_true(target, data):
    return all(got in (BLANK[0], sent) for got, sent in zip(target, data, strict=True))


def message(in_parts, mode):
    def start(pair, data):
        source = bytearray(data)
        target = bytearray(BLANK * len(data)) if mode == "into" else None
        receiving = Receiving(pair.b, 0, mode, target)
        parts = [memoryview(source)[:20], b"", memoryview(source)[20:]]
        sending = Sending(pair.a, 0, parts, in_parts)

        def check():
            assert target is None or is_true(target, data)
            if sending.status == "succeeded":
                assert receiving.collect() == data
            else:
                assert receiving.cancel()

        return sending, sending.cancel, source, check

    return start


def receive(pair, data):
    target = bytearray(BLANK * len(data))
    receiving = Receiving(pair.b, 0, "into", target)
    Sending(pair.a, 0, [data[:20], data[20:]], True)

    def withdraw():
        assert is_true(target, data)
        if not receiving.cancel():
            receiving.give_back()

    def check():
        again = Receiving(pair.b, 0)
        pair.settle()
        assert again.collect() == data
        assert target == REUSED * len(data)

    return receiving, withdraw, target, check


def put(pair, data):
    source, region = bytearray(data), bytearray(BLANK * len(data))
    Exposure(pair.b, KEY, [region], True)
    pair.settle()
    putting = Accessing(pair.a, KEY, [(0, len(data))], source, True)

    def check():
        assert region == data or (putting.status == "cancelled" and is_true(region, data))

    return putting, putting.cancel, source, check


def get(pair, data):
    region, target = bytearray(data), bytearray(BLANK * len(data))
    exposure = Exposure(pair.a, KEY, [region])
    pair.settle()
    getting = Accessing(pair.b, KEY, [(0, len(data))], target)

    def check():
        assert getting.status in ("succeeded", "denied")
        assert target == data or (getting.status == "denied" and is_true(target, data))

    return getting, exposure.cancel, region, check


TRANSFERS = {"put": put, "get": get, "receive": receive} | {
    f"{'parts' if in_parts else 'send'}-{mode}": message(in_parts, mode)
    for in_parts in (False, True)
    for mode in ("new", "into", "by_sizes", "by_first_part")
}
# The size of the data, and the settings of the pair.
WAYS = {
    "eager": (55, {"capacity": 1}),
    "copied": (55, {"capacity": 1, "max_buffered": 0}),
    "straight from its source": (2500, {"capacity": 61, "max_buffered": 0}),
    "zero-copy": (5000, {"capacity": 5, "max_buffered": 0, "memory": "one read", "piece": 200}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("transfer", TRANSFERS)
def test_withdrawal_at_each_step_leaves_the_connection_whole(transfer, way):
    size, settings = WAYS[way]
    data = bytes(number % 251 for number in range(size))
    for steps in itertools.count():
        with Pair(**settings) as pair:
            call, withdraw, buffer, check = TRANSFERS[transfer](pair, data)
            for side in pair.sides * steps:
                pair.carry(side)
                side.progress()
                make_plans(side)
            too_late = call.status != "pending"
            withdraw()
            buffer[:] = REUSED * size
            following = Receiving(pair.b, 1)
            Sending(pair.a, 1, [b"following"])
            pair.settle()
            assert following.collect() == b"following"
            check()
            copied = sum(memory.copied for memory in pair.memories if memory)
        if too_late:
            break
    assert steps > 20
    assert call.status == "succeeded"
    assert (copied > 0) == (way == "zero-copy")


def test_cancelling_a_receive_leaves_the_copy_of_another_message_alone():
    with Pair(memory="one read", piece=1) as pair:
        moving, waiting = (Receiving(pair.b, tag, "into", bytearray(70_000)) for tag in (0, 1))
        for tag in (0, 1):
            Sending(pair.a, tag, [bytes(70_000)])
        pair.carry(pair.a)
        pair.b.progress()
        assert waiting.cancel()
        assert len(pair.memories[1].copies) == 1
        assert moving.cancel()
        assert not pair.memories[1].copies
