"""Orders of events that a random run seldom or never reaches."""

import itertools
import random

import pytest

from tests.protocol.sessions import (
    KEY,
    MEMORIES,
    Accessing,
    Batch,
    Exposure,
    Pair,
    Receiving,
    Sending,
    statuses,
)

MAX_UNPAID, MAX_ASKED, OVERHEAD = 1024, 256, 384


def receive(pair, tag):
    receiving = Receiving(pair.b, tag)
    pair.settle()
    return receiving.collect()


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_messages_that_are_given_back_keep_their_order(order):
    with Pair() as pair:
        for number in range(5):
            Sending(pair.a, 0, [b"x" * number])
        receives = [Receiving(pair.b, 0) for _ in range(4)]
        pair.settle()
        for index in order:
            receives[index].give_back()
        assert Receiving(pair.b, None, "probe").detail == (0, 0)
        assert [len(receive(pair, 0)) for _ in range(5)] == [0, 1, 2, 3, 4]


def test_send_gets_past_a_batch_that_has_filled_the_send_buffer():
    with Pair() as pair:
        batch = Batch(pair.a, 0)
        assert batch.add(bytes(40_000)) and batch.add(bytes(40_000))
        assert Sending(pair.a, 1, [b"from another thread"]).status == "succeeded"
        batch.follow()
        assert receive(pair, 1) == b"from another thread"
        assert receive(pair, 0) == receive(pair, 0) == bytes(40_000)


@pytest.mark.parametrize("memory", ["one read", "many reads"])
def test_cancelled_copies_make_room_for_those_that_wait(memory):
    with Pair(memory=memory) as pair:
        Exposure(pair.b, KEY, [b"data"])
        pair.settle()
        into = [bytearray(4) for _ in range(3)]
        *started, waiting = (Accessing(pair.a, KEY, [(0, 4)], buffer) for buffer in into)
        assert all(access.cancel() for access in started)
        pair.settle()
        assert (waiting.status, into[2]) == ("succeeded", b"data")


@pytest.mark.parametrize("memory", MEMORIES)
def test_more_accesses_than_may_be_asked_at_once(memory):
    with Pair(memory=memory, capacity=100) as pair:
        region = bytearray(4 * MAX_ASKED)
        Exposure(pair.b, KEY, [region], True)
        puts = [Accessing(pair.a, KEY, [(n, 1)], b"x", True) for n in range(len(region))]
        pair.settle()
        assert statuses(*puts) == {"succeeded"}
        assert region == b"x" * len(region)


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("max_buffered", [0, 500, 20_000])
@pytest.mark.parametrize("tags", [1, 40, 1 << 20])
def test_any_tag_can_be_received_however_many_sends_wait(tags, max_buffered, resets):
    rng = random.Random(tags + max_buffered)
    with Pair(max_buffered=max_buffered, capacity=1000, resets=resets) as pair:
        expected, sends = {}, []
        for number in range(MAX_UNPAID + 300):
            data = b"%d " % number * rng.choice([1, 100])
            sends.append(Sending(pair.a, number % tags, [data]))
            expected.setdefault(number % tags, []).append((sends[-1], data))
        pair.settle()
        assert len(pair.b.queued) <= MAX_UNPAID + max_buffered // OVERHEAD
        absent = Receiving(pair.b, 1 << 30)
        while expected:
            tag = rng.choice(list(expected)[-5:])
            send, data = expected[tag].pop(0)
            if not expected[tag]:
                del expected[tag]
            if rng.random() < 0.1:  # its search may be under way
                given_up = Receiving(pair.b, tag, "probe")
                pair.carry(pair.b)
                given_up.cancel()
            if rng.random() < 0.1 and send.cancel():
                pair.settle()
            else:
                assert receive(pair, tag) == data
            assert pair.b.budget[0] <= max_buffered
        pair.settle()
        assert absent.status == "pending"
        assert statuses(*sends) <= {"succeeded", "cancelled"}
        assert not pair.b.queued and not any(pair.a.leftovers + pair.b.leftovers)


def test_tag_that_is_held_after_a_search_for_it_missed_is_found():
    with Pair(max_buffered=0) as pair:
        for tag in range(MAX_UNPAID + 1):
            Sending(pair.a, tag, [b"unwanted"])
        receiving = Receiving(pair.b, 5000)
        pair.settle()
        Sending(pair.a, 5000, [b"wanted"])
        pair.settle()
        assert receiving.collect() == b"wanted"


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("size", [0, 100, 5000, 70_000])
def test_messages_that_nobody_receives_fill_max_buffered_and_no_more(size, memory):
    with Pair(max_buffered=200_000, memory=memory) as pair:
        sends = [Sending(pair.a, number % 3, [bytes(size)]) for number in range(600)]
        pair.settle()
        fitting = 200_000 // (size + OVERHEAD)
        assert [send.status for send in sends].count("succeeded") == fitting
        assert sum(taken for _, taken, _ in pair.b.queued) == fitting * size


def test_message_waits_for_a_plan_only_until_that_is_late():
    with Pair() as pair:
        receiving, flood = Receiving(pair.b, 0), Receiving(pair.b, 1)
        Sending(pair.a, 0, [b"x" * 50_000])
        Sending(pair.a, 1, [b"behind"])
        pair.settle(plan=lambda side: None)
        assert statuses(receiving, flood) == {"pending"}
        for now in (1, 2):
            pair.b.tick(now)
        pair.settle(plan=lambda side: None)
        assert (receiving.collect(), flood.collect()) == (b"x" * 50_000, b"behind")


def test_receive_is_told_once_that_a_probed_message_was_withdrawn():
    with Pair(max_buffered=0) as pair:
        send, probe = Sending(pair.a, 7, [b"abc"]), Receiving(pair.b, 7, "probe")
        pair.settle()
        assert probe.detail == (3, 7)
        assert send.cancel()
        pair.settle()
        assert [Receiving(pair.b, 7).status for _ in range(2)] == ["withdrawn", "pending"]
