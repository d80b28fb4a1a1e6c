"""Any split of the stream, and any order of sends, receives and cancels, on a fake link."""

import collections
import contextlib
import random

import pytest

import ferrule
from tests.contract.fronts import payload
from tests.protocol.sessions import Pair

SIZES = [0, 1, 17, 300, 5000, 65536, 65537, 150_000]
LARGEST = 3 * max(SIZES)
STEPS = [1, 1, 3, 15, 16, 17, 100, 4000, 70_000, 1 << 20]
TAGS = range(3)
MANY = 600  # parts, whose table of sizes is large enough to be lent
POISON = b"\xee"


class Direction:
    """What one side sends to the other, and the checks on what comes out."""

    def __init__(self, rng, sender, receiver):
        self.rng, self.sender, self.receiver = rng, sender, receiver
        self.sends = []
        self.receives = collections.defaultdict(collections.deque)
        self.got = collections.defaultdict(list)
        self.given_back = []

    def send(self):
        rng = self.rng
        tag, count = rng.choice(TAGS), rng.choice([None, None, None, None, 0, 1, 3, MANY])
        sizes = [rng.choice(SIZES) for _ in range(min(count or count is None, 3))]
        parts = [payload(size, rng.random()) for size in sizes] + [b""] * ((count or 0) - 3)
        buffers = [bytearray(part) for part in parts]
        if count is None:
            operation = self.sender.isend(buffers[0], tag)
        else:
            operation = self.sender.isend_parts(buffers, tag)
        self.sends.append((operation, tag, parts, buffers))

    def cancel_send(self):
        if pending := [send for send in self.sends if not send[0].finished]:
            operation, _, _, buffers = self.rng.choice(pending)
            assert operation.cancel() == (operation.error is not None)
            assert operation.finished
            for buffer in buffers:
                buffer[:] = POISON * len(buffer)
                buffer.clear()

    def receive(self, tag=None):
        """One that holds its message is what a blocking or an awaited call makes."""
        tag = self.rng.choice(TAGS) if tag is None else tag
        kind, holds, buffer = self.rng.randrange(3), self.rng.random() < 0.5, None
        if kind == 0:
            buffer = bytearray(LARGEST)
            operation = self.receiver.irecv_into(buffer, tag, holds)
        else:
            start = self.receiver.irecv if kind == 1 else self.receiver.irecv_parts
            operation = start(tag, holds)
        self.receives[tag].append((operation, buffer, holds))

    def cancel_receive(self):
        if queue := self.receives[self.rng.choice(TAGS)]:
            operation, buffer, holds = entry = self.rng.choice(queue)
            if not operation.cancel():
                if not holds:
                    return
                operation.give_back()
            queue.remove(entry)
            if buffer is not None:
                assert not self.receiver.link.holds(buffer)
                buffer[:] = POISON * LARGEST
                self.given_back.append(buffer)

    def collect(self, tags=TAGS):
        for operation, _, _, buffers in self.sends:
            assert not (operation.finished and any(map(self.sender.link.holds, buffers[:3])))
        for tag in tags:
            queue = self.receives[tag]
            # A receive that finds the connection closed stays, to show that nothing follows it.
            while queue and queue[0][0].finished and type(queue[0][0].error) is not ferrule.Closed:
                operation, buffer, _ = queue.popleft()
                result = operation.result()
                landed = buffer or result
                parts = landed if isinstance(landed, list) else [landed]
                assert not any(map(self.receiver.link.holds, parts))
                self.got[tag].append(result if buffer is None else buffer[:result])

    def expected(self, tag):
        return [parts for op, to, parts, _ in self.sends if to == tag and op.error is None]

    def ask_for_the_rest(self):
        self.collect()
        short = [tag for tag in TAGS if len(self.got[tag]) < len(self.expected(tag))]
        for tag in short:
            if not self.receives[tag]:
                self.receive(tag)
        return bool(short)

    def check(self):
        assert all(operation.finished for operation, *_ in self.sends)
        for tag in TAGS:
            for got, parts in zip(self.got[tag], self.expected(tag), strict=True):
                assert got == (parts if isinstance(got, list) else b"".join(parts))
        assert all(buffer == POISON * LARGEST for buffer in self.given_back)
        sent, received = self.sender.counts(), self.receiver.counts()
        assert sent["messages_sent"] == received["messages_received"]
        assert sent["bytes_sent"] == received["bytes_received"]
        assert received["bytes_buffered"] == 0


class Accesses:
    """One side's gets and puts. Each has a region of its own, so its outcome is known."""

    def __init__(self, rng, caller, owner):
        self.rng, self.caller, self.owner = rng, caller, owner
        self.started = []

    def start(self):
        data, writing = payload(self.rng.choice(SIZES), self.rng.random()), self.rng.random() < 0.5
        source, target, key = bytearray(data), bytearray(len(data)), self.rng.randbytes(16)
        with contextlib.suppress(ferrule.Closed):
            exposure = self.owner.expose(target if writing else source, writing, key)
            operation = self.caller.access_memory(key, source if writing else target, 0, writing)
            self.started.append((operation, exposure, target, data))

    def interrupt(self):
        if pending := [access for access in self.started if not access[0].finished]:
            operation, exposure, _, _ = self.rng.choice(pending)
            if self.rng.random() < 0.5:
                operation.cancel()
            else:
                self.owner.revoke(exposure, False)

    def check(self):
        for operation, _, target, data in self.started:
            assert operation.finished
            assert operation.error is not None or target == data

    def check_released(self):
        for operation, exposure, target, _ in self.started:
            assert not (operation.finished and self.caller.link.holds(target))
            assert not (exposure.finished and self.owner.link.holds(target))


def random_pair(rng):
    window = rng.choice([0, 2000, 200_000, 1 << 22])
    pair = Pair(
        window=window,
        capacity=rng.choice([40, 5000, 1 << 22]) if rng.random() < 0.1 else 100_000,
        **rng.choice([{}, {"min_loan": 4000}, {"min_loan": 4000, "registers": True}]),
    )
    pair.a.link.refuses = rng.random() < 0.2
    for side in pair.sides:
        side.link.reads_recalled = rng.random() < 0.5
        side.link.pins = rng.choice([0, 1000])
    return pair, window


def shuffle_along(rng, pair, window, directions, steps):
    for _ in range(steps):
        way = rng.choice(directions)
        actions = {
            way.send: 3,
            way.cancel_send: 1,
            way.receive: 3,
            way.cancel_receive: 2,
            way.collect: 1,
            way.receiver.progress: 10,
            lambda: pair.carry(way.sender, rng.choice(STEPS)): 10,  # noqa: B023
        }
        rng.choices(list(actions), actions.values())[0]()
        assert way.receiver.counts()["bytes_buffered"] <= window
        assert way.receiver.refusal is None
    for side in pair.sides:
        side.link.capacity = max(side.link.capacity, 5000)


@pytest.mark.parametrize("seed", range(150))
def test_each_message_arrives_once_and_in_order(seed):
    rng = random.Random(seed)
    pair, window = random_pair(rng)
    directions = [Direction(rng, pair.a, pair.b), Direction(rng, pair.b, pair.a)]
    shuffle_along(rng, pair, window, directions, 500)
    flushes = [side.flush() for side in pair.sides]
    for _ in range(200):
        pair.settle()
        if not sum(way.ask_for_the_rest() for way in directions):
            break
    for way in directions:
        way.check()
    closes = [side.close() for side in pair.sides[: rng.choice([1, 2])]]
    pair.settle()
    assert all(operation.finished and not operation.error for operation in flushes + closes)
    for way in directions:
        assert way.sender.link.closed
        leftovers = [entry[0] for queue in way.receives.values() for entry in queue]
        assert all(isinstance(operation.error, ferrule.Closed) for operation in leftovers)


@pytest.mark.parametrize("seed", range(60))
def test_loss_at_any_byte_leaves_each_tag_a_prefix_and_ends_every_operation(seed):
    rng = random.Random(seed)
    pair, window = random_pair(rng)
    way = Direction(rng, pair.a, pair.b)
    shuffle_along(rng, pair, window, [way, Direction(rng, pair.b, pair.a)], rng.randrange(400))
    meant = {tag: [b"".join(parts) for parts in way.expected(tag)] for tag in TAGS}
    pair.a.abort()
    del pair.a.link.outgoing[rng.randrange(len(pair.a.link.outgoing) + 1) :]
    pair.settle()
    assert all(operation.finished for operation, *_ in way.sends)
    for tag in TAGS:
        with pytest.raises(ferrule.PeerLost):
            for _ in range(200):
                way.receive(tag)
                way.collect([tag])
        got = [b"".join(item) if isinstance(item, list) else item for item in way.got[tag]]
        assert got == meant[tag][: len(got)]


@pytest.mark.parametrize("seed", range(60))
def test_closing_amid_everything_delivers_what_was_sent_and_blames_nobody(seed):
    rng = random.Random(seed)
    pair, window = random_pair(rng)
    sides = [pair.sides, pair.sides[::-1]]
    directions = [Direction(rng, *ends) for ends in sides]
    accesses = [Accesses(rng, *ends) for ends in sides]
    for _ in range(rng.randrange(30)):
        rng.choice(accesses).start()
        if rng.random() < 0.5:
            rng.choice(accesses).interrupt()
        shuffle_along(rng, pair, window, directions, 15)
        for started in accesses:
            started.check_released()
    closes = [pair.a.close()]
    for _ in range(rng.randrange(200)):
        way = rng.choice(directions)
        pair.carry(way.sender, rng.choice(STEPS))
        way.receiver.progress()
        if rng.random() < 0.1:
            rng.choice([way.cancel_send, way.cancel_receive, rng.choice(accesses).interrupt])()
        if rng.random() < 0.01:
            closes.append(pair.b.close())
    for _ in range(200):
        pair.settle()
        if not sum(way.ask_for_the_rest() for way in directions):
            break
    assert all(operation.finished and not operation.error for operation in closes)
    for checked in directions + accesses:
        checked.check()
    assert all(side.link.closed and type(side.refusal) is ferrule.Closed for side in pair.sides)


def test_offers_are_bounded_and_the_sends_behind_them_follow():
    pair = Pair(window=0)
    sends = [pair.a.isend(b"%d" % number, 0) for number in range(3000)]
    assert len(pair.a.link.outgoing) < 1100 * 32
    receives = [pair.b.irecv(0) for _ in sends]
    pair.settle()
    assert [int(receive.result()) for receive in receives] == list(range(3000))


def test_long_queue_is_freed_without_recursion():
    pair = Pair(window=1 << 30)
    for _ in range(300_000):
        pair.a.isend(b"", 0)
    pair.settle()
    assert pair.b.counts()["bytes_buffered"] == 300_000 * 384
    del pair
