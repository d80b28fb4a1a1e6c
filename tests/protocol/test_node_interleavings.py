"""Every order of events when two nodes dial each other at once."""

import pytest

from ferrule._base.errors import ProtocolError
from ferrule._protocol import nodes
from ferrule._protocol.nodes import Candidate, Kind, Note, Referee
from tests.protocol.interleavings import explore

END = "end"
IDS = [bytes([1]) * 16, bytes([2]) * 16]


class End:
    """One end of a connection. What the other end sent waits in `arriving`."""

    def __init__(self):
        self.candidate = None
        self.arriving = []
        self.open = True
        self.kept = self.ended_by_fault = False
        self.sent, self.received = [], []

    def read_messages(self):
        """At once, since the order of this and other steps cannot matter to a referee."""
        while self.kept and self.arriving[:1] == ["message"]:
            self.received.append(self.arriving.pop(0))


class Side:
    """A node whose application sends a message on each connection that it is given."""

    def __init__(self, world, index):
        self.world, self.index = world, index
        self.referee = Referee(world.ids[index], self)
        self.connections = []  # that it dialed: [its own end, the peer's end]
        self.answers = []  # for each of those: the candidate that `connect` returned, or "failed"

    def ends(self, candidate):
        index, number = candidate.name
        ends = self.world.sides[index].connections[number]
        return ends if candidate.dialed else ends[::-1]

    def transmit(self, candidate, item):
        near, far = self.ends(candidate)
        if near.open and far.open and END not in far.arriving:
            far.arriving.append(item)
            far.read_messages()

    def hang_up(self, candidate):
        self.transmit(candidate, END)
        near = self.ends(candidate)[0]
        near.open, near.arriving = False, []

    def answer(self, candidate, answer):
        if candidate.dialed:
            assert self.answers[candidate.name[1]] is None
            self.answers[candidate.name[1]] = answer

    def is_open(self, candidate):
        return self.ends(candidate)[0].open

    def tell(self, candidate, note):
        self.transmit(candidate, note)

    def keep(self, candidate):
        near = self.ends(candidate)[0]
        near.kept, near.sent = True, ["message"]
        self.transmit(candidate, "message")
        self.answer(candidate, candidate)

    def drop(self, candidate, instead):
        assert not any(end.kept for end in self.ends(candidate))
        assert self.is_open(instead)
        self.hang_up(candidate)
        self.answer(candidate, instead)


class World:
    def __init__(self, ids, dials, closes=0, cuts=0, redial=False):
        self.ids, self.redial = ids, redial
        self.closes_left, self.cuts_left = closes, cuts
        self.sides = [Side(self, 0), Side(self, 1)]
        for index in [0] * dials[0] + [1] * dials[1]:
            self.connect(index)  # nothing happens to a node until an end is established

    def each_end(self):
        for side in self.sides:
            for number, ends in enumerate(side.connections):
                for which in (0, 1):
                    yield (side.index, number, which), ends[which]

    def end(self, index, number, which):
        return self.sides[index ^ which], self.sides[index].connections[number][which]

    def steps(self):
        steps = []
        for name, end in self.each_end():
            if end.candidate is None:
                steps.append(("establish", *name))
            elif end.arriving:
                steps.append(("arrive", *name))
            elif not end.open and end.candidate.state is nodes.State.KEPT:
                steps.append(("notice_end", *name))
        return steps

    def faults(self):
        ends = [(name, end) for name, end in self.each_end() if end.open]
        closes = [("close", *name) for name, end in ends if end.kept and self.closes_left]
        cuts = [("cut", *name[:2]) for name, _ in ends if not name[2] and self.cuts_left]
        return closes + cuts

    def connect(self, index):
        side = self.sides[index]
        side.connections.append([End(), End()])
        side.answers.append(None)

    def establish(self, index, number, which):
        side, end = self.end(index, number, which)
        peer = side.referee.peer(self.ids[1 - side.index], dialed=not which)
        end.candidate = Candidate((index, number), peer, dialed=not which)
        side.referee.established(end.candidate)

    def arrive(self, *name):
        side, end = self.end(*name)
        item, candidate = end.arriving.pop(0), end.candidate
        if isinstance(item, Note):
            assert candidate.undecided, "a note that nobody would read"
            side.referee.heard(candidate, item)
        else:
            assert item == END, "a message that no application would get"
            end.open = False
            if candidate.undecided:
                side.referee.ended(candidate)
                side.answer(candidate, side.referee.current(candidate.peer) or "failed")
        end.read_messages()

    def notice_end(self, *name):
        side, end = self.end(*name)
        side.referee.ended(end.candidate)

    def close(self, *name):
        self.closes_left -= 1
        side, end = self.end(*name)
        end.ended_by_fault = True
        side.hang_up(end.candidate)
        if self.redial:
            self.connect(side.index)

    def cut(self, index, number):
        self.cuts_left -= 1
        for end in self.sides[index].connections[number]:
            end.ended_by_fault = True
            end.arriving = [END] if end.open else []

    def check(self):
        """Returns how many connections are open."""
        pairs = [ends for side in self.sides for ends in side.connections]
        still_open = [ends for ends in pairs if ends[0].open or ends[1].open]
        assert len(still_open) <= 1, self.path
        for side in self.sides:
            assert None not in side.answers, self.path
            current = side.referee.current(side.referee.peer(self.ids[1 - side.index], dialed=True))
            assert [current] == [
                end.candidate for ends in still_open for end in ends if end.candidate is current
            ] or not (current or still_open), self.path
        for ends in pairs:
            faulted = any(end.ended_by_fault for end in ends)
            for near, far in (ends, ends[::-1]):
                assert near.open or faulted or not near.kept, self.path
                assert near.received == far.sent or (near.ended_by_fault and not near.received), (
                    self.path
                )
        return len(still_open)

    def failed(self):
        return any("failed" in side.answers for side in self.sides)


both_orders = pytest.mark.parametrize("ids", [IDS, IDS[::-1]], ids=["ab", "ba"])


@both_orders
@pytest.mark.parametrize("dials", [(1, 0), (1, 1), (2, 0), (2, 1)], ids=str)
def test_every_dial_returns_the_one_connection(ids, dials):
    winners = set()
    for world in explore(World(ids, dials)):
        assert world.check() == 1
        [winner] = {answer.name for side in world.sides for answer in side.answers}
        winners.add(winner)
    assert len(winners) == sum(dials)


@both_orders
def test_a_close_at_any_step_fails_no_dial(ids):
    outcomes = set()
    for world in explore(World(ids, (1, 1), closes=2)):
        outcomes.add(world.check())
        assert not world.failed(), world.path
    assert outcomes == {0, 1}


@both_orders
def test_dialing_after_a_close_at_any_step_gives_a_new_connection(ids):
    for world in explore(World(ids, (1, 1), closes=1, redial=True)):
        assert world.check() == 1, world.path
        assert not world.failed(), world.path


@both_orders
def test_a_loss_at_any_step_leaves_one_connection_or_a_reported_failure(ids):
    outcomes = {
        (world.check(), world.failed()) for world in explore(World(ids, (1, 1), closes=1, cuts=1))
    }
    assert outcomes == {(0, False), (0, True), (1, False), (1, True)}


def test_the_chooser_believes_a_peer_that_has_seen_the_connection_end():
    world = World(IDS, (1, 0))
    for step, which in [(world.establish, 0), (world.establish, 1), (world.arrive, 0)]:
        step(0, 0, which)
    world.end(0, 0, 0)[1].open = False  # and the chooser never hears of it
    world.connect(0)
    for step, which in [(world.establish, 0), (world.establish, 1)]:
        step(0, 1, which)
    for which in (0, 1, 0):
        world.arrive(0, 1, which)
    assert world.sides[0].answers[1].name == (0, 1)


def test_the_wire_format_stays_as_documented():
    assert nodes.pack_hello(IDS[0]) == b"ferrule-node\x01" + IDS[0]
    assert nodes.parse_hello(nodes.pack_hello(IDS[0]) + b"later") == IDS[0]
    assert nodes.parse_hello(nodes.pack_hello(IDS[0])[:-1]) is None
    assert nodes.NOTE_TAG == 0x4E
    for kind, code in [(Kind.KEEP, "01"), (Kind.HAVE, "02"), (Kind.ENDED, "03")]:
        assert Note(kind, 258).pack().hex() == code + "0201000000000000"
        assert Note.parse(Note(kind, 258).pack()) == (kind, 258)


@pytest.mark.parametrize("data", ["", "01", "04" + "01" * 8, "01" + "00" * 8, "01" * 10])
def test_a_malformed_note_is_refused(data):
    with pytest.raises(ProtocolError):
        Note.parse(bytes.fromhex(data))
