"""Host memory that stands in for arrays on a device, for the length of one collective."""

import threading
from typing import Any

from ferrule._base import tensors
from ferrule._base.gpu.arrays import DeviceArray, copying
from ferrule._base.lazy import need


class Mirrors:
    def __init__(self) -> None:
        self._written: list[tuple[DeviceArray, Any]] = []
        self._lock = threading.Lock()

    def add(self, value: Any, *, reads: bool, writes: bool) -> Any:
        array = tensors.device_array_of(value, writable=writes)
        host = array.to_host() if reads else need("numpy").empty(array.shape, array.dtype)
        host = host.reshape(-1).view("u1")
        if writes and array.nbytes:
            tensors.note_written(value)
            self._written.append((array, host))
        return host

    def write_back(self) -> None:
        """Once, however many threads ask. None of them returns before it is done."""
        with self._lock:
            while self._written:
                array, host = self._written[-1]
                array.wait()
                with copying(array.device):
                    array.copy(0, host, True)
                self._written.pop()

    def forget(self) -> None:
        self._written = []
