"""Buffers on devices and on the host as one run of bytes, and copies of blocks within that."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

from ferrule._base.gpu.arrays import Device, DeviceArray, copying, np

# From an offset among the host's buffers, the other side of the copy, and whether that is read.
CopyHost = Callable[[int, Any, bool], None]

_MAX_STEP = 4 << 20  # which bounds the device's temporary memory
_MAX_ROWS = 1 << 17  # in one gather, each of which costs several indices on the host


class Blocks:
    """Ranges of a space, which a transfer carries back to back. They have been checked."""

    def __init__(self, places_and_sizes: Any) -> None:
        pairs = np.frombuffer(places_and_sizes, "i8").reshape(-1, 2)
        self._places, self._sizes = pairs[pairs[:, 1] > 0].T
        self._ends = np.cumsum(self._sizes)
        self.size = int(self._sizes.sum())

    @classmethod
    def whole(cls, size: int) -> Self:
        return cls(np.array([0, size], "i8"))

    def within(self, start: int, end: int) -> tuple[Any, Any]:
        """Where those in this range of the transfer start and end in the space."""
        first, last = np.searchsorted(self._ends, [start, end - 1], "right")
        starts = self._places[first : last + 1].copy()
        ends = starts + self._sizes[first : last + 1]
        starts[0] = ends[0] - (self._ends[first] - start)
        ends[-1] -= self._ends[last] - end
        return starts, ends


class Space:
    def __init__(self, on_device: list[tuple[int, DeviceArray]], host_size: int) -> None:
        """Each array comes with the count of bytes in host memory that precede it."""
        self._pieces: list[DeviceArray | int] = []  # an integer is an offset among those bytes
        sizes, taken = [], 0
        for before, array in [*on_device, (host_size, None)]:
            if before > taken:
                self._pieces.append(taken)
                sizes.append(before - taken)
                taken = before
            if array is not None:
                self._pieces.append(array)
                sizes.append(array.nbytes)
        self._ends = np.cumsum(sizes)
        self._starts = self._ends - sizes

    def wait(self) -> None:
        """For the work that had been queued on the caller's streams."""
        for piece in self._pieces:
            if isinstance(piece, DeviceArray):
                piece.wait()

    def copy(
        self, blocks: Blocks, memory: Any, start: int, end: int, inward: bool, copy_host: CopyHost
    ) -> None:
        """Copies a range of the transfer to or from a ring, and waits for that."""
        ring = np.frombuffer(memory, "u1")
        while start < end:
            place = start % len(ring)
            host = ring[place : place + min(end - start, _MAX_STEP)]
            self._copy_chunk(*blocks.within(start, start + len(host)), host, inward, copy_host)
            start += len(host)

    def _copy_chunk(
        self, starts: Any, ends: Any, host: Any, inward: bool, copy_host: CopyHost
    ) -> None:
        pieces, offsets, sizes = self._cut(starts, ends)
        places = np.cumsum(sizes) - sizes
        order = np.argsort(pieces, kind="stable")
        with contextlib.ExitStack() as stack:
            device: Device | None = None
            for runs in np.split(order, np.flatnonzero(np.diff(pieces[order])) + 1):
                piece = self._pieces[pieces[runs[0]]]
                if isinstance(piece, DeviceArray):
                    if piece.device is not device:
                        stack.close()
                        stack.enter_context(copying(device := piece.device))
                    if len(runs) > 1 and piece.flags.c_contiguous:
                        _copy_rows(piece, offsets[runs], sizes[runs], places[runs], host, inward)
                        continue
                for run in runs:
                    offset, part = int(offsets[run]), host[places[run] : places[run] + sizes[run]]
                    if isinstance(piece, DeviceArray):
                        piece.copy(offset, part, inward)
                    else:
                        copy_host(piece + offset, part, inward)

    def _cut(self, starts: Any, ends: Any) -> tuple[Any, Any, Any]:
        """Runs that each lie in one piece: its index, their offset in it, and their size."""
        first = np.searchsorted(self._ends, starts, "right")
        counts = np.searchsorted(self._ends, ends, "left") - first + 1
        pieces = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        starts = np.maximum(np.repeat(starts, counts), self._starts[pieces])
        ends = np.minimum(np.repeat(ends, counts), self._ends[pieces])
        return pieces, starts - self._starts[pieces], ends - starts


def _copy_rows(
    array: DeviceArray, offsets: Any, sizes: Any, places: Any, host: Any, inward: bool
) -> None:
    """One gather or scatter, of the longest rows that all the runs are made of."""
    packed = places[-1] + sizes[-1] - places[0] == sizes.sum()
    host, places = host[places[0] : places[-1] + sizes[-1]], places - places[0]
    width = int(np.gcd.reduce(np.concatenate([offsets, sizes, places])))
    device, box, host = array.device, array.rows(width), host.reshape(-1, width)
    counts = sizes // width
    ends = np.cumsum(counts)
    for start in range(0, ends[-1], _MAX_ROWS):
        numbers = np.arange(start, min(start + _MAX_ROWS, ends[-1]))
        runs = np.searchsorted(ends, numbers, "right")
        within = numbers - (ends[runs] - counts[runs])
        rows = offsets[runs] // width + within
        if packed:
            move = device.scatter if inward else device.gather
            move(box, rows, host[start : start + len(rows)])
        elif inward:
            device.scatter(box, rows, part := host[places[runs] // width + within])
            device.finish()  # before `part` is freed
        else:
            device.gather(box, rows, part := np.empty((len(rows), width), "u1"))
            device.finish()
            host[places[runs] // width + within] = part
