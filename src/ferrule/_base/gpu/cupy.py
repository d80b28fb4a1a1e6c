"""CuPy's arrays."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ferrule._base.gpu.arrays import DeviceArray, np, reporting
from ferrule._base.lazy import need

cupy = need("cupy")


class Device:
    def __init__(self, number: int) -> None:
        self.name, self._number = f"cuda:{number}", number

    @functools.cached_property
    def _stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def mark(self) -> Any:
        with cupy.cuda.Device(self._number):
            event = cupy.cuda.Event(block=True, disable_timing=True)
            event.record(cupy.cuda.get_current_stream())
        return event

    def pin(self, size: int) -> Any:
        """CuPy keeps what is freed, so this is slow only the first time."""
        with cupy.cuda.Device(self._number):
            return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), "u1", size)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        with cupy.cuda.Device(self._number), self._stream:
            yield

    def finish(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def transpose(self, box: Any, axes: tuple[int, ...]) -> Any:
        return box.transpose(axes)

    # The pool reuses a temporary array's memory only on the same stream, so after its copy.

    def download(self, box: Any, host: Any) -> None:
        packed, stream = cupy.ascontiguousarray(box), cupy.cuda.get_current_stream()
        packed.data.copy_to_host_async(host.ctypes.data, host.nbytes, stream)

    def upload(self, box: Any, host: Any) -> None:
        if box.flags.c_contiguous:
            stream = cupy.cuda.get_current_stream()
            box.data.copy_from_host_async(host.ctypes.data, host.nbytes, stream)
        else:
            box[...] = self._uploaded(host)

    def gather(self, box: Any, rows: Any, host: Any) -> None:
        self.download(box[cupy.asarray(rows)], host)

    def scatter(self, box: Any, rows: Any, host: Any) -> None:
        box[cupy.asarray(rows)] = self._uploaded(host)

    def _uploaded(self, host: Any) -> Any:
        packed = cupy.empty(host.shape, "u1")
        self.upload(packed, host)
        return packed


device_for = functools.cache(Device)


def take(value: Any) -> DeviceArray:
    device = device_for(value.device.id)
    with reporting(device):
        return DeviceArray(
            device,
            value[..., None].view("u1") if value.size else None,
            device.mark(),
            address=value.data.ptr,
            shape=value.shape,
            strides=value.strides,
            dtype=value.dtype,
        )
