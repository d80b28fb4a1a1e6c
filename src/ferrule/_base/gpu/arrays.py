"""An array on a device. It has no buffer, so its address cannot reach a copy on the host."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from ferrule._base.errors import Error
from ferrule._base.lazy import need

np = need("numpy")

RING_SIZE = 16 << 20
_DESCRIPTION_ROOM = 256 << 10  # in a ring, for the first part of an array or a tree


class Device(Protocol):
    """One GPU, by way of one library. `box` is that library's array of bytes, and `host` is a
    contiguous NumPy one. Copies are queued within `copying`, and have landed after `finish`.
    """

    name: str

    def pin(self, size: int) -> Any: ...
    def copying(self) -> contextlib.AbstractContextManager[object]: ...
    def finish(self) -> None: ...
    def transpose(self, box: Any, axes: tuple[int, ...]) -> Any: ...
    def download(self, box: Any, host: Any) -> None: ...
    def upload(self, box: Any, host: Any) -> None: ...
    def gather(self, box: Any, rows: Any, host: Any) -> None: ...
    def scatter(self, box: Any, rows: Any, host: Any) -> None: ...


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    forc: bool


@contextlib.contextmanager
def reporting(device: Device) -> Iterator[None]:
    try:
        yield
    except (Error, TypeError):  # ferrule's own refusals
        raise
    except Exception as error:
        raise Error(f"a copy on {device.name} failed: {type(error).__name__}: {error}") from None


@contextlib.contextmanager
def copying(device: Device) -> Iterator[None]:
    """Leaves no copy in flight, however it ends."""
    with reporting(device), device.copying():
        try:
            yield
        finally:
            device.finish()


class DeviceArray:
    """`box` has the array's axes, and a last one for the bytes of an item. `event` follows the
    work that was queued when the array was taken. The other attributes are as in NumPy.
    """

    is_cuda = True  # so that whatever needs host memory refuses it

    def __init__(
        self,
        device: Device,
        box: Any,
        event: Any,
        *,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: Any,
        dtype_name: str | None = None,
    ) -> None:
        self.device, self.event, self.device_address = device, event, address
        self.shape, self.strides = shape, strides
        self.dtype, self.dtype_name = np.dtype(dtype), dtype_name
        self.itemsize: int = self.dtype.itemsize
        self.size = math.prod(shape)
        self.nbytes = self.size * self.itemsize
        in_c, in_f = self._is_packed(-1), self._is_packed(1)
        self.flags = Flags(in_c, in_f, in_c or in_f)
        self.ring: Any = None
        self._box, self._transposed = box, False

    @property
    def T(self) -> "DeviceArray":
        """Calls no device code, since the service thread may ask for it."""
        other = copy.copy(self)
        other.shape, other.strides = self.shape[::-1], self.strides[::-1]
        other.flags = Flags(self.flags.f_contiguous, self.flags.c_contiguous, self.flags.forc)
        other._transposed = not self._transposed
        return other

    def ring_for(self, size: int) -> Any:
        """Pinned memory for a transfer of this size."""
        return self.new_ring(size) if self.ring is None else self.ring

    def new_ring(self, size: int) -> Any:
        with reporting(self.device):
            return self.device.pin(min(size, RING_SIZE))

    def wait(self) -> None:
        with reporting(self.device):
            self.event.synchronize()

    def rows(self, size: int) -> Any:
        """A contiguous array as rows of so many bytes, without what is left over."""
        return self._in_order()[: self.nbytes - self.nbytes % size].reshape(-1, size)

    def copy(self, start: int, host: Any, inward: bool) -> None:
        """Queues a copy of its bytes in C order, from `start` on."""
        move = self.device.upload if inward else self.device.download
        for box in _boxes(self._in_order(), start, start + len(host)):
            size = math.prod(box.shape)
            move(box, host[:size].reshape(tuple(box.shape)))
            host = host[size:]

    def to_host(self) -> Any:
        host = np.empty(self.nbytes, "u1")
        if self.nbytes:
            self.wait()
            with copying(self.device):
                self.copy(0, host, False)
        return host.view(self.dtype).reshape(self.shape)

    def _in_order(self) -> Any:
        box, last = self._box, len(self.shape)
        if self._transposed:
            box = self.device.transpose(box, (*reversed(range(last)), last))
        return box.reshape(-1) if self.flags.c_contiguous else box

    def _is_packed(self, direction: int) -> bool:
        expected = self.itemsize
        for length, stride in zip(self.shape[::direction], self.strides[::direction], strict=True):
            if length != 1 and stride != expected:
                return not self.size
            expected *= length
        return True


def reserve_ring(targets: list[DeviceArray], size: int) -> None:
    ring = targets[0].ring_for(size + _DESCRIPTION_ROOM)
    for target in targets:
        target.ring = ring


def _boxes(box: Any, start: int, end: int) -> Iterator[Any]:
    """Slices that together hold this range of its bytes: at most two for each axis."""
    row = math.prod(box.shape[1:])
    first, last = -(-start // row), end // row  # the whole rows
    if first > last:
        yield from _boxes(box[last], start - last * row, end - last * row)
        return
    if start % row:
        yield from _boxes(box[first - 1], start % row, row)
    if first < last:
        yield box[first:last]
    if end % row:
        yield from _boxes(box[last], 0, end % row)
