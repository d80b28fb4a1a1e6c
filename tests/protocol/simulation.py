"""Random calls on a pair of sessions, checked against a model of what each may lead to."""

import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tests.protocol.sessions import (
    MEMORIES,
    Accessing,
    Batch,
    Closing,
    Exposure,
    Flushing,
    Pair,
    Receiving,
    Sending,
)

BLANK, REUSED = 0xFF, 0xFE  # no payload has either
TAGS = 3
NEVER_SEEN = ("cancelled", "not_open")


@dataclass(eq=False)
class Sent:
    data: bytes
    sizes: list[int] | None
    call: object
    index: int | None = None  # among the buffered messages of a batch
    landed: object = None  # for a notice, a function that says whether its blocks have

    @property
    def status(self):
        if self.call is None or (self.index is not None and self.index < self.call.detail[0]):
            return "succeeded"
        return self.call.status


class Queue:
    """One tag in one direction."""

    def __init__(self):
        self.sent, self.kept = [], {}
        self.returned, self.highest = set(), 0
        self.was_wanted = False

    def note_delivery(self, number):
        if self.returned:
            assert number == min(self.returned), "a message overtook one that was given back"
            self.returned.remove(number)
        else:
            assert number > self.highest
            self.highest = number

    def check_target(self, target):
        explained = target == BLANK
        for sent in self.sent:
            size = min(len(sent.data), len(target))
            explained[:size] |= target[:size] == np.frombuffer(sent.data, "u1", size)
        assert explained.all(), "a target has bytes that nobody sent"

    def check_kept(self, complete):
        expected = [sent for sent in self.sent if sent.status not in (*NEVER_SEEN, "denied")]
        kept = [self.kept[number] for number in sorted(self.kept)]
        assert len(kept) == len(expected) if complete else len(kept) <= len(expected)
        for (data, sizes), sent in zip(kept, expected, strict=False):
            assert data == sent.data
            assert sizes in (sent.sizes, "unknown")


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        capacity = rng.choice([1, 7, 17, 100, 5000, 70_000, 1 << 30])
        self.largest = {1: 100, 7: 1500, 17: 3000, 100: 20_000}.get(capacity, 150_000)
        self.limit = rng.choice([0, 400, 1000, 5000, 100_000, 1 << 20])
        self.memory = rng.choice(MEMORIES)
        self.pair = Pair(
            max_buffered=self.limit,
            capacity=capacity,
            memory=self.memory,
            piece=self.largest // rng.choice([1, 3, 20]),
            resets=rng.random() < 0.5,
        )
        self.queues = defaultdict(Queue)  # by receiver and tag
        self.pending = {side: [] for side in self.pair.sides}
        self.results, self.plans, self.batches = [], [], {}
        self.regions, self.released, self.finished = [], [], []
        self.now, self.last_tag = 1.0, TAGS
        for side in self.pair.sides:
            side.on_finish = self.finished.append

    # Buffers

    def some_size(self):
        most = min(self.rng.choice([0, 8, 100, 3000, 40_000, 150_000]), self.largest)
        return self.rng.randint(0, most)

    def some_bytes(self, size):
        return np.frombuffer(self.rng.randbytes(size), "u1") % REUSED

    def cut(self, size):
        ends = sorted(self.rng.randint(0, size) for _ in range(self.rng.randrange(4)))
        return list(zip([0, *ends], [*ends, size], strict=True))

    def blank(self, size, may_stride=False):
        step = self.rng.choice([1, 1, 1, 1, 2, -1]) if may_stride else 1
        return np.full(size * abs(step), BLANK, "u1")[::step]

    def copy_of(self, data, may_stride=True):
        buffer = self.blank(len(data), may_stride)
        buffer[:] = data
        return buffer

    def reuse(self, buffers):
        for buffer in buffers:
            buffer[:] = REUSED
        self.released += buffers

    # Calls

    def track(self, call, check=None, buffers=()):
        call.check, call.memory = check, list(buffers)
        self.pending[call.side].append(call)
        return call

    def send(self, side):
        tag, data = self.rng.randrange(TAGS), self.some_bytes(self.some_size())
        buffers = [self.copy_of(data[start:end]) for start, end in self.cut(len(data))]
        sizes = [len(buffer) for buffer in buffers] if self.rng.random() < 0.5 else None
        call = self.track(Sending(side, tag, buffers, sizes is not None), None, buffers)
        self.queues[self.pair.peer_of(side), tag].sent.append(Sent(data.tobytes(), sizes, call))

    def send_eagerly(self, side):
        """A batch stays open while other calls are made, as it does for other threads."""
        if side not in self.batches:
            tag = self.rng.randrange(TAGS)
            self.batches[side] = Batch(side, tag), tag
        batch, tag = self.batches[side]
        for _ in range(self.rng.randint(1, 4)):
            data, index = self.some_bytes(self.some_size()).tobytes(), batch.count
            if batch.add(data, at_once=self.rng.random() < 0.3):
                sent = Sent(data, None, batch if batch.count > index else None, index)
                self.queues[self.pair.peer_of(side), tag].sent.append(sent)
        if self.rng.random() < 0.6:
            self.follow(side)

    def follow(self, side):
        if side in self.batches:
            self.track(self.batches.pop(side)[0]).follow()

    def receive(self, side, tag=None, mode=None):
        tag = self.rng.randrange(TAGS) if tag is None else tag
        mode = mode or self.rng.choice(["into", "new", "by_sizes", "by_first_part"])
        size = self.rng.choice([self.largest, self.some_size()])
        into, queue = self.blank(size) if mode == "into" else None, self.queues[side, tag]
        queue.was_wanted = True
        call = Receiving(side, tag, mode, into, holds=self.rng.random() < 0.5)
        call.queue = queue
        return self.track(call, self.check_receive, [] if into is None else [into])

    def check_receive(self, call):
        if call.memory:
            call.queue.check_target(np.concatenate(call.memory))
        if call.status == "succeeded":
            call.queue.note_delivery(call.message[0])
            assert all(sent.landed() for sent in call.queue.sent if sent.landed)
            self.results.append(call)
        elif call.status == "too_small":
            assert call.detail[0] > len(call.memory[0])

    def take_at_once(self, side):
        queue = self.queues[side, tag := self.rng.randrange(TAGS)]
        if (taken := side.take_at_once(tag)) is not None:
            queue.note_delivery(taken[0])
            queue.kept[taken[0]] = taken[1], "unknown"

    def conclude(self, _=None, may_give_back=True):
        if not self.results:
            return
        call = self.results.pop(self.rng.randrange(len(self.results)))
        number, *message = call.message
        if may_give_back and self.rng.random() < 0.4:
            call.queue.returned.add(number)
            call.give_back()
        else:
            assert number not in call.queue.kept
            call.queue.kept[number] = message
            call.collect()
        self.reuse(call.memory)

    def probe(self, side):
        def check(call):
            if call.status == "succeeded":
                size, tag = call.detail
                assert wanted in (None, tag)
                assert size in [len(sent.data) for sent in self.queues[side, tag].sent]

        wanted = self.rng.choice([None, *range(TAGS)])
        self.track(Receiving(side, wanted, "probe"), check)

    def begin_plan(self, side):
        if (plan := side.begin_plan()) is not None:
            self.plans.append(plan)
        return plan is not None

    def end_plan(self, _=None, may_fail=True):
        if not self.plans:
            return
        call, number, size, sizes, head = self.plans.pop(self.rng.randrange(len(self.plans)))
        assert any(
            (len(sent.data), sent.sizes) == (size, sizes) and sent.data.startswith(head)
            for sent in call.queue.sent
        )
        buffers = [self.blank(end - start, True) for start, end in self.cut(size)]
        if may_fail and self.rng.random() < 0.2:
            call.end_plan(number, None)
        elif call.end_plan(number, buffers):
            self.reuse(call.memory)
            call.memory = buffers

    def flush(self, side):
        def check(call):
            assert call.status != "succeeded" or all(s.status != "pending" for s in before)

        peer = self.pair.peer_of(side)
        self.follow(side)
        before = [sent for tag in range(TAGS) for sent in self.queues[peer, tag].sent]
        self.track(Flushing(side), check)

    def expose(self, side):
        """A put writes what a read-only region would hold, so that puts need no order."""
        data, writable = self.some_bytes(self.some_size()), self.rng.random() < 0.5
        start = self.blank(len(data)) if writable else data
        buffers = [self.copy_of(start[a:b], False) for a, b in self.cut(len(data))]
        key = self.rng.randbytes(16)
        region = self.track(Exposure(side, key, buffers, writable), self.check_region, buffers)
        region.key, region.data, region.writable, region.revoked = key, data, writable, False
        region.last = None
        self.regions.append(region)

    def check_region(self, region):
        region.last = np.concatenate(region.memory)
        assert ((region.last == region.data) | (region.writable & (region.last == BLANK))).all()

    def revoke(self, side):
        if regions := [region for region in self.regions if region.side is side]:
            region = self.rng.choice(regions)
            region.revoked = True
            region.revoke()

    def access(self, side):
        regions = [region for region in self.regions if region.side is not side]
        if not regions:
            return
        region, writing = self.rng.choice(regions[-3:]), self.rng.random() < 0.5
        blocks = [(a, b - a) for a, b in self.cut(len(region.data)) if self.rng.random() < 0.8]
        self.rng.shuffle(blocks)
        places = np.concatenate([np.arange(0), *(np.arange(a, a + n) for a, n in blocks)])
        data, allowed = region.data[places], region.writable or not writing
        if self.rng.random() < 0.1:
            blocks, allowed = [*blocks, (len(region.data) + 1, 0)], False
        buffer = self.copy_of(data) if writing else self.blank(len(data))

        def landed():
            if not writing:
                return True
            now = np.concatenate(region.memory) if region.last is None else region.last
            return (now[places] == data).all()

        def check(call):
            assert ((buffer == data) | (buffer == BLANK)).all()
            if call.status == "succeeded":
                assert allowed
                assert landed() if writing else region.writable or (buffer == data).all()
            elif call.status == "denied":
                assert not allowed or region.revoked or not region.side.is_open

        self.last_tag += 1
        notice = self.rng.choice([None, b"landed"])
        call = Accessing(side, region.key, blocks, buffer, writing, notice, self.last_tag)
        self.track(call, check, [buffer])
        if notice:
            sent = Sent(notice, None, call, landed=landed)
            self.queues[region.side, self.last_tag].sent.append(sent)
            self.receive(region.side, self.last_tag, "new")

    def cancel(self, side):
        if calls := [call for call in self.pending[side] if type(call) not in (Exposure, Closing)]:
            self.rng.choice(calls[-self.rng.choice([2, 100]) :]).cancel()

    def close(self, side):
        self.follow(side)
        return self.track(Closing(side))

    # The transport and time

    def carry(self, side):
        self.pair.carry(side, self.rng.choice([1, 16, 17, 100, 5000, 1 << 30, 1 << 30]))

    def turn(self, side):
        self.carry(self.pair.peer_of(side))
        side.progress()

    def hurry(self, _):
        """So that queues run short, and calls meet transfers in every phase."""
        for side in self.pair.sides * self.rng.choice([1, 2, 5, 30]):
            self.pair.carry(self.pair.peer_of(side))
            if not side.would_sleep:
                side.progress()
            self.begin_plan(side)
            for action in self.rng.sample([self.end_plan, self.conclude], self.rng.randrange(3)):
                self.check()
                action()
            self.check()

    def tick(self, side):
        """Too little time passes for anything to be given up."""
        self.now += 1e-6
        side.tick(self.now)

    def upset_memory(self, side):
        if memory := self.pair.memories[self.pair.sides.index(side)]:
            memory.refuses, memory.refuses_to_start, memory.refuses_for_good = (
                self.rng.random() < 0.2 for _ in range(3)
            )

    # Running

    def check(self):
        while self.finished:
            call = self.finished.pop(0)
            self.pending[call.side].remove(call)
            if call.check:
                call.check(call)
            if call not in self.results:
                self.reuse(call.memory)
        for side in self.pair.sides:
            assert side.ending[0] not in ("broken", "failed"), side.ending
            queued = side.queued
            assert sum(charge for *_, charge in queued) == side.budget[0]
            assert sum(side.budget) + self.pair.peer_of(side).credit <= self.limit
            for tag, memory, charge in queued:
                assert memory <= charge or self.queues[side, tag].was_wanted

    def play(self, steps):
        weights = {
            self.turn: 30,
            self.carry: 5,
            self.hurry: 5,
            self.send: 6,
            self.send_eagerly: 3,
            self.receive: 8,
            self.take_at_once: 2,
            self.conclude: 6,
            self.probe: 1,
            self.begin_plan: 5,
            self.end_plan: 5,
            self.cancel: 4,
            self.flush: 1,
            self.expose: 1,
            self.access: 4,
            self.revoke: 0.4,
            self.tick: 2,
            self.upset_memory: 0.5,
        }
        skewed = [weight * self.rng.choice([0.1, 1, 1, 3]) for weight in weights.values()]
        for action in self.rng.choices(list(weights), skewed, k=steps):
            action(self.rng.choice(self.pair.sides))
            self.check()

    def serve(self, side):
        """As an application that is never late."""
        self.check()
        while self.plans or self.results or self.begin_plan(side):
            self.end_plan(may_fail=False)
            self.check()
            self.conclude(may_give_back=False)
            self.check()

    def drain(self):
        """Receives until no more comes."""
        for side in self.pair.sides:
            self.follow(side)
        while True:
            for side, tag in list(self.queues):
                queue = self.queues[side, tag]
                if not any(getattr(call, "queue", None) is queue for call in self.pending[side]):
                    self.receive(side, tag, "new")
            before = self.count_outcomes()
            self.pair.settle(self.serve)
            for side in self.pair.sides:
                self.serve(side)
            if self.count_outcomes() == before and not self.has_idle_queue():
                return

    def count_outcomes(self):
        return sum(len(queue.kept) for queue in self.queues.values())

    def has_idle_queue(self):
        """Whether a tag that may get more has no receive."""
        for (side, _), queue in self.queues.items():
            waiting = any(getattr(call, "queue", None) is queue for call in self.pending[side])
            if not waiting and (side.is_open or side.queued):
                return True
        return False

    def check_outcome(self, complete):
        for queue in self.queues.values():
            queue.check_kept(complete)
        assert all((buffer == REUSED).all() for buffer in self.released), "a buffer was written"
