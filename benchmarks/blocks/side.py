"""What every library's process has: a pool of blocks, and ways to fill, check and time it."""

import ctypes
import time

import numpy as np

POOL = 96 << 20
IDLE, ASKED, COMPUTING = range(3)  # what the owner is doing


class Side:
    """The owner runs `offer` and `admit`; the caller runs `join`, `prepare` and `move`."""

    transports = "shm", "tcp"
    needs = None  # a package

    def __init__(self, transport, native_path, activity):
        self.transport, self.library, self.activity = transport, ctypes.CDLL(native_path), activity
        self.pool = np.zeros(POOL, np.uint8)
        self.base = self.pool.ctypes.data

    def native(self, name, *arguments):
        plain = [a.ctypes.data if isinstance(a, np.ndarray) else int(a) for a in arguments]
        return getattr(self.library, name)(*map(ctypes.c_int64, plain))

    def admit(self):
        pass

    def prepare(self, size):
        """What a program does once for a block size. It is not timed."""

    def timed_move(self, *batch):
        start = time.perf_counter()
        if failure := self.move(*batch):
            raise OSError(f"the batch ended with {failure}")
        return time.perf_counter() - start

    def fill(self, salt):
        self.native("fill", self.pool, POOL // 8, salt)

    def clear(self):
        self.pool[:] = 0

    def count_wrong(self, targets, sources, size, salt):
        origin = np.full(POOL // size, -1, np.int64)
        origin[targets // size] = sources // 8
        return self.native("count_wrong", self.pool, len(origin), size // 8, origin, salt)

    def compute(self):
        """Pure Python with no system call, so the GIL changes hands only on demand."""
        self.activity.value, end = COMPUTING, time.perf_counter() + 60
        while self.activity.value != IDLE and time.perf_counter() < end:
            sum(i * i for i in range(200))
