"""Runs the schedules of all members together, with no I/O: what they compute, and at what cost."""

import array
import collections
import functools
import math
import random

import numpy as np
import pytest

from ferrule._protocol.schedules import Action, Flow, Kind, Space, simulate

SEND, RECEIVE, WAIT, COPY, COMBINE, TURN = map(int, Action)
KiB, MiB = 1 << 10, 1 << 20
ITEM = 4
Step = collections.namedtuple(
    "Step", "action peer flow due source start target at size blocks stride"
)


def steps_of(kind, rank, size, data, out, root=0, flat=True):
    scratch, steps = simulate(kind, rank, size, root, ITEM, data, out, flat)
    return scratch, list(map(Step._make, steps))


def starts(sizes):
    return array.array("Q", np.cumsum([0, *sizes]).tolist())


class Message:
    def __init__(self, step, memory, round_):
        self.step, self.memory, self.round, self.done = step, memory, round_, False


class Member:
    """A message moves only when both of its ends wait, which is the least that a transport does."""

    def __init__(self, rank, scratch, steps, data, out):
        self.rank, self.steps = rank, collections.deque(steps)
        self.spaces = [data, out, np.full(scratch, 0xEE, "u1")]
        self.pending = []
        self.round = self.messages = 0
        self.early = 0  # messages of data for which no receive had been posted

    def view(self, space, start, size):
        view = self.spaces[space][start : start + size]
        assert len(view) == size
        return view

    def advance(self, queues, size):
        """Returns whether it got any further."""
        before = len(self.steps)
        while self.steps:
            step = self.steps[0]
            if step.action == WAIT and not self.wait(step.due, queues):
                break
            if step.action in (SEND, RECEIVE):
                self.post(step, queues)
            elif step.action == COPY:
                source = self.view(step.source, step.start, step.size)
                self.view(step.target, step.at, step.size)[:] = source
            elif step.action == COMBINE:
                self.combine(step, size)
            self.steps.popleft()
        return len(self.steps) < before

    def post(self, step, queues):
        message = Message(step, self.view(step.source, step.start, step.size), self.round + 1)
        sends, receives = queues[self.key(step)]
        (sends if step.action == SEND else receives).append(message)
        self.pending.append(message)
        self.messages += step.action == SEND
        self.early += step.flow != Flow.ROLL_CALL and len(sends) > len(receives)

    def key(self, step):
        ends = (self.rank, step.peer) if step.action == SEND else (step.peer, self.rank)
        return *ends, step.flow

    def wait(self, due, queues):
        for message in self.pending:
            sends, receives = queues[self.key(message.step)]
            while message.step.due <= due and not message.done and sends and receives:
                send, receive = sends.popleft(), receives.popleft()
                assert send.step.size == receive.step.size
                receive.memory[:], receive.round = send.memory, send.round
                send.done = receive.done = True
        awaited = [message for message in self.pending if message.step.due <= due]
        if not all(message.done for message in awaited):
            return False
        self.round = max([self.round, *(message.round for message in awaited)])
        self.pending = [message for message in self.pending if message.step.due > due]
        return True

    def combine(self, step, size):
        first = self.spaces[Space.SCRATCH][step.blocks :]
        blocks = np.ndarray((size, step.size // ITEM), "u4", first, 0, (step.stride, ITEM)).copy()
        blocks[0] = self.view(step.source, step.start, step.size).view("u4")
        result = weighted(np.roll(blocks, self.rank, 0))
        self.view(step.target, step.at, step.size)[:] = result.view("u1")


def weighted(operands):
    """A sum that changes if two ranks change places."""
    return np.arange(1, 2 * len(operands), 2, dtype="u4") @ np.asarray(operands)


def run(kind, data, out, data_rows=None, out_rows=None, root=0, seed=0):
    size, rng = len(data), random.Random(seed)
    members = []
    for rank in range(size):
        sides = [
            each[rank].nbytes if rows is None else starts(rows[rank])
            for each, rows in ((data, data_rows), (out, out_rows))
        ]
        scratch, steps = steps_of(kind, rank, size, *sides, root, flat=rng.random() < 0.5)
        members.append(Member(rank, scratch, steps, data[rank].view("u1"), out[rank].view("u1")))
    queues = collections.defaultdict(lambda: (collections.deque(), collections.deque()))
    while busy := [member for member in members if member.steps]:
        rng.shuffle(busy)
        assert sum(member.advance(queues, size) for member in busy), "a deadlock"
    assert not any(member.pending for member in members)
    return members


def noise(*shape):
    return np.random.default_rng(0).integers(0, 2**32, shape, "u4")


def check(kind, size, count, seed=0):
    """With `count` items in all, cut into rows of which some are empty."""
    rng = random.Random(seed)
    root, ranks = rng.randrange(size), range(size)
    cuts = sorted(rng.randrange(count + 1) for _ in ranks[1:]) if seed % 2 else []
    cuts = [0, *(cuts or (count * rank // size for rank in ranks[1:])), count]
    rows = [slice(*ends) for ends in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    sizes = [[ITEM * (row.stop - row.start) for row in rows]] * size
    data, whole = noise(size, count), np.zeros((size, count), "u4")
    given, expected = data.copy(), weighted(data)
    own, parts = [data[rank, rows[rank]] for rank in ranks], [whole[0, row] for row in rows]
    go = functools.partial(run, kind, root=root, seed=seed)
    if kind <= Kind.REDUCE:
        members = go(data, data)
        if kind != Kind.BARRIER:
            result = given[root] if kind == Kind.BROADCAST else expected
            given[root if kind == Kind.REDUCE else slice(None)] = result
    elif kind in (Kind.REDUCE_SCATTER, Kind.SCATTER):
        members = go(data, parts, sizes)
        assert (whole[0] == (data[root] if kind == Kind.SCATTER else expected)).all()
    elif kind in (Kind.ALLGATHER, Kind.GATHER):
        members = go(own, whole, None, sizes)
        assert (whole[root if kind == Kind.GATHER else slice(None)] == np.concatenate(own)).all()
    else:
        out = [np.zeros_like(data[:, row], order="C").ravel() for row in rows]
        members = go(data, out, sizes, [[row] * size for row in sizes[0]])
        assert all((out[rank] == data[:, rows[rank]].ravel()).all() for rank in ranks)
    assert (data == given).all()
    return members


@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
def test_every_method_gives_the_right_result_and_never_sends_data_before_its_receive(kind):
    shapes = [(size, count) for size in (1, 2, 3, 4, 5, 8, 17) for count in (0, 7, 3001, 40_003)]
    for size, count in [*shapes, (33, 2000), (2, 1_500_001), (3, 2_000_003), (5, 200_003)]:
        for seed in range(2):
            assert not any(member.early for member in check(kind, size, count, seed))


@pytest.mark.parametrize("kind", [Kind.BROADCAST, Kind.ALLGATHER], ids=lambda kind: kind.name)
def test_calls_of_several_legs(kind):
    for size, count, seed in (2, 12 * MiB + 1, 0), (3, 12 * MiB + 1, 1):
        check(kind, size, count, seed)


@pytest.mark.parametrize(
    ("kind", "size", "count", "times"),
    [
        (Kind.BARRIER, 1024, 0, 1),
        (Kind.ALLREDUCE, 1024, 2, 1),
        (Kind.ALLREDUCE, 100, 1000, 2),
        (Kind.REDUCE_SCATTER, 100, 1000, 1),
        (Kind.BROADCAST, 1000, 100, 1),
        (Kind.ALLGATHER, 1024, 2048, 1),
    ],
)
def test_a_small_call_takes_logarithmic_rounds_and_messages(kind, size, count, times):
    members, bound = check(kind, size, count), times * math.ceil(math.log2(size))
    assert max(member.round for member in members) == bound
    assert max(member.messages for member in members) == bound


@pytest.mark.parametrize("kind", [Kind.GATHER, Kind.SCATTER, Kind.ALLTOALL])
def test_rows_go_in_one_round_between_two_roll_calls(kind):
    assert max(member.round for member in check(kind, 64, 64)) <= 2 * 6 + 1


@pytest.mark.parametrize("size", [2, 3, 16, 100, 1024])
def test_up_to_a_kibibyte_for_each_member_an_allreduce_takes_logarithmic_messages(size):
    for nbytes in 8, KiB, size * KiB:
        _, steps = steps_of(Kind.ALLREDUCE, size // 2, size, nbytes, nbytes)
        assert sum(step.action == SEND for step in steps) <= 2 * math.ceil(math.log2(size))


def traffic(kind, rank, size, nbytes):
    scratch, steps = steps_of(kind, rank, size, nbytes, nbytes)
    moved = (sum(step.size for step in steps if step.action == way) for way in (SEND, RECEIVE))
    return scratch, *moved


@pytest.mark.parametrize("size", [2, 3, 16, 100, 1024])
def test_a_large_allreduce_moves_twice_the_data_with_bounded_scratch(size):
    for rank in 0, size - 1:
        scratch, sent, received = traffic(Kind.ALLREDUCE, rank, size, 128 * MiB)
        assert sent == received == pytest.approx(2 * 128 * MiB * (size - 1) / size, rel=1e-3)
        assert scratch <= 33 * MiB


@pytest.mark.parametrize("size", [2, 3, 1024])
def test_no_member_sends_more_than_the_data_of_a_large_broadcast(size):
    nbytes = 256 * MiB
    assert traffic(Kind.BROADCAST, 0, size, nbytes) == (0, nbytes, 0)
    scratch, sent, received = traffic(Kind.BROADCAST, size - 1, size, nbytes)
    assert (scratch, received) == (0, nbytes) and sent < nbytes
