"""The choice between two ways, here lending and streaming, with made-up times."""

import math

import pytest

from ferrule._transports.race import Race, Way

MiB = 1 << 20
LEND, STREAM = Way.USUAL, Way.RIVAL


def run(race, pieces, lend, stream, size=MiB):
    """Returns the way that each piece went."""
    ways = []
    for _ in range(pieces):
        ways.append(race.running)
        race.record(size, lend if race.running == LEND else stream)
    return ways


@pytest.mark.parametrize(("lend", "stream", "faster"), [(1, 1.2, LEND), (1.2, 1, STREAM)])
def test_nearly_everything_goes_the_faster_way(lend, stream, faster):
    ways = run(Race(), 5000, lend, stream)
    assert ways[0] == LEND
    assert 0.95 < ways.count(faster) / len(ways) < 0.99


def test_the_loser_takes_the_lead_when_it_has_become_faster():
    race = Race()
    run(race, 100, lend=2, stream=3)
    assert race.leader == LEND
    run(race, 600, lend=2, stream=1)
    assert race.leader == STREAM


def test_a_leader_that_slows_down_is_challenged_at_once():
    race = Race()
    run(race, 100, lend=2, stream=1)
    run(race, 45, lend=2, stream=3)
    assert race.leader == LEND


def test_a_few_late_pieces_change_nothing():
    race = Race()
    run(race, 30, lend=2, stream=1)
    for _ in range(50):
        ways = run(race, 3, lend=2, stream=1) + run(race, 1, lend=2, stream=1000)
        assert ways == [STREAM] * 4


def test_the_second_foul_ends_a_heat():
    race = Race()
    run(race, 30, lend=2, stream=1)
    assert run(race, 400, lend=2, stream=math.inf) == [STREAM] * 2 + [LEND] * 398


def test_one_foul_is_forgiven():
    race = Race()
    run(race, 15, lend=2, stream=1)
    run(race, 1, lend=2, stream=math.inf)
    assert run(race, 100, lend=2, stream=1) == [STREAM] * 100


def test_one_huge_loan_is_a_whole_heat():
    assert run(Race(), 2, lend=1, stream=1, size=1024 * MiB) == [LEND, STREAM]
