import time

import numpy as np

RING = 2 << 20
LARGE = 2 * RING + RING // 3 + 5  # goes round the ring, and ends within a chunk
LITTLE_CREDIT = {"max_buffered": 1 << 20}  # so that a large message waits for its receive


def noise(shape, dtype="u1", seed=0):
    return np.random.default_rng(seed).integers(1, 120, shape, dtype="u1").astype(dtype)


def same(one, other):
    return one.shape == other.shape and one.dtype == other.dtype and np.array_equal(one, other)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
