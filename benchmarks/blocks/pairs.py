"""The two processes of one library, and one checked measurement between them."""

import ctypes
import multiprocessing
import os
import signal
import time

from benchmarks.blocks.libraries import PEERS
from benchmarks.blocks.side import ASKED, IDLE

SPAWN = multiprocessing.get_context("spawn")
PR_SET_PDEATHSIG = 1
PATIENCE = 60


class Failed(Exception):
    pass


def work(pipe, name, verbose, *arguments):
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # which acts even when stopped
    if not verbose:
        for fd in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    side = PEERS[name](*arguments)
    while True:
        method, values = pipe.recv()
        try:
            pipe.send((True, getattr(side, method)(*values)))
        except Exception as error:
            pipe.send((False, f"{type(error).__name__}: {error}"))


class Worker:
    def __init__(self, *arguments):
        self.pipe, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=work, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, method, *values):
        try:
            self.pipe.send((method, values))
        except OSError:
            raise self.ended() from None
        return self

    def answer(self, timeout=PATIENCE):
        if not self.pipe.poll(timeout):
            raise Failed(f"no answer in {timeout:g} s")
        try:
            worked, value = self.pipe.recv()
        except (EOFError, OSError):
            raise self.ended() from None
        if not worked:
            raise Failed(value)
        return value

    def ended(self):
        self.process.join(5)
        return Failed(f"the process ended with {self.process.exitcode}")


class Pair:
    """It is stopped between measurements, since NIXL polls and would take a core from the rest."""

    def __init__(self, name, transport, native_path, verbose):
        self.activity, self.joined, self.size, self.salt = SPAWN.RawValue("i"), False, None, 0
        arguments = name, verbose, transport, native_path, self.activity
        self.owner, self.caller = Worker(*arguments), Worker(*arguments)

    def signal(self, number):
        for worker in self.owner, self.caller:
            if worker.process.is_alive():
                os.kill(worker.process.pid, number)

    def join(self):
        self.caller.ask("join", self.owner.ask("offer").answer())
        self.owner.ask("admit").answer()
        self.caller.answer()
        self.joined = True

    def measure(self, writing, offsets, at, size, *, busy, limit):
        """Returns the seconds taken to describe the batch and move it."""
        self.signal(signal.SIGCONT)
        if not self.joined:
            self.join()
        if size != self.size:
            self.caller.ask("prepare", size).answer()
        self.size, self.salt = size, self.salt + (1 << 32)
        source, target = (self.caller, self.owner) if writing else (self.owner, self.caller)
        for worker in source.ask("fill", self.salt), target.ask("clear"):
            worker.answer()

        if busy:
            self.start_computing()
        seconds = self.caller.ask("timed_move", writing, offsets, at, size).answer(limit)
        if busy:
            self.activity.value = IDLE
            self.owner.answer()

        ends = (offsets, at) if writing else (at, offsets)
        if wrong := target.ask("count_wrong", *ends, size, self.salt).answer():
            raise Failed(f"{wrong} blocks are wrong")
        self.signal(signal.SIGSTOP)
        return seconds

    def start_computing(self):
        self.activity.value, end = ASKED, time.monotonic() + PATIENCE
        self.owner.ask("compute")
        while self.activity.value == ASKED:
            if time.monotonic() > end:
                raise Failed("the owner did not start to compute")
            time.sleep(0.001)
