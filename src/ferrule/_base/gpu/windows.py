"""Host memory that stands in for one leg of a collective, whose arrays are on a device."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

from ferrule._base.gpu.arrays import DeviceArray, np, reporting
from ferrule._base.gpu.spaces import Blocks, CopyHost, Space


class Side:
    """A call's `data` or `out`. `rows` has where each row starts, and the last ends."""

    def __init__(
        self,
        on_device: list[tuple[int, DeviceArray]],
        rows: list[int],
        span: int,
        copy_host: CopyHost,
    ) -> None:
        self.on_device, self.size, self._copy_host = on_device, rows[-1], copy_host
        self._rows, self._span = rows, span
        self.space = Space(on_device, self.size - sum(array.nbytes for _, array in on_device))
        self.window_size = min(span, self.size) if len(rows) == 2 else span * (len(rows) - 1)

    def parts(self, leg: int, window: Any) -> Iterator[tuple[int, Any]]:
        """Where each row's share of this leg starts, and its place in the window."""
        for row, (first, end) in enumerate(itertools.pairwise(self._rows)):
            if (start := first + leg * self._span) < end:
                yield start, window[row * self._span :][: min(self._span, end - start)]

    def copy(self, start: int, host: Any, inward: bool) -> None:
        blocks = Blocks(np.array([start, len(host)], "i8"))
        self.space.copy(blocks, host, 0, len(host), inward, self._copy_host)

    def runs_into(self, other: "Side") -> bool:
        """Whether writing one leg of this could change a later leg of the other."""
        theirs = list(other._extents())
        return any(
            max(low, start) < min(high, end) and (origin is None or origin != other_origin)
            for low, high, origin in self._extents()
            for start, end, other_origin in theirs
        )

    def _extents(self) -> Iterator[tuple[int, int, int | None]]:
        """Ranges of the device's addresses, and if one is in order, where its row would begin."""
        passed = 0
        for before, array in self.on_device:
            start, address = before + passed, array.device_address
            passed += array.nbytes
            if not array.flags.c_contiguous:
                reach = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
                low, high = sum(min(0, far) for far in reach), sum(max(0, far) for far in reach)
                yield address + low, address + high + array.itemsize, None
                continue
            for first, end in itertools.pairwise(self._rows):
                low, high = max(first - start, 0), min(end - start, array.nbytes)
                if low < high:
                    yield address + low, address + high, address + first - start


class Windows:
    """They take memory only from the first turn to the last, so a call that waits costs none."""

    def __init__(
        self, data: Side, out: Side, legs: int, reads: bool, writes: bool, entangled: bool
    ) -> None:
        self._sides = [data, out]
        self._legs, self._reads, self._writes, self._entangled = legs, reads, writes, entangled
        self._memory: list[Any] = []
        self._snapshot: Any = None  # of `data`, if writing `out` could spoil it
        self._stored = 0  # legs
        self.lock = threading.RLock()  # held for a turn
        self.closed = False

    def wait(self) -> None:
        """For the work that had been queued on the caller's streams."""
        for side in self._sides:
            side.space.wait()

    def turn(self, leg: int) -> list[Any]:
        """Stores the leg before and loads this one. Returns both windows, or none at the end."""
        data, out = self._sides
        if leg == 0:
            self._allocate(data, out)
        memory = self._memory
        if self._writes and self._stored < leg:
            for start, part in out.parts(leg - 1, memory[1]):
                out.copy(start, part, True)
            self._stored = leg
        if leg == self._legs:
            self._memory, self._snapshot = [], None
            return []
        for start, part in data.parts(leg, memory[0]) if self._reads else ():
            if self._snapshot is None:
                data.copy(start, part, False)
            else:
                part[:] = self._snapshot[start : start + len(part)]
        return memory

    def close(self) -> None:
        """Waits for a turn that is under way. Afterwards the arrays are not touched again."""
        with self.lock:
            self.closed = True
            self._sides, self._memory, self._snapshot = [], [], None

    def _allocate(self, data: Side, out: Side) -> None:
        device = (data.on_device or out.on_device)[0][1].device
        with reporting(device):
            first = np.frombuffer(device.pin(data.window_size or 1), "u1")
            second = first if out is data else np.frombuffer(device.pin(out.window_size or 1), "u1")
        self._memory = [first, second]
        if self._entangled:
            self._snapshot = np.empty(data.size, "u1")
            data.copy(0, self._snapshot, False)
