"""Drives a real session with a script of four-byte steps: the peer's, and our own calls.

Steps are short, and their numbers come from a table of edge cases, so that a mutation is likely
to give a frame that gets past the first check.
"""

import functools
import mmap
import socket
import subprocess

from ferrule._transports.shm import memfd
from ferrule._transports.shm.memory import attach
from ferrule._transports.shm.stream import ShmStream
from tests.faults import by_hand as raw
from tests.faults.by_hand import frame

MAX_MESSAGE, MAX_BUFFERED = 1 << 20, 1 << 17
NUMBERS = [
    0,
    1,
    2,
    3,
    4,
    8,
    16,
    100,
    5000,
    70_000,
    300_000,
    1 << 20,
    1 << 63,
    1 << 63 | 1,
    -128,
    -1,
]
NUMBERS = [number % 2**64 for number in NUMBERS]
KEY = bytes(16)
ARGUMENTS = {raw.ANNOUNCE: 3, raw.REQUEST: 1, raw.READ: 3, raw.READ_DONE: 2, raw.OUTCOME: 2}
KEYED = {raw.GET: 2, raw.PUT: 2, raw.REVOKE: 0}
RAW_BYTES, CALL, POKE = 25, 26, 27
RECEIVE, RECEIVE_INTO, RECEIVE_PARTS, RECEIVE_PLANNED, PROBE, SEND, SEND_PARTS = range(7)
ACCESS, FLUSH, CLOSE, EXPOSE, PLAN, TAKE, TICK, REVOKE, GIVE_UP = range(7, 16)
FILLING = b"\xee"


def simulated():
    """Imported late, since that compiles it, which the other targets do not need."""
    from tests.protocol import sessions

    return sessions


class Game:
    def __init__(self, side, write, poke):
        self.side, self.write, self.poke = side, write, poke
        self.calls, self.given_back, self.region, self.now = [], [], None, 1

    def play(self, script):
        while len(script) >= 4 and not self.side.is_over:
            (kind, first, second, third), script = script[:4], script[4:]
            lazy, kind = kind >> 7, kind & 31
            numbers = [NUMBERS[n] for n in (first & 15, first >> 4, second & 15, second >> 4)]
            if kind == RAW_BYTES:
                self.write(script[:first])
                script = script[first:]
            elif kind == CALL:
                self.call(third % 16, numbers[0] % 3, min(numbers[1], 300_000))
            elif kind == POKE:
                self.poke(third, numbers[0] + second)
            else:
                self.write(self.frame(kind, numbers, third % 4 - 1))
            if not lazy:
                self.side.progress()
        self.finish()

    def frame(self, kind, numbers, parts):
        word, *rest = numbers
        if kind in KEYED:
            return frame(kind, word, 0, 0, *rest[: KEYED[kind]])
        if kind == raw.EXPOSE:
            return frame(kind, 0, 0, 0, word, *rest)
        if kind == raw.DATA:
            return frame(kind, word, body=rest[1].to_bytes(8, "little").ljust(5000)[: rest[0]])
        if kind == raw.END:
            return raw.end(word, bytes([rest[0] % 256]))
        if kind == raw.EAGER:
            sizes = rest[1 : 1 + parts] if parts >= 0 else None
            return raw.eager(word, bytes(min(rest[0], 5000)), sizes=sizes)
        parts = parts if kind == raw.ANNOUNCE else -1
        return frame(kind, word, *rest[: ARGUMENTS.get(kind, 0)], parts=parts)

    def call(self, verb, tag, size):
        side, buffer, calls = self.side, bytearray(size), simulated()
        starts = [
            lambda: calls.Receiving(side, tag, "new", holds=size == 8),
            lambda: calls.Receiving(side, tag, "into", buffer, holds=size == 100),
            lambda: calls.Receiving(side, tag, "by_sizes"),
            lambda: calls.Receiving(side, tag, "by_first_part"),
            lambda: calls.Receiving(side, tag or None, "probe"),
            lambda: calls.Sending(side, tag, [buffer]),
            lambda: calls.Sending(side, tag, [b"head", buffer], True),
            lambda: calls.Accessing(side, KEY, [(0, size)], buffer, tag == 1, b"" if tag else None),
            lambda: calls.Flushing(side),
            lambda: calls.Closing(side),
        ]
        if verb < len(starts):
            self.calls.append((starts[verb](), buffer, verb < PROBE))
        elif verb == EXPOSE and self.region is None:
            self.region = calls.Exposure(side, KEY, [buffer], tag == 1)
            self.calls.append((self.region, buffer, False))
        elif verb == PLAN:
            calls.make_plans(side)
        elif verb == TAKE:
            side.take_at_once(tag)
        elif verb == TICK:
            self.now += 1
            side.tick(self.now)
        elif verb == REVOKE and self.region is not None:
            self.region.revoke()
        elif self.calls:
            self.give_up(*self.calls.pop(-tag % len(self.calls)), keeps=size == 0)

    def give_up(self, call, buffer, is_receive, keeps=True):
        call.cancel()
        if is_receive and call.status == "succeeded":
            _, data, sizes = call.message
            assert sizes is None or sum(sizes) == len(data)
            call.collect() if keeps else call.give_back()
        buffer[:] = FILLING * len(buffer)
        self.given_back.append(buffer)

    def finish(self):
        self.side.progress()
        assert sum(self.side.budget) <= MAX_BUFFERED
        self.side.abort()
        while self.calls:
            self.give_up(*self.calls.pop(0))
        assert not self.side.calls
        for buffer in self.given_back:
            assert buffer == FILLING * len(buffer), "a buffer was written after it was given back"


def fuzz_frames(script):
    """The first step's last byte also chooses the transport."""
    choice = script[3] >> 4 if len(script) > 3 else 0
    memory = simulated().MEMORIES[(choice + 1) % 3]
    capacity = 20 if choice & 8 else 100_000
    side, _ = simulated().new_side(MAX_BUFFERED, capacity, memory, max_message_size=MAX_MESSAGE)
    Game(side, side.stream.incoming.extend, lambda *_: side.stream.outgoing.clear()).play(script)


@functools.cache
def other_process():
    """The peer's addresses are taken to be in a process of ours, which ends when this one does."""
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE)


def fuzz_ring(script):
    slots = bulk = 0

    def write(data):
        nonlocal slots, bulk
        slot = raw.SLOTS + 128 * (slots % 256)
        place = slot + 8 if len(data) <= raw.INLINE else raw.BULK + bulk % (256 << 10)
        memory[place : place + len(data)] = data
        slots += 1
        bulk += 0 if len(data) <= raw.INLINE else -(-len(data) // 128) * 128
        store(slot, slots | len(data) << 32)

    def store(offset, value):
        memory[offset : offset + 8] = (value % 2**64).to_bytes(8, "little")

    def poke(where, value):
        """A word of either side's indices, first job or grants, or the size in the next slot."""
        words = [0, raw.SLOTS_READ, raw.BULK_READ, *range(raw.JOB, raw.JOB + 56, 8)]
        words += [*range(raw.NONCE, raw.NONCE + 24, 8), raw.GRANTS, raw.GRANTS + 8, raw.COPYING + 8]
        if where < 128:
            store(words[where % 16] + raw.SIDE * (where >> 4 & 1), value)
        else:
            store(raw.SLOTS + 128 * (slots % 256), slots + 1 | value << 32)

    ours, theirs = socket.socketpair()
    with (
        theirs,
        open(memfd.create(2 * raw.SIDE), "r+b") as file,
        mmap.mmap(file.fileno(), 0) as memory,
    ):
        stream = ShmStream(ours.detach(), file.fileno(), True)
        attach(stream, other_process().pid, True)
        try:
            Game(simulated().driver.Side(stream, MAX_BUFFERED, MAX_MESSAGE), write, poke).play(
                script
            )
        finally:
            stream.close()


def step(kind, *numbers, third=0):
    places = [NUMBERS.index(number) for number in (*numbers, 0, 0, 0, 0)]
    return bytes([kind, places[0] | places[1] << 4, places[2] | places[3] << 4, third])


def call(verb, tag=0, size=0):
    return step(CALL, tag, size, third=verb)


def frame_seeds():
    announced = step(raw.ANNOUNCE, 1, 0, 100, raw.PAID)
    body = step(raw.DATA, 1, 100) + step(raw.END, 1, 1)
    receive, cancel = call(RECEIVE_INTO, 0, 100), call(GIVE_UP, 0, 1)
    in_parts = step(raw.ANNOUNCE, 1, 0, 8, raw.UNPAID, third=2)
    offered = step(raw.ANNOUNCE, 1, 0, 5000, raw.PAID) + step(raw.READ, 1, 1, 8, 5000)
    exposed = step(raw.EXPOSE, 1, 1, 8, 5000)
    return [
        step(raw.EAGER, 0, 8) + step(raw.EAGER, 1, 4, 1, 3, third=3) + call(RECEIVE_PARTS, 1),
        receive + announced + body + cancel + call(TAKE),
        receive + announced + step(raw.DATA, 1, 8) + cancel + step(raw.END, 1, 0),
        call(RECEIVE_PLANNED) + in_parts + step(raw.DATA, 1, 16, 8) + call(PLAN) + call(TICK),
        offered + step(raw.DATA, 1, 5000) + step(raw.END, 1, 1) + step(raw.FLUSH) + step(raw.CLOSE),
        call(SEND, 0, 300_000) + step(raw.REQUEST, 1, 300_000) + step(raw.READ_DONE, 1, 5000),
        call(EXPOSE, 1, 100) + step(raw.PUT, 1, 0, 100) + body + step(raw.GET, 2, 0, 8),
        call(EXPOSE, 1, 100) + step(raw.PUT, 1, 0, 100) + call(REVOKE) + body,
        call(ACCESS, 0, 100) + step(raw.DATA, raw.REPLY | 1, 100) + step(raw.OUTCOME, 1),
        exposed + call(ACCESS, 1, 100) + step(raw.REVOKE) + step(raw.OUTCOME, 1),
        call(RECEIVE) + step(raw.HELD) + step(raw.ANNOUNCE, 1, 0, 8, raw.SOUGHT) + step(raw.SEEK),
        call(FLUSH) + step(raw.FLUSHED, 1) + call(CLOSE) + step(raw.PING, 1) + step(raw.CLOSE, 1),
    ]


def ring_seeds():
    offered = call(SEND, 0, 300_000) + step(raw.REQUEST, 1, 300_000)
    return [*frame_seeds(), offered + step(POKE, 1, third=3), step(POKE, 5000, third=200)]
