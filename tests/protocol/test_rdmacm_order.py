"""The RDMA connection manager's state machine, on every order of events."""

import copy
import errno
import itertools

import pytest

from ferrule._transports.rdma.rdmacm import Call, Cause, Event, Machine, PortSpace, State

ROUTED = [Call.RESOLVE, Event.ADDR_RESOLVED, Event.ROUTE_RESOLVED]
CONNECTING = [*ROUTED, Call.CONNECT]
RESPONDED = [*CONNECTING, Event.CONNECT_RESPONSE]
LIVE_STATES = [state for state in State if state is not State.ENDED]


def feed(machine, *inputs):
    return [machine.call(one) if isinstance(one, Call) else machine.handle(one) for one in inputs]


def client(*inputs, space=PortSpace.TCP):
    machine = Machine(space)
    assert all(feed(machine, *inputs))
    return machine


def histories(machine, past=()):
    """Every sequence of inputs that moves the machine. Those that do not must leave it alone."""
    yield past, machine
    for one in [*Call, *Event]:
        after = copy.copy(machine)
        moved = feed(after, one)[0]
        if (after.state, after.cause) != (machine.state, machine.cause):
            assert moved and machine.state is not State.ENDED, (past, one)
            yield from histories(after, (*past, one))


def test_only_a_whole_handshake_connects():
    starts = Machine(PortSpace.TCP), Machine(PortSpace.TCP, State.REQUESTED)
    everything = [entry for machine in starts for entry in histories(machine)]
    assert {machine.state for _, machine in everything} == set(State)
    assert {past for past, machine in everything if machine.state is State.CONNECTED} == {
        (*RESPONDED, Call.CONFIRM),
        (*CONNECTING, Event.ESTABLISHED),
        (Call.ACCEPT, Event.ESTABLISHED),
        (Call.REPLY,),
    }


@pytest.mark.parametrize(
    ("state", "steps"),
    [
        (State.CONNECTING, [Event.CONNECT_RESPONSE, Call.CONFIRM]),
        (State.CONNECTING, [Event.ESTABLISHED]),
        (State.REQUESTED, [Call.ACCEPT, Event.ESTABLISHED]),
    ],
)
def test_disconnect_that_overtakes_is_one_reset_and_never_a_success(state, steps):
    for place in range(len(steps)):
        machine = Machine(PortSpace.TCP, state)
        feed(machine, *steps[:place])
        later = [*steps[place:], Event.DISCONNECTED, Event.REJECTED]
        assert feed(machine, Event.DISCONNECTED, *later) == [True] + [False] * len(later)
        assert machine.cause is Cause.RESET
    machine = Machine(PortSpace.TCP, state)
    feed(machine, *steps, Event.DISCONNECTED)
    assert machine.cause is Cause.DISCONNECTED


@pytest.mark.parametrize(
    ("space", "event", "status", "cause"),
    [
        (PortSpace.TCP, Event.REJECTED, 28, Cause.REJECTED),
        (PortSpace.TCP, Event.REJECTED, -errno.ECONNREFUSED, Cause.REJECTED),
        (PortSpace.TCP, Event.REJECTED, 8, Cause.NOBODY_LISTENING),
        (PortSpace.TCP, Event.REJECTED, -errno.ECONNRESET, Cause.NOBODY_LISTENING),
        (PortSpace.TCP, Event.REJECTED, 10, Cause.STALE),
        (PortSpace.TCP, Event.REJECTED, 3, Cause.CONNECT_ERROR),
        (PortSpace.TCP, Event.UNREACHABLE, -errno.ETIMEDOUT, Cause.UNREACHABLE),
        (PortSpace.TCP, Event.ESTABLISHED, -errno.EINVAL, Cause.CONNECT_ERROR),
        (PortSpace.UDP, Event.UNREACHABLE, 1, Cause.NOBODY_LISTENING),
        (PortSpace.UDP, Event.UNREACHABLE, 2, Cause.REJECTED),
        (PortSpace.UDP, Event.UNREACHABLE, -errno.ETIMEDOUT, Cause.UNREACHABLE),
    ],
)
def test_status_tells_refusals_apart(space, event, status, cause):
    machine = client(*CONNECTING, space=space)
    machine.handle(event, status)
    assert machine.cause is cause


def test_reject_is_a_reset_to_a_server_that_had_accepted():
    machine = Machine(PortSpace.TCP, State.ACCEPTING)
    machine.handle(Event.REJECTED, 28)
    assert machine.cause is Cause.RESET


def test_each_failure_keeps_its_own_cause_in_every_state():
    causes = {
        Event.UNREACHABLE: Cause.UNREACHABLE,
        Event.ADDR_ERROR: Cause.ADDRESS_ERROR,
        Event.ROUTE_ERROR: Cause.ROUTE_ERROR,
        Event.CONNECT_ERROR: Cause.CONNECT_ERROR,
        Event.DEVICE_REMOVAL: Cause.DEVICE_REMOVED,
        Event.ADDR_CHANGE: Cause.ADDRESS_CHANGED,
    }
    for state, first, second in itertools.product(LIVE_STATES, causes, Event):
        machine = Machine(PortSpace.TCP, state)
        assert feed(machine, first, second) == [True, False]
        assert not machine.end(Cause.CLOSED)
        assert machine.cause is causes[first]


def test_end_of_time_wait_is_ignored():
    for state in State:
        machine = Machine(PortSpace.TCP, state)
        assert not machine.handle(Event.TIMEWAIT_EXIT)
        assert machine.state is state
