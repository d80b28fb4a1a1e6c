"""Computations that move much data between workers, each with its answer from NumPy or pandas."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd


def _matrix(side):
    return np.random.default_rng(1).integers(1000, size=(side, side))


class TransposeSum:
    def __init__(self, side):
        self.data = _matrix(side)

    def source(self):
        return da.from_array(self.data, chunks=len(self.data) // 6, name=False)

    def apply(self, matrix):
        return (matrix + matrix.T).sum(axis=0)

    def check(self, result):
        np.testing.assert_array_equal(result, self.apply(self.data))


class Rechunk:
    def __init__(self, side):
        self.data = _matrix(side)

    def source(self):
        return da.from_array(self.data, chunks=(len(self.data) // 12, -1), name=False)

    def apply(self, matrix):
        return matrix.rechunk((-1, len(self.data) // 12), method="p2p")

    def check(self, result):
        np.testing.assert_array_equal(result, self.data)


class Shuffle:
    def __init__(self, side):
        values = _matrix(side).reshape(4, -1)
        self.data = pd.DataFrame(dict(zip(["key", "a", "b", "c"], values, strict=True)))

    def source(self):
        return dd.from_pandas(self.data, npartitions=12)

    def apply(self, frame):
        shuffled = frame.shuffle("key", shuffle_method="p2p")
        return shuffled.map_partitions(_with_group_size)

    def check(self, result):
        pd.testing.assert_frame_equal(result.sort_index(), _with_group_size(self.data))


def _with_group_size(frame):
    """For a partition, this matches the whole only if the shuffle brought each key together."""
    return frame.assign(size=frame.groupby("key")["a"].transform("size"))


WORKLOADS = {"transpose-sum": TransposeSum, "rechunk": Rechunk, "shuffle": Shuffle}
