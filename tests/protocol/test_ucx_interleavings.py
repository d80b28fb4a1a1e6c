"""Every order of events when two UCX interfaces connect to each other at once."""

import pytest

from ferrule.compat.ucx._frames import Magic, Message, Sockaddr
from ferrule.compat.ucx._matching import Endpoint, Matcher, State, Wire
from tests.protocol.interleavings import explore

HANG_UP = "hang up"
ADDRESSES = [Sockaddr.of("127.0.0.1", 255), Sockaddr.of("127.0.0.1", 256)]


class End:
    """One end of a socket. What the other end wrote waits in `arriving`."""

    def __init__(self, wire=None):
        self.wire = wire
        self.arriving = []
        self.hung_up = self.finished = False


class Side:
    """An interface whose application connects and sends two messages as soon as it may."""

    def __init__(self, world, index):
        self.world, self.index = world, index
        # Each attempt multiplies the states.
        self.matcher = Matcher(world.addresses[index], self, attempts=2)
        self.endpoint = Endpoint()
        self.sockets = []  # that it dialed: [its own end, the peer's end]
        self.started = self.closed = self.was_told_of_failure = False
        self.sent, self.received = [], []

    def ends(self, wire):
        for side in self.world.sides:
            for near, far in side.sockets:
                if wire is near.wire:
                    return near, far
                if wire is far.wire:
                    return far, near
        raise AssertionError("no such wire")

    def dial(self, wire, peer):
        self.sockets.append([End(wire), End()])

    def write(self, wire, frame):
        near, far = self.ends(wire)
        assert not near.hung_up
        if not isinstance(frame, Magic) and HANG_UP not in far.arriving and not far.finished:
            far.arriving.append(frame)

    def hang_up(self, wire):
        self.write(wire, HANG_UP)
        self.ends(wire)[0].hung_up = True

    def deliver(self, wire, message):
        self.received.append(message.id)

    def advanced(self, endpoint):
        if endpoint.connected and not self.sent:
            self.sent = [1, 2]
            for number in self.sent:
                self.write(endpoint.wire, Message(number, b""))

    def failed(self, endpoint, error):
        assert not self.was_told_of_failure
        self.was_told_of_failure = True


class World:
    def __init__(self, addresses, to_endpoint, closes, cuts):
        self.addresses, self.to_endpoint = addresses, to_endpoint
        self.closes_left, self.cuts_left = closes, cuts
        self.was_cut = False
        self.sides = [Side(self, 0), Side(self, 1)]
        for side in self.sides if to_endpoint else ():
            side.matcher.give_key(side.endpoint)

    def each_socket(self):
        for side in self.sides:
            for number, ends in enumerate(side.sockets):
                yield (side.index, number), ends

    def steps(self):
        steps = [("connect", side.index) for side in self.sides if not side.started]
        for name, ends in self.each_socket():
            if ends[0].wire.state is State.CONNECTING:
                steps.append(("dialed", *name))
            else:
                steps += [("arrive", *name, which) for which in (0, 1) if ends[which].arriving]
        return steps

    def faults(self):
        faults = []
        if self.closes_left:
            faults += [
                ("close", side.index)
                for side in self.sides
                if (side.started or self.to_endpoint) and not side.endpoint.ended
            ]
        if self.cuts_left:
            faults += [
                ("cut", *name)
                for name, (near, _) in self.each_socket()
                if near.wire.state not in (State.CONNECTING, State.CLOSED)
            ]
        return faults

    def connect(self, index):
        side, peer = self.sides[index], self.sides[1 - index]
        side.started = True
        if not self.to_endpoint:
            side.matcher.connect(side.endpoint, peer.matcher.address)
        elif not side.endpoint.ended:
            side.matcher.connect_to_endpoint(side.endpoint, peer.matcher.address, peer.endpoint.key)

    def dialed(self, index, number):
        side = self.sides[index]
        side.matcher.dialed(side.sockets[number][0].wire)

    def arrive(self, index, number, which):
        end = self.sides[index].sockets[number][which]
        matcher = self.sides[index ^ which].matcher
        if end.wire is None:
            end.wire = Wire("a client")
            matcher.accepted(end.wire)
            matcher.received(end.wire, Magic())
        frame = end.arriving.pop(0)
        if frame == HANG_UP:
            end.finished = True
            matcher.lost(end.wire, "closed")
            return
        try:
            matcher.received(end.wire, frame)
        except OSError as error:
            assert "which is gone" in str(error)
            matcher.broke(end.wire, error)

    def close(self, index):
        self.closes_left -= 1
        side = self.sides[index]
        side.closed = True
        side.matcher.close(side.endpoint)

    def cut(self, index, number):
        self.cuts_left -= 1
        self.was_cut = True
        for end in self.sides[index].sockets[number]:
            end.arriving = [] if end.finished else [HANG_UP]

    def open_sockets(self):
        return [ends for _, ends in self.each_socket() if not ends[0].hung_up]


both_orders = pytest.mark.parametrize("addresses", [ADDRESSES, ADDRESSES[::-1]], ids=["ab", "ba"])


@both_orders
@pytest.mark.parametrize("to_endpoint", [False, True], ids=["iface", "endpoint"])
def test_one_socket_survives_and_no_dialer_retries(addresses, to_endpoint):
    dials = set()
    for world in explore(World(addresses, to_endpoint, closes=0, cuts=0)):
        [(near, far)] = world.open_sockets()
        assert {side.endpoint.wire for side in world.sides} == {near.wire, far.wire}, world.path
        assert [side.received for side in world.sides] == [[1, 2], [1, 2]], world.path
        lower, higher = sorted(world.sides, key=lambda side: side.matcher.address.port)
        if lower.sockets:
            assert near is lower.sockets[0][0], world.path
        dials.add((len(lower.sockets), len(higher.sockets)))
    assert dials == ({(1, 0)} if to_endpoint else {(1, 0), (0, 1), (1, 1)})


@both_orders
def test_closing_an_endpoint_at_any_step_loses_nothing_and_fails_nobody(addresses):
    outcomes = set()
    for world in explore(World(addresses, False, closes=2, cuts=0)):
        for side, peer in (world.sides, world.sides[::-1]):
            assert peer.received == side.sent, world.path
            assert side.closed or (side.endpoint.connected and side.sent), world.path
            assert not side.was_told_of_failure, world.path
        closed = sum(side.closed for side in world.sides)
        assert len(world.open_sockets()) == (closed < 2), world.path
        outcomes.add(closed)
    assert outcomes == {0, 1, 2}


@both_orders
@pytest.mark.parametrize("to_endpoint", [False, True], ids=["iface", "endpoint"])
def test_a_socket_lost_at_any_step_is_dialed_again_or_reported(addresses, to_endpoint):
    outcomes = set()
    for world in explore(World(addresses, to_endpoint, closes=int(to_endpoint), cuts=1)):
        assert len(world.open_sockets()) <= 1, world.path
        for side, peer in (world.sides, world.sides[::-1]):
            assert peer.received == side.sent[: len(peer.received)], world.path
            if side.closed or side.was_told_of_failure:
                continue
            if to_endpoint and side.endpoint.wire is None:
                # It waits to be dialed, and the protocol has no way to tell it.
                assert peer.closed or peer.was_told_of_failure, world.path
            else:
                assert side.endpoint.connected and peer.received == [1, 2], world.path
        outcomes.add((world.was_cut, any(side.was_told_of_failure for side in world.sides)))
    assert outcomes >= {(False, False), (True, True)} | (set() if to_endpoint else {(True, False)})
