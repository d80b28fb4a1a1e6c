"""A second process that runs a test's functions, and stays for the next test: starting is slow.

A function travels as its code and the plain values it closes over. Its globals are those of
`serve` below, so it cannot use `assert`, which pytest rewrites: it returns what it saw instead.
"""

import contextlib
import hashlib
import marshal
import os
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
import types
from pathlib import Path

import ferrule
from tests.contract.fronts import open_front, outcome, payload

PATIENCE = 90


def write(pipe, value):
    data = marshal.dumps(value)
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def read(pipe):
    size = int.from_bytes(pipe.read(8), "little")
    return marshal.loads(pipe.read(size)) if size else None


class Remote:
    def __init__(self, front_name, prefix=()):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", __name__, front_name],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.busy = False

    def start(self, function):
        """Its parameters name what it wants of the other process's state, such as `connection`."""
        if self.busy:
            self.result()
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        write(self.process.stdin, (function.__code__, cells))
        self.busy = True
        return self

    def result(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the peer hangs"
        worked, value = read(self.process.stdout) or (False, "the peer died")
        self.busy = False
        assert worked, value
        return value

    def call(self, function):
        return self.start(function).result()

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        with self.process:
            self.process.kill()


def serve(front_name):
    modules = {module.__name__: module for module in (ferrule, hashlib, os, threading, time)}
    names = {**modules, "outcome": outcome, "payload": payload, "__builtins__": __builtins__}
    state = {"front": open_front(front_name)}
    state["state"] = state
    while order := read(sys.stdin.buffer):
        code, cells = order
        function = types.FunctionType(code, names, closure=tuple(map(types.CellType, cells)))
        try:
            value = function(*(state[name] for name in code.co_varnames[: code.co_argcount]))
            write(sys.stdout.buffer, (True, value))
        except Exception:
            write(sys.stdout.buffer, (False, traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1])
