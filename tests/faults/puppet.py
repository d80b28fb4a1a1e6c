"""A real process that runs the functions a test sends it. They keep their state in `my`."""

import os
import pickle
import select
import signal
import subprocess
import sys
import traceback
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 60


class Puppet:
    """`wrapper` is a command to run it under, which must end by executing it."""

    def __init__(self, *wrapper):
        self.process = subprocess.Popen(
            [*map(str, wrapper), sys.executable, "-m", "tests.faults.puppet"],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self.process.pid

    def start(self, function, *args):
        """Has it call `function(my, *args)`."""
        import cloudpickle

        module = sys.modules[function.__module__]
        if module.__name__.rpartition(".")[2].startswith("test_"):
            cloudpickle.register_pickle_by_value(module)  # importing it would load pytest
        self.process.stdin.write(cloudpickle.dumps((function, args)))
        self.process.stdin.flush()

    def result(self, timeout=PATIENCE):
        poller = select.poll()
        poller.register(self.process.stdout, select.POLLIN)
        assert poller.poll(1000 * timeout), "the other process hangs"
        value, failure = pickle.load(self.process.stdout)
        assert not failure, f"in the other process:\n{failure}"
        return value

    def call(self, function, *args):
        self.start(function, *args)
        return self.result()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()

    def exit(self):
        """Lets its main thread return, and gives its status."""
        self.process.stdin.close()
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.kill()


def serve():
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, args = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(my, *args), None
        except Exception:
            outcome = None, traceback.format_exc()
        results.write(pickle.dumps(outcome))
        results.flush()


if __name__ == "__main__":
    my = types.SimpleNamespace()
    serve()
