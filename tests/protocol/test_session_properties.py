"""Whatever the order of calls and turns, no message is lost, repeated, torn or reordered."""

import os

import pytest

from tests.protocol.sessions import Exposure, Receiving, statuses
from tests.protocol.simulation import Simulation

SEEDS = range(int(os.environ.get("FERRULE_SEEDS", "150")))


@pytest.fixture(params=SEEDS)
def simulation(request):
    simulation = Simulation(f"{request.node.originalname} {request.param}")
    with simulation.pair:
        simulation.play(simulation.rng.choice([20, 100, 400]))
        yield simulation


def assert_all_has_ended(simulation):
    pair = simulation.pair
    assert not pair.a.calls | pair.b.calls
    assert not any(memory.grants or memory.copies for memory in pair.memories if memory)


def test_open_connection_delivers_everything_and_comes_to_rest(simulation):
    pair = simulation.pair
    simulation.drain()
    simulation.check_outcome(complete=True)
    for side in pair.sides:
        assert {type(call) for call in side.calls} <= {Receiving, Exposure}
        assert not any(region.revoked for region in side.calls if type(region) is Exposure)
        assert not any(side.leftovers)
        assert side.budget == (0, simulation.limit - pair.peer_of(side).credit)


def test_close_delivers_every_send_that_succeeded(simulation):
    first, second = simulation.rng.sample(simulation.pair.sides, 2)
    closes = [simulation.close(first)]
    simulation.play(simulation.rng.choice([0, 5, 50]))
    if simulation.rng.random() < 0.7:
        closes.append(simulation.close(second))
        simulation.play(simulation.rng.choice([0, 50]))
    simulation.drain()
    assert statuses(*closes) == {"succeeded"}
    assert first.is_over and second.is_over
    assert_all_has_ended(simulation)
    simulation.check_outcome(complete=True)


def test_abort_ends_everything_and_leaves_no_gap(simulation):
    side = simulation.rng.choice(simulation.pair.sides)
    if simulation.rng.random() < 0.3:
        simulation.close(simulation.pair.peer_of(side))
        simulation.play(10)
    side.abort(b"why")
    simulation.check()
    simulation.play(simulation.rng.choice([0, 50]))
    simulation.drain()
    assert simulation.pair.peer_of(side).is_over
    assert_all_has_ended(simulation)
    simulation.check_outcome(complete=False)
