"""Two sessions joined by fake links. The core has no clock, so the test decides every step."""

import fcntl
import functools
import hashlib
import importlib
import subprocess
import sys
from pathlib import Path

from ferrule._protocol.verbs import Verbs

ROOT = Path(__file__).parents[2]
BUILD = """
from Cython.Build import cythonize
from setuptools import Extension, setup
extension = Extension("fake_link", [{source!r}], extra_compile_args=["-O0"])
setup(ext_modules=cythonize([extension], include_path=[{include!r}], build_dir="c", quiet=True))
"""


@functools.cache
def fakes():
    """Compiled on first use, since a link's methods are C."""
    source = Path(__file__).with_name("fake_link.pyx")
    inputs = [source, *sorted(ROOT.glob("src/ferrule/_protocol/*.pxd"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + sys.version.encode())
    folder = ROOT / "build" / f"fake-link-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        if not any(folder.glob("*.so")):
            script = BUILD.format(source=str(source), include=str(ROOT / "src"))
            command = [sys.executable, "-c", script, "-q", "build_ext", "--inplace"]
            subprocess.run(command, cwd=folder, check=True)
    sys.path.append(str(folder))
    return importlib.import_module("fake_link")


def new_session(window=1 << 20, capacity=1 << 30, min_loan=0, limit=1 << 30, registers=False):
    link = fakes().FakeLink(capacity, min_loan, registers)
    return Verbs(link, "the peer", limit, window, limit, window)


class Pair:
    def __init__(self, **settings):
        self.sides = self.a, self.b = new_session(**settings), new_session(**settings)
        self.a.link.peer, self.b.link.peer = self.b.link, self.a.link

    def carry(self, side, count):
        """Moves up to `count` of the bytes that this side has written, or has lent."""
        link = side.link
        moved = link.outgoing[:count]
        del link.outgoing[:count]
        link.peer.incoming += moved
        link.peer.fetchable = count
        link.peer.hung_up = link.closed and not link.outgoing
        return len(moved)

    def settle(self):
        """Runs until both would sleep. A side that would sleep gets no turn, as in the engine."""
        for _ in range(100_000):
            moved = sum(self.carry(side, 1 << 30) for side in self.sides)
            awake = [side for side in self.sides if not fakes().would_sleep(side)]
            if not (moved or awake):
                return
            for side in awake:
                side.progress()
        raise AssertionError("the sessions never come to rest")
