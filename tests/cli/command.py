"""Runs the `ferrule` command as a user would."""

import contextlib
import json
import os
import subprocess
import sys

# A shell's background jobs ignore SIGINT, and their children would inherit that.
COMMAND = ["env", "--default-signal=INT", sys.executable, "-m", "ferrule"]
QUICKLY = ["--duration", "0.01"]


def environment(**variables):
    return os.environ | variables


def run(*words, **variables):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=100
    )


def report(*words, **settings):
    done = run(*words, "--json", **settings)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def failure(status, *words, **settings):
    """The one line of a command that must fail."""
    done = run(*words, **settings)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    return line


@contextlib.contextmanager
def started(*words, variables=None, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    command = [*COMMAND, *map(str, words)]
    with subprocess.Popen(command, env=environment(**variables or {}), text=True, **streams) as it:
        try:
            yield it
        finally:
            it.kill()


@contextlib.contextmanager
def serving(*words, address="127.0.0.1:0", **variables):
    """A process with `.address`, and `.event()` for its next line."""
    with started("serve", address, "--json", *words, variables=variables) as server:
        server.event = lambda: json.loads(server.stdout.readline())
        server.address = server.event()["address"]
        yield server
