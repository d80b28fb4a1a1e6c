"""How long waits poll, with made-up times in microseconds."""

import random

import pytest

from ferrule._progress.policy import Policy

SPIN = 50
SECOND = 1e6


class Side:
    def __init__(self, wake_up, spin=SPIN):
        self.policy, self.wake_up = Policy(spin / SECOND), wake_up
        self.polled = self.waited = self.sleeps = 0

    def wait(self, gap):
        """For a message that comes so much later. Returns how long after that it resumes."""
        allowance = self.policy.spin_time() * SECOND
        self.polled += min(gap, allowance)
        self.waited += gap
        if gap <= allowance:
            self.policy.note_hit(gap / SECOND)
            return 0
        delay = self.wake_up()
        self.sleeps += 1
        self.policy.note_giving_up(1, 1 + (allowance + 0.1) / SECOND)
        self.policy.note_woken(1 + (gap + delay) / SECOND)
        return delay

    def share_polled(self, gaps):
        self.polled = self.waited = 0
        for gap in gaps:
            self.wait(gap)
        return self.polled / self.waited


def sleeps_in_ping_pong(sides, trips, first_delay):
    delay, before = first_delay, sum(side.sleeps for side in sides)
    for side in sides * trips:
        delay = side.wait(10 + delay)
    return sum(side.sleeps for side in sides) - before


@pytest.mark.parametrize("wake_up", [20, 60, 200, 700])
def test_two_sides_are_soon_polling_again_after_one_was_held_up(wake_up):
    sides = [Side(lambda: wake_up), Side(lambda: wake_up)]
    assert 1 <= sleeps_in_ping_pong(sides, 1000, first_delay=5000) <= 4


@pytest.mark.parametrize("idle_waits", [300, 333, 400])
@pytest.mark.parametrize("jitter", [False, True])
def test_two_sides_that_had_backed_off_find_each_other(idle_waits, jitter):
    rng = random.Random(idle_waits)
    sides = [Side(lambda: 200 * (rng.expovariate(1) if jitter else 1)) for _ in range(2)]
    sides[0].share_polled([1e6] * idle_waits)
    sides[1].share_polled([1e6] * 300)
    assert sleeps_in_ping_pong(sides, 2000, first_delay=0) > 0
    assert sleeps_in_ping_pong(sides, 1000, first_delay=0) == 0


@pytest.mark.parametrize("gap", [100, 300, 1000, 10_000])
def test_a_peer_that_is_slow_to_answer_is_waited_for_asleep(gap):
    assert Side(lambda: 20).share_polled([gap] * 5000) < 0.02


@pytest.mark.parametrize("mean", [500, 1000, 5000])
def test_messages_that_come_at_random_are_waited_for_asleep(mean):
    rng = random.Random(mean)
    assert Side(lambda: 20).share_polled(rng.expovariate(1 / mean) for _ in range(20_000)) < 0.1


def test_one_long_sleep_does_not_justify_polling_for_ever():
    side = Side(lambda: 20)
    side.share_polled([1200] + [500] * 300)
    assert side.share_polled([500] * 5000) < 0.02


@pytest.mark.parametrize(("spin", "most"), [(SPIN, 20 * SPIN), (10_000, 50_000), (SECOND, SECOND)])
def test_a_poll_is_stretched_only_so_far(spin, most):
    for multiple in range(100):
        side = Side(lambda: 300, spin)
        side.wait(multiple * spin)
        assert spin / SECOND <= side.policy.spin_time() <= most / SECOND


def test_spin_of_zero_never_polls():
    assert Side(lambda: 300, spin=0).share_polled([10, 300, 600] * 300) == 0


def yields(policy, polls, cost, start=1.0):
    """The times at which one wait yields, if it looks every 0.1 and a yield takes `cost`."""
    now, last, times = start, 0.0, []
    for _ in range(polls):
        now += 0.1 / SECOND
        if policy.should_yield(start, last, now):
            times.append((now - start) * SECOND)
            policy.note_yield(now, last := now + cost / SECOND)
            now = last
    return times


def test_core_is_yielded_at_every_look_to_a_peer_that_shares_it():
    assert len(yields(Policy(SPIN / SECOND), 100, cost=3)) == 100


def test_core_that_nobody_wants_is_seldom_yielded():
    assert 5 < len(yields(Policy(SPIN / SECOND), 500, cost=0.2)) < 15


def test_crowded_core_is_kept_for_a_while_and_then_offered_again():
    policy = Policy(SPIN / SECOND)
    assert len(yields(policy, 2, cost=3000)) == 2
    assert yields(policy, 2000, cost=3000, start=1.007) == []
    assert 250 <= yields(policy, 3000, cost=3000, start=1.007)[0] < 251
    assert yields(policy, 1, cost=3000, start=10.0) != []
