"""The buffers that the application has registered, and the devices that want to know of them."""

import os
import threading
import weakref
from typing import Protocol

from ferrule._base.buffers import hold_all
from ferrule._base.options import Buffer


class Device(Protocol):
    def hold(self, buffers: object) -> object:
        """Registers them for as long as the result lives. Slow, and for any thread."""


class Registration:
    """Its buffers stay in place, registered with every device, until it is closed or dropped."""

    def __init__(self, buffers: Buffer) -> None:
        self._buffers: object = hold_all(buffers)
        self._holds: dict[Device, object] = {}
        self._lock = threading.RLock()
        self._reference = weakref.ref(self, _references.discard)
        _references.add(self._reference)  # first, so that a new device is missed by neither
        for device in _devices.copy():
            self.add_to(device)

    def add_to(self, device: Device) -> None:
        with self._lock:
            if self._buffers is not None and device not in self._holds:
                self._holds[device] = device.hold(self._buffers)
            if self._buffers is None or device not in _devices:  # it went meanwhile
                self._holds.pop(device, None)

    def close(self) -> None:
        with self._lock:
            _references.discard(self._reference)
            self._buffers = None
            self._holds.clear()


_references: set[weakref.ref[Registration]] = set()
_devices: set[Device] = set()


def is_empty() -> bool:
    return not _references


def add_device(device: Device) -> None:
    """It learns of registrations from now on. `catch_up` gives it the earlier ones."""
    _devices.add(device)


def catch_up(device: Device) -> None:
    for registration in _registrations():
        registration.add_to(device)


def remove_device(device: Device) -> None:
    _devices.discard(device)
    for registration in _registrations():
        registration._holds.pop(device, None)


def _registrations() -> list[Registration]:
    return [found for reference in _references.copy() if (found := reference()) is not None]


def _after_fork_in_child() -> None:
    _devices.clear()
    for registration in _registrations():
        registration._lock = threading.RLock()
        registration._holds.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
