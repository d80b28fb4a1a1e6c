"""Builds and drives the programs that put an unmodified libuct at the far end of a test.

FERRULE_UCX_PREFIX names another installation of UCX to build them against.
"""

import functools
import hashlib
import os
import queue
import subprocess
import threading
from pathlib import Path

import pytest

WAIT = 30
SOURCES = Path(__file__).parent
BUILT = SOURCES.parents[1] / "build" / "peers"


@functools.cache
def build(name):
    """The path of uct_peer or uct_cm_peer. Skips the test if UCX's headers are absent."""
    flags = []
    if prefix := os.environ.get("FERRULE_UCX_PREFIX"):
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    source = SOURCES / f"{name}.c"
    digest = hashlib.sha256(source.read_bytes() + repr(flags).encode()).hexdigest()[:12]
    program = BUILT / f"{name}-{digest}"
    if not program.exists():
        probe = ["cc", *flags, "-E", "-include", "uct/api/uct.h", "-x", "c", os.devnull]
        if subprocess.run(probe, capture_output=True).returncode:
            pytest.skip("needs the Debian package libucx-dev")
        BUILT.mkdir(parents=True, exist_ok=True)
        draft = program.with_suffix(f".{os.getpid()}")
        command = ["cc", "-O2", "-Wall", "-Wextra", *flags, source, "-o", draft, "-luct", "-lucs"]
        subprocess.run(command, check=True)
        draft.rename(program)
    return program


def to_hex(data):
    return data.hex() or "-"


def from_hex(word):
    return b"" if word == "-" else bytes.fromhex(word)


class Program:
    """A child whose lines of output are waited for, each kind in its own queue."""

    def __init__(self, name, *arguments, environment=None):
        self.process = subprocess.Popen(
            [build(name), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "UCX_LOG_FILE": "stderr", **(environment or {})},
        )
        self._lines = {kind: queue.Queue() for kind in ("am", "failed", None)}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            words = line.split()
            self._lines.get(words[0], self._lines[None]).put(words)
        for lines in self._lines.values():
            lines.put(["the program ended"])

    def expect(self, kind):
        """The rest of the next line, which must start with `kind`."""
        words = self._lines.get(kind, self._lines[None]).get(timeout=WAIT)
        assert words[0] == kind, words
        return words[1:]

    def unread(self, kind):
        return [words for words in list(self._lines[kind].queue) if words[0] == kind]

    def wait(self):
        """Ends its input, and returns its exit status."""
        self.process.stdin.close()
        status = self.process.wait(WAIT)
        self._reader.join(WAIT)
        return status

    def kill(self):
        self.process.kill()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.stdout.close()


class Transport(Program):
    """uct_peer.c, whose header lists the commands."""

    def __init__(self, **environment):
        super().__init__("uct_peer", 110, environment=environment)
        self.version, device, iface, *_ = self.expect("ready")
        self.addresses = from_hex(device), from_hex(iface)
        self.port = int(iface, 16)

    def start(self, *words):
        line = " ".join(to_hex(word) if isinstance(word, bytes) else str(word) for word in words)
        print(line, file=self.process.stdin, flush=True)

    def do(self, *words):
        self.start(*words)
        return self.expect("ok")

    def next_message(self):
        id, data = self.expect("am")
        return int(id), from_hex(data)


class Manager(Program):
    """uct_cm_peer.c. `component` is tcp or rdmacm, and `mode` is accept, reject or connect."""

    def __init__(self, component, mode, host, port, text, seconds=100):
        super().__init__("uct_cm_peer", component, mode, host, port, text, seconds)
        self.version, limit = self.expect("ready")
        self.max_private_data = int(limit)
        self.port = port if mode == "connect" else int(self.expect("listening")[0])
