"""Which arrays are the same memory, and which share only some of it."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ferrule._base.devices import is_on_device
from ferrule._base.lazy import need

_MAX_PAIRWISE = 32


def identity(array: Any) -> Hashable:
    """Equal for arrays that have the same items at the same addresses, taken in C order."""
    if array.flags.c_contiguous:
        return _address(array), array.itemsize, array.size
    return _address(array), array.itemsize, *_axes(array)


def overlaps_itself(array: Any) -> bool:
    if array.flags.forc:
        return False
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in _axes(array)):
        if stride < reach:
            return stride < array.itemsize or _first_to_collide([array]) is not None
        reach += stride * (size - 1)
    return False


def find_overlap(arrays: Sequence[Any]) -> int | None:
    """The index of one that shares a byte with another. None may be empty or overlap itself."""
    for group in _interleaved(arrays):
        found = _overlap_within([arrays[index] for index in group])
        if found is not None:
            return group[found]
    return None


def _address(array: Any) -> int:
    return int(array.device_address if is_on_device(array) else array.ctypes.data)


def _axes(array: Any) -> list[tuple[int, int]]:
    return [axis for axis in zip(array.strides, array.shape, strict=True) if axis[1] > 1]


def _bounds(array: Any) -> tuple[int, int]:
    start = _address(array)
    if array.flags.forc:
        return start, start + array.nbytes
    reaches = [stride * (size - 1) for stride, size in _axes(array)]
    below, above = sum(min(n, 0) for n in reaches), sum(max(n, 0) for n in reaches)
    return start + below, start + above + array.itemsize


def _interleaved(arrays: Sequence[Any]) -> Iterator[list[int]]:
    """The groups of arrays whose bounds overlap, as those of a matrix's columns do."""
    group: list[int] = []
    reached = 0
    for start, end, index in sorted((*_bounds(each), n) for n, each in enumerate(arrays)):
        if start >= reached:
            if len(group) > 1:
                yield group
            group = []
        group.append(index)
        reached = max(reached, end)
    if len(group) > 1:
        yield group


def _overlap_within(arrays: list[Any]) -> int | None:
    np = need("numpy")
    if len(arrays) <= _MAX_PAIRWISE and not any(map(is_on_device, arrays)):
        pairs = itertools.combinations(range(len(arrays)), 2)
        try:
            shared = (b for a, b in pairs if np.shares_memory(arrays[a], arrays[b], 10_000))
            return next(shared, None)
        except RuntimeError:  # NumPy found it too hard
            pass
    return _first_to_collide(arrays)


def _first_to_collide(arrays: list[Any]) -> int | None:
    """Marks the memory that each covers. It is exact and linear, but takes a byte for each item."""
    np = need("numpy")
    bounds = [_bounds(array) for array in arrays]
    start, end = min(low for low, _ in bounds), max(high for _, high in bounds)
    unit = 0
    for array in arrays:
        strides = (stride for stride, _ in _axes(array))
        unit = math.gcd(unit, _address(array) - start, array.itemsize, *strides)
    marks = np.zeros((end - start) // unit, bool)
    covered = 0
    for index, array in enumerate(arrays):
        axes = [*_axes(array), (unit, array.itemsize // unit)]
        own = np.ndarray(
            [size for _, size in axes],
            bool,
            marks,
            (_address(array) - start) // unit,
            [stride // unit for stride, _ in axes],
        )
        if own.size > marks.size or own.any():
            return index
        own[...] = True
        covered += own.size
    return None if np.count_nonzero(marks) == covered else 0
