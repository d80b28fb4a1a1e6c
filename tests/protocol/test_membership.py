"""The agreement behind `shrink` and `admit`, in seeded orders with faults at every step."""

import collections
import itertools
import random

import pytest

from ferrule._base.errors import ProtocolError
from ferrule._protocol import membership_messages as wire
from ferrule._protocol.membership import Failure, Membership, Outcome, Reason, fully_connected
from ferrule._protocol.membership_messages import Ballot, Kind, Message, Newcomer, Roster
from tests.protocol.members import World

SEEDS = range(20)
NOBODY = frozenset()


def everyone_gets(world, members, newcomers=()):
    assert world.outcomes() == dict.fromkeys(members, Outcome(members, newcomers, NOBODY))


def reasons(world):
    last = {rank: results[-1] for rank, results in world.results.items()}
    return {rank: result.reason for rank, result in last.items() if isinstance(result, Failure)}


@pytest.mark.parametrize("fault", [World.kill, World.freeze])
@pytest.mark.parametrize("dead", [(), (0,), (4,), (0, 1), (1, 3)])
def test_survivors_keep_their_order(dead, fault):
    for seed in SEEDS:
        world = World(5, seed).plan()
        for rank in dead:
            fault(world, rank)
        everyone_gets(world.run(), tuple(rank for rank in range(5) if rank not in dead))


@pytest.mark.parametrize("fault", [World.kill, World.freeze])
@pytest.mark.parametrize("victim", range(1, 5))
def test_a_second_death_at_any_step_leaves_a_majority_that_agrees(victim, fault):
    survivors = set(range(1, 5)) - {victim}
    seen = set()
    for seed, step in itertools.product(range(4), range(50)):
        world = World(5, seed).plan()
        world.kill(0)
        fault(world.run(step), victim)
        ((members, _),) = world.run().rosters()
        assert survivors <= set(members) <= survivors | {victim}
        assert all(world.outcomes()[rank].absent <= {victim} for rank in survivors)
        seen.add(len(members))
    assert seen == {3, 4}


@pytest.mark.parametrize("silently", [False, True])
@pytest.mark.parametrize("minority", [(0,), (0, 1), (0, 4), (2, 3)])
def test_a_partition_at_any_step_lets_the_majority_go_on(minority, silently):
    majority = set(range(5)) - set(minority)
    for seed, step in itertools.product(range(3), range(65)):
        world = World(5, seed).plan().run(step)
        world.partition(minority, silently)
        ((members, _),) = world.run().rosters()
        assert majority <= set(members)
        assert all(not world.outcomes()[rank].absent & majority for rank in majority)
        if step == 0:
            assert reasons(world) == dict.fromkeys(minority, Reason.TOO_FEW)


def test_neither_of_two_halves_goes_on_unless_min_size_allows_it():
    for seed in SEEDS:
        world = World(4, seed).plan()
        world.partition((0, 1))
        assert reasons(world.run()) == dict.fromkeys(range(4), Reason.TOO_FEW)
        failure = world.results[0][0]
        assert failure.missing <= {2, 3} and failure.withdrawn <= {1}
        assert len(failure.missing | failure.withdrawn) >= 2
        assert world.plan(min_size=2).run().rosters() == {((0, 1), ()), ((2, 3), ())}
        assert len(world.outcomes()) == 4


def test_the_largest_min_size_counts():
    for seed, strict in itertools.product(SEEDS, range(3)):
        world = World(4, seed).plan({0, 1, 2} - {strict}, min_size=1).plan([strict], min_size=4)
        world.freeze(3)
        assert reasons(world.run()) == dict.fromkeys(range(3), Reason.TOO_FEW)


@pytest.mark.parametrize("excluded", [0, 2])
@pytest.mark.parametrize("callers", [{1}, {4}, {1, 3, 4}, set(range(5))])
def test_whoever_any_member_excludes_is_out(callers, excluded):
    for seed in SEEDS:
        world = World(5, seed).plan(callers, exclude=[excluded]).plan(set(range(5)) - callers)
        everyone_gets(world.run(), tuple(rank for rank in range(5) if rank != excluded))
        assert reasons(world)[excluded] in (Reason.EXCLUDED, Reason.LEFT_OUT)


def test_nobody_waits_for_an_excluded_member_and_it_learns_when_it_comes(monkeypatch):
    monkeypatch.delattr(Membership, "tick")
    for seed in SEEDS:
        world = World(3, seed).plan([1]).plan([2], exclude=[0])
        everyone_gets(world.run(), (1, 2))
        assert reasons(world.plan([0], min_size=1).run()) == {0: Reason.LEFT_OUT}


def test_a_member_that_excludes_the_majority_only_removes_itself():
    for seed in SEEDS:
        everyone_gets(World(3, seed).plan([0], exclude=[1, 2]).plan([1, 2]).run(), (1, 2))


@pytest.mark.parametrize("cuts", [[(0, 1)], [(3, 4)], [(2, 1), (2, 3), (2, 4)], [(0, 2), (1, 3)]])
def test_members_that_cannot_reach_each_other_are_not_both_in(cuts):
    for seed in SEEDS:
        world = World(5, seed)
        for pair in cuts:
            world.cut(*pair)
        ((members, _),) = world.run().plan().run().rosters()
        assert world.outcomes().keys() == set(members)
        assert len(members) == (3 if len(cuts) == 2 else 4)
        assert not any(set(pair) <= set(members) for pair in cuts)


def test_a_majority_that_can_talk_is_found_among_any_cuts_of_five():
    pairs = list(itertools.combinations(range(5), 2))
    for bits in range(1 << len(pairs)):
        cuts = {pair for index, pair in enumerate(pairs) if bits >> index & 1}
        chosen = fully_connected({r: frozenset(b for a, b in cuts if a == r) for r in range(5)})
        assert cuts.isdisjoint(itertools.combinations(chosen, 2))
        trios = itertools.combinations(range(5), 3)
        possible = any(cuts.isdisjoint(itertools.combinations(trio, 2)) for trio in trios)
        assert (len(chosen) >= 3) == possible


def test_newcomers_come_last_and_once_after_attempts_that_changed_nothing():
    for seed in SEEDS:
        world = World(3, seed).plan(attempts=3)
        world.plan([0]).plan([1], newcomers=[b"x", b"y"]).plan([2], newcomers=[b"z", b"x"])
        everyone_gets(world.run(), (0, 1, 2), ((1, b"x"), (1, b"y"), (2, b"z")))
        assert world.results[0][:3] == [Outcome((0, 1, 2), (), NOBODY)] * 3


def test_an_outcome_takes_in_a_limited_number_of_newcomers():
    world = World(2)
    for rank in range(2):
        world.plan([rank], newcomers=[bytes([rank, index]) * 256 for index in range(100)])
    ((_, newcomers),) = world.run().rosters()
    assert len(newcomers) == wire.MAX_NEWCOMERS
    report = Message(Kind.REPORT, 1, ballot=Ballot(1, 0), roster=Roster((0, 1), newcomers))
    assert len(wire.pack(report, 2)) == wire.max_message_size(2)


def test_a_member_sends_two_messages_to_each_other_and_the_leader_three():
    world = World(24).plan().run()
    assert world.sent == {0: 3 * 23} | dict.fromkeys(range(1, 24), 2 * 23 + 2)


def test_a_later_attempt_keeps_what_may_have_been_decided_in_a_failed_one():
    decided_alone = 0
    for seed, step in itertools.product(SEEDS, range(20)):
        world = World(3, seed).plan([0], newcomers=[b"x"]).plan([1, 2], attempts=2).run(step)
        world.partition([0], silently=True)
        for rank in (1, 2):
            world.act(rank, "abandon")
        assert len(world.run().rosters()) <= 1
        decided_alone += 0 in world.outcomes() and len(world.results[1]) == 2
    assert decided_alone


def test_a_leader_that_was_given_up_gets_no_answer():
    member = Membership(2, 3)
    member.start(exclude=[0])
    proposal = wire.pack(Message(Kind.PROPOSE, 1, roster=Roster((1, 2))), 3)
    assert member.receive(0, proposal) == []
    assert member.receive(1, proposal) == [(1, wire.pack(Message(Kind.ACCEPT, 1), 3))]


def test_a_member_that_decided_otherwise_is_absent():
    member = Membership(2, 3)
    member.start(min_size=1)
    for peer, members in enumerate([(0, 1, 2), (1, 2)]):
        member.receive(peer, wire.pack(Message(Kind.DECIDE, 1, roster=Roster(members)), 3))
    assert member.result == Outcome((0, 1, 2), (), frozenset({1}))


def chaos(seed, lower_min_size):
    """Every kind of fault, among members whose arguments differ and who try again."""
    dice = random.Random(seed)
    world = World(dice.randint(2, 7), seed)
    ranks = range(world.size)
    for rank, _ in itertools.product(ranks, range(3)):
        world.plan(
            [rank],
            exclude=dice.sample(ranks, dice.random() < 0.05),
            min_size=dice.randint(1, 2) if lower_min_size else None,
            newcomers=[dice.randbytes(2)] * (dice.random() < 0.3),
        )
    faults = [
        lambda: world.kill(min(set(ranks) - world.dead, default=0)),
        lambda: world.kill(dice.choice(ranks)),
        lambda: world.freeze(dice.choice(ranks)),
        lambda: world.cut(*dice.sample(ranks, 2)),
        lambda: world.blocked.add(tuple(dice.sample(ranks, 2))),
        lambda: world.partition(dice.sample(ranks, world.size // 2), dice.random() < 0.7),
        lambda: world.partition([0], dice.random() < 0.7),
        lambda: world.blocked.clear(),
        lambda: world.suspect_falsely(dice.choice(ranks)),
        lambda: [world.act(rank, "abandon") for rank in dice.sample(ranks, 2)],
    ]
    for _ in range(dice.randint(1, 6)):
        world.run(dice.randrange(2 * world.size**2))
        dice.choice(faults)()
    world.run()
    assert all(world.results[rank] for rank in set(ranks) - world.dead)
    return world


@pytest.mark.parametrize("first", (0, 1000))
def test_never_two_groups(first):
    seen = collections.Counter()
    for seed in range(first, first + 1000):
        world = chaos(seed, lower_min_size=False)
        outcomes = {rank: each for rank, each in world.outcomes().items() if world.changes(each)}
        assert len({outcome[:2] for outcome in outcomes.values()}) <= 1, seed
        for rank, outcome in outcomes.items():
            assert rank in outcome.members and len(outcome.members) > world.size / 2, seed
        seen["group"] += bool(outcomes)
        seen["absent"] += any(outcome.absent for outcome in outcomes.values())
        seen["retry"] += any(len(world.results[rank]) > 1 for rank in outcomes)
    assert min(seen.values()) > 20, seen


def test_below_a_majority_members_that_count_each_other_present_still_agree():
    splits = 0
    for seed in range(1500):
        world = chaos(seed, lower_min_size=True)
        outcomes = {rank: each for rank, each in world.outcomes().items() if world.changes(each)}
        for outcome in outcomes.values():
            for peer in (set(outcome.members) - outcome.absent) & outcomes.keys():
                assert outcomes[peer][:2] == outcome[:2], seed
        splits += len({outcome[:2] for outcome in outcomes.values()}) > 1
    assert splits > 20


@pytest.mark.parametrize(
    "arguments",
    [{"min_size": 0}, {"min_size": 4}, {"exclude": [3]}, {"newcomers": [bytes(513)]}],
)
def test_bad_arguments_begin_nothing(arguments):
    world = World(3)
    with pytest.raises(ValueError):
        world.members[0].start(**arguments)
    everyone_gets(world.plan().run(), (0, 1, 2))


ROSTER = Roster((0, 1, 9), (Newcomer(9, b"hi"),))
ROSTER_HEX = "0302 01000000 09000000 0200 6869"
MESSAGES = {
    "01 0200000000000000 06000000 0400 0200 00000000": Message(
        Kind.ENTER, 2, 6, frozenset({2}), roster=Roster((1,))
    ),
    "02 0100000000000000": Message(Kind.ALIVE, 1),
    f"03 0200000000000000 0001 0100000000000000 03000000 {ROSTER_HEX}": Message(
        Kind.REPORT, 2, 0, frozenset({8}), Ballot(1, 3), ROSTER
    ),
    f"04 0100000000000000 {ROSTER_HEX}": Message(Kind.PROPOSE, 1, roster=ROSTER),
    "05 0100000000000000": Message(Kind.ACCEPT, 1),
    f"06 0100000000000000 {ROSTER_HEX}": Message(Kind.DECIDE, 1, roster=ROSTER),
    "07 0100000000000000": Message(Kind.LEAVE, 1),
    "08 0100000000000000": Message(Kind.EXCLUDE, 1),
}


@pytest.mark.parametrize(("text", "message"), MESSAGES.items())
def test_the_bytes_of_each_message(text, message):
    data = bytes.fromhex(text)
    assert wire.pack(message, 10) == data
    assert wire.parse(data, 1, 10) == message
    for wrong in [data[:length] for length in range(len(data))] + [data + b"\0"]:
        with pytest.raises(ProtocolError):
            wire.parse(wrong, 1, 10)


@pytest.mark.parametrize(
    "message",
    [
        Message(9, 1),
        Message(Kind.ALIVE, 0),
        Message(Kind.ENTER, 1, 4, roster=Roster((1,))),
        Message(Kind.ENTER, 1, 2, roster=Roster((2,))),
        Message(Kind.REPORT, 1, ranks={1}),
        Message(Kind.REPORT, 1, ballot=Ballot(1, 0)),
        Message(Kind.REPORT, 1, ballot=Ballot(2, 0), roster=Roster((1,))),
        Message(Kind.DECIDE, 1),
        Message(Kind.DECIDE, 1, roster=Roster((0, 3))),
        Message(Kind.DECIDE, 1, roster=Roster((0,), ((1, b""),))),
        Message(Kind.DECIDE, 1, roster=Roster((0,), ((0, bytes(513)),))),
        Message(Kind.DECIDE, 1, roster=Roster((0,), ((0, b""),) * 65)),
    ],
)
def test_the_sender_of_an_impossible_message_is_given_up(message):
    world = World(3).plan([0, 2])
    for rank in (0, 2):
        world.act(rank, "receive", 1, wire.pack(message, 3))
        assert world.members[rank].lost == {1}
    everyone_gets(world.run(), (0, 2))


def test_messages_out_of_turn_raise_nothing_and_cannot_stop_the_clock():
    for seed in range(150):
        dice = random.Random(seed)
        world = World(10, seed).plan([0, 2, 3], min_size=1)
        for _ in range(10):
            data = bytearray.fromhex(dice.choice(list(MESSAGES)))
            data[dice.choice([1, 1, dice.randrange(len(data))])] = dice.randrange(3)
            world.run(dice.randrange(4)).act(dice.choice([0, 2, 3]), "receive", 1, bytes(data))
        assert world.run().results.keys() == {0, 2, 3}
