"""Two sessions joined by a fake transport. The test decides every step."""

import sys

from tests.protocol.compiled import compiled

driver, fakes = compiled("driver"), compiled("fake_transport")
Accessing, Batch, Closing = driver.Accessing, driver.Batch, driver.Closing
Exposure, Flushing = driver.Exposure, driver.Flushing
Receiving, Sending = driver.Receiving, driver.Sending

KEY = b"k" * 16
MEMORIES = ["none", "one read", "many reads"]  # as on TCP, shared memory and RDMA
READS = {"one read": 1, "many reads": 4}


def new_side(
    max_buffered=1 << 20, capacity=1 << 30, memory="none", piece=1 << 30, resets=False, **limits
):
    """Returns its `FakeMemory` too, or None."""
    remote = None if memory == "none" else fakes.FakeMemory(READS[memory], 1024, piece)
    return driver.Side(fakes.FakeStream(capacity, resets, remote), max_buffered, **limits), remote


def make_plans(side):
    while (plan := side.begin_plan()) is not None:
        receiving, number, size, _, _ = plan
        receiving.end_plan(number, [bytearray(size)])


def statuses(*calls):
    return {call.status for call in calls}


class Pair:
    def __init__(self, **settings):
        self.sides, self.memories = zip(new_side(**settings), new_side(**settings), strict=True)
        self.a, self.b = self.sides
        if self.memories[0] is not None:
            self.memories[0].peer, self.memories[1].peer = reversed(self.memories)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """A session frees what it has only once it has ended."""
        for side in self.sides:
            side.on_finish = None
            side.abort()

    def peer_of(self, side):
        return self.b if side is self.a else self.a

    def carry(self, side, count=sys.maxsize):
        """Moves up to `count` of the bytes that this side has written."""
        ours, theirs = side.stream, self.peer_of(side).stream
        moved = ours.outgoing[:count]
        del ours.outgoing[:count]
        theirs.incoming += moved
        theirs.hung_up = side.is_over and not ours.outgoing
        return len(moved)

    def settle(self, plan=make_plans):
        """Runs until both would sleep. A side that would sleep gets no turn, as in the engine."""
        for _ in range(1_000_000):
            for side in self.sides:
                plan(side)
            moved = sum(self.carry(side) for side in self.sides)
            awake = [side for side in self.sides if not side.would_sleep]
            if not (moved or awake):
                return
            for side in awake:
                side.progress()
        raise AssertionError("the sessions never come to rest")
