"""The process's connection manager: one event channel, the ids on it, and the open devices.

Get it with `reactor.service(Manager)`. Everything here is for the service thread.
"""

import errno
import functools
import weakref
from typing import Protocol

from ferrule._base.errors import TransportUnavailable
from ferrule._runtime.reactor import READABLE, Reactor, Timer, log
from ferrule._transports.rdma import cm, fork_check, sysfs
from ferrule._transports.rdma.monitor import Monitor
from ferrule._transports.rdma.rdmacm import Cause, Event, PortSpace
from ferrule._transports.rdma.verbs import Device

DEVICE_CHECK_INTERVAL = 2.0


class Owner(Protocol):
    """Whoever holds an id."""

    device_name: str | None

    def handle(self, event: Event, report: cm.Report) -> None: ...

    def end(self, cause: Cause) -> None: ...

    def close(self) -> None: ...

    def disown(self) -> None: ...


class Manager:
    """The channel is open only while there are ids on it."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self.owners: dict[int, Owner] = {}
        self._channel: cm.EventChannel | None = None
        self._devices: weakref.WeakValueDictionary[str, Device] = weakref.WeakValueDictionary()
        self._monitors: dict[str, Monitor] = {}
        self._present: set[str] = set()
        self._device_check: Timer | None = None
        reactor.resources.add(self)
        fork_check.warn_at_first_fork()

    def create_id(self, owner: Owner, port_space: PortSpace) -> cm.Id:
        channel = self._channel or self._open()
        self.reactor.watch(channel.fd, READABLE, self._drain)
        try:
            made = channel.create_id(port_space)
            self.adopt(owner, made)
        finally:
            self._close_if_idle()
        return made

    def adopt(self, owner: Owner, id: cm.Id) -> None:
        self.owners[id.handle] = owner

    def destroy_id(self, id: cm.Id) -> None:
        del self.owners[id.handle]
        id.close()
        self._close_if_idle()

    def note_device(self, name: str) -> None:
        """librdmacm has opened it, perhaps so lately that no check has seen it yet."""
        self._present.add(name)

    def device(self, name: str) -> Device:
        device = self._devices.get(name)
        if device is None:
            device = self._devices[name] = Device(name)
        if name not in self._monitors:
            failed = functools.partial(self._lose_device, name, Cause.DEVICE_FAILED)
            self._monitors[name] = Monitor(self.reactor, device, failed)
        return device

    def monitor(self, name: str) -> Monitor:
        self.device(name)
        return self._monitors[name]

    def close(self, cause: Cause = Cause.CLOSED) -> None:
        """Ends every id. The channel goes with the last, when its user has let go of it."""
        for owner in list(self.owners.values()):
            owner.end(cause)
        while self._monitors:
            self._monitors.popitem()[1].close()

    def shutdown(self) -> None:
        """At exit connections are still closing cleanly, and the kernel frees what is left."""

    def disown(self) -> None:
        for owner in self.owners.values():
            owner.disown()
        for device in self._devices.values():
            device.disown()
        if self._channel:
            self._channel.close()

    def _open(self) -> cm.EventChannel:
        try:
            channel = self._channel = cm.EventChannel()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise TransportUnavailable(
                f"RDMA is not available ({error.strerror}); install ibverbs-providers, and check "
                "that this user may open the files in /dev/infiniband"
            ) from None
        if self._device_check is None:
            self._check_devices()
        return channel

    def _close_if_idle(self) -> None:
        if self._channel and not self.owners:
            self.reactor.unwatch(self._channel.fd)
            self._channel.close()
            self._channel = None

    def _drain(self) -> None:
        while self._channel:
            try:
                report = self._channel.next_report()
            except OSError as error:  # the channel would stay readable for ever
                log.error("cannot read RDMA events: %s", error)
                self.reactor.unwatch(self._channel.fd)
                self.close(Cause.CHANNEL_FAILED)
                return
            if report is None:
                return
            self.dispatch(report)

    def dispatch(self, report: cm.Report) -> None:
        try:
            event = Event(report.event)
        except ValueError:
            log.warning("ignoring the unknown RDMA event %d", report.event)
            return
        owner = self.owners[report.handle]
        if event is Event.DEVICE_REMOVAL and owner.device_name:
            self._forget_device(owner.device_name)
        owner.handle(event, report)

    def _forget_device(self, name: str) -> None:
        self._devices.pop(name, None)  # its name may come back
        if monitor := self._monitors.pop(name, None):
            monitor.close()

    def _lose_device(self, name: str, cause: Cause) -> None:
        self._forget_device(name)
        for owner in list(self.owners.values()):
            if owner.device_name == name:
                owner.end(cause)

    def _close_unused_devices(self) -> None:
        """Opening one is slow, so each lingers until this is called."""
        used = {owner.device_name for owner in self.owners.values()}
        for name, monitor in list(self._monitors.items()):
            if name not in used and not monitor.on_last_receive:
                self._monitors.pop(name).close()

    def _check_devices(self) -> None:
        """Removing a software device waits for every process that ever used it, and the kernel
        tells only those that have an id on it, and only if its modules loaded in a lucky order."""
        self._device_check = self.reactor.call_later(DEVICE_CHECK_INTERVAL, self._check_devices)
        self._close_unused_devices()
        try:
            before, self._present = self._present, sysfs.usable_names()
        except OSError as error:
            log.info("cannot look for removed RDMA devices just now: %s", error)
            return
        if gone := before - self._present:
            for name in gone:
                self._lose_device(name, Cause.DEVICE_REMOVED)
            cm.forget_removed_devices()
