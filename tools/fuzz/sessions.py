"""Drives a real session and link with a script of four-byte steps: the peer's, and our own calls.

Steps are short, and their numbers come from a table of edge cases, so that a mutation is likely
to give a frame that gets past the first check.
"""

import contextlib
import functools
import mmap
import socket
import subprocess

import ferrule
from ferrule._protocol.verbs import Verbs
from ferrule._transports.shm import memfd
from ferrule._transports.shm.link import ShmLink
from ferrule._transports.tcp import TcpLink
from tests.faults import by_hand as raw
from tests.faults.by_hand import frame

MAX_MESSAGE, MAX_BUFFERED = 1 << 20, 1 << 17
NUMBERS = [0, 1, 2, 3, 4, 8, 16, 100, 5000, 70_000, 300_000, 1 << 20, 1 << 32, 1 << 63, -128, -1]
NUMBERS = [number % 2**64 for number in NUMBERS]
KEY = bytes(16)
ARGUMENTS = {raw.START: 1, raw.REPLY: 1, raw.OUTCOME: 1, raw.OFFER: 2, raw.LOAN: 2}
KEYED = {raw.GET: 2, raw.PUT: 2, raw.EXPOSE: 3, raw.REVOKE: 0, raw.REVOKED: 0}
RAW_BYTES, CALL, POKE = 25, 23, 24
FILLING = b"\xee"


class Game:
    def __init__(self, link, write, poke):
        self.session = Verbs(link, "peer", MAX_MESSAGE, MAX_BUFFERED, MAX_MESSAGE, MAX_BUFFERED)
        self.write, self.poke, self.calls, self.given_back = write, poke, [], []

    def play(self, script):
        while len(script) >= 4 and not self.session.over:
            (kind, first, second, third), script = script[:4], script[4:]
            lazy, kind = kind >> 7, kind & 31
            numbers = [NUMBERS[n] for n in (first & 15, first >> 4, second & 15, second >> 4)]
            if kind == RAW_BYTES:
                self.write(script[:first])
                script = script[first:]
            elif kind == CALL:
                with contextlib.suppress(ferrule.Error):
                    self.call(third % 12, numbers[0] % 3, min(numbers[1], 300_000))
            elif kind == POKE:
                self.poke(third, numbers[0] + second)
            else:
                self.write(self.frame(kind, numbers, third % 4 - 1))
            if not lazy:
                self.session.progress()
        self.finish()

    def frame(self, kind, numbers, parts):
        word, *rest = numbers
        if kind in KEYED:
            return frame(kind, word, 0, 0, *rest[: KEYED[kind]])
        if kind == raw.DATA:
            return frame(kind, body=word.to_bytes(8, "little").ljust(5000)[: rest[0]])
        if kind == raw.MESSAGE:
            sizes = rest[1 : 1 + max(parts, 0)]
            return frame(kind, word, *sizes, body=bytes(min(rest[0], 5000)), parts=parts)
        parts = parts if kind == raw.OFFER else -1
        return frame(kind, word, *rest[: ARGUMENTS.get(kind, 0)], parts=parts)

    def call(self, verb, tag, size):
        session, buffer = self.session, bytearray(size)
        starts = [
            lambda: session.irecv(tag, size == 8),
            lambda: session.irecv_into(buffer, tag, size == 100),
            lambda: session.irecv_parts(tag),
            lambda: session.probe(tag or None),
            lambda: session.isend(buffer, tag),
            lambda: session.isend_parts([b"head", buffer], tag),
            lambda: session.access_memory(KEY, buffer, 0, tag == 1),
            session.flush,
            session.close,
        ]
        if verb < len(starts):
            self.calls.append((starts[verb](), buffer))
        elif verb == len(starts) and not hasattr(self, "region"):
            self.region = session.expose(buffer, tag == 1, KEY)
            self.calls.append((self.region, buffer))
        elif self.calls:
            self.give_up(*self.calls.pop(-tag % len(self.calls)))

    def give_up(self, operation, buffer):
        if not operation.cancel():
            with contextlib.suppress(ferrule.Error):
                operation.result()
        buffer[:] = FILLING * (len(buffer) + 1)  # which raises if it is still held
        self.given_back.append(buffer)

    def finish(self):
        self.session.progress()
        assert 0 <= self.session.counts()["bytes_buffered"] <= MAX_BUFFERED
        self.session.abort()
        while self.calls:
            self.give_up(*self.calls.pop(0))
        for buffer in self.given_back:
            assert buffer == FILLING * len(buffer), "a buffer was written after it was given back"


def fuzz_frames(script):
    def write(data):
        with contextlib.suppress(BlockingIOError):
            theirs.send(data)

    def read(*_):
        with contextlib.suppress(BlockingIOError):
            theirs.recv(1 << 18)

    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with theirs:
        Game(TcpLink(ours.detach(), 20), write, read).play(script)


@functools.cache
def lender():
    """Loans name addresses in a process of ours, which ends when this one does."""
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
        """Any word of either side's indices and jobs, or the size in the next slot."""
        words = [0, raw.SLOTS_READ, raw.BULK_READ, *range(raw.JOB, raw.JOB + 40, 8)]
        if where < 128:
            store(words[where % 8] + raw.SIDE * (where >> 3 & 1), value)
        else:
            store(raw.SLOTS + 128 * (slots % 256), slots + 1 | value << 32)

    ours, theirs = socket.socketpair()
    with (
        theirs,
        open(memfd.create(2 * raw.SIDE), "r+b") as file,
        mmap.mmap(file.fileno(), 0) as memory,
    ):
        link = ShmLink(ours.detach(), file.fileno(), True, lender().pid, False, None)
        Game(link, write, poke).play(script)


def step(kind, *numbers, third=0):
    places = [NUMBERS.index(number) for number in (*numbers, 0, 0, 0, 0)]
    return bytes([kind, places[0] | places[1] << 4, places[2] | places[3] << 4, third])


def frame_seeds():
    offered = step(raw.OFFER, 0, 1, 100) + step(raw.START, 1, 1)
    body = step(raw.DATA, 0, 100) + step(raw.COMMIT)
    receive, cancel = step(CALL, 0, 100, third=1), step(CALL, third=11)
    return [
        step(raw.MESSAGE, 0, 8) + step(raw.MESSAGE, 1, 4, 1, 3, third=3) + step(CALL, 1, third=2),
        receive + offered + body + cancel,
        receive + offered + step(raw.DATA, 0, 8) + cancel + step(raw.WITHDRAW, 1),
        step(raw.OFFER, 0, 1, 8, third=2) + step(raw.START, 1, 1) + step(raw.DATA, 8, 16),
        offered + step(raw.LOAN, 100, 8) + body + step(raw.FLUSH, 1) + step(raw.CLOSE),
        step(CALL, 0, 300_000, third=4) + step(raw.WANT, 1) + step(raw.RETURN, 5000) + cancel,
        step(CALL, 1, 100, third=9) + step(raw.PUT, 1, 0, 100) + body + step(raw.GET, 2, 0, 8),
        step(CALL, 0, 100, third=6) + step(raw.REPLY, 1, 1) + body,
        step(CALL, 1, 100, third=6) + step(raw.OUTCOME, 1) + step(raw.EXPOSE) + step(raw.REVOKE),
        step(CALL, third=7) + step(raw.FLUSHED, 1) + step(CALL, third=8) + step(raw.CLOSE, 1),
    ]


def ring_seeds():
    lent = step(CALL, 0, 300_000, third=4) + step(raw.WANT, 1)
    return [*frame_seeds(), lent + step(POKE, 1, third=3), step(POKE, 5000, third=200)]
