"""Protection domains: one for a device that has memory windows, and otherwise one for each pair.

In a shared domain any peer could use a registration's own key. So only a blank page, which probes
read, has remote rights there. Get this with `reactor.service(Domains)`, on the service thread.
"""

import functools
import mmap
import threading
from collections.abc import Callable

from ferrule._base import registry
from ferrule._base.operation import Operation
from ferrule._runtime.reactor import Reactor, Timer
from ferrule._transports.rdma import sysfs, verbs
from ferrule._transports.rdma.manager import DEVICE_CHECK_INTERVAL
from ferrule._transports.rdma.pins import Pins


def can_share(domain: verbs.Domain) -> bool:
    """On iWARP the target of a read needs remote rights."""
    return not domain.device.iwarp and domain.has_windows()


class Registrar:
    """Keeps `pins` up to date with what the application registers."""

    def __init__(self, pins: Pins, domains: "Domains") -> None:
        self.pins, self._domains = pins, domains
        self._waiters: list[Operation[None]] = []
        registry.add_device(self)
        self._caught_up = registry.is_empty()
        if not self._caught_up:  # which can take seconds
            threading.Thread(target=self._catch_up, name="ferrule-register", daemon=True).start()

    def hold(self, buffers: object) -> object:
        held = self.pins.hold(buffers)
        self._domains.reactor.call_soon(self._domains.announce)
        return held

    def caught_up(self) -> Operation[None]:
        waiter: Operation[None] = Operation()
        self._waiters.append(waiter)
        if self._caught_up:
            self._tell_waiters()
        return waiter

    def _catch_up(self) -> None:
        try:
            registry.catch_up(self)
        finally:
            self._domains.reactor.call_soon(self._tell_waiters)

    def _tell_waiters(self) -> None:
        self._caught_up = True
        while self._waiters:
            self._waiters.pop().succeed(None)


class Lease:
    """One queue pair's use of a domain."""

    def __init__(
        self,
        domain: verbs.Domain,
        registrar: Registrar,
        blank_page: verbs.Memory | None,  # if the domain is shared
        close: Callable[[], None],
    ) -> None:
        self.domain, self.registrar, self.blank_page = domain, registrar, blank_page
        self._close: Callable[[], None] | None = close

    def close(self) -> None:
        close, self._close = self._close, None
        if close is not None:
            del self.domain, self.registrar, self.blank_page  # which would keep the device open
            close()


class _Shared:
    def __init__(self, domain: verbs.Domain, domains: "Domains") -> None:
        self.domain = domain
        self.blank_page = verbs.Memory(domain, mmap.mmap(-1, mmap.PAGESIZE), verbs.REMOTE_READ)
        # Soft-RoCE checks an access against the bounds of the registration, not of the window.
        self.registrar = Registrar(Pins(domain, sysfs.is_software(domain.device.name)), domains)
        self.users = 0
        self.timer: Timer | None = None


class Domains:
    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self.on_register: set[Callable[[], object]] = set()
        self._shared: dict[verbs.Device, _Shared] = {}

    @functools.cached_property
    def _unshared(self) -> Registrar:
        return Registrar(Pins(None), self)

    def lease(self, device: verbs.Device) -> Lease:
        if (shared := self._shared.get(device)) is None:
            domain = verbs.Domain(device)
            if not can_share(domain):
                return Lease(domain, self._unshared, None, domain.close)
            shared = self._shared[device] = _Shared(domain, self)
        shared.users += 1
        release = functools.partial(self._release, device)
        return Lease(shared.domain, shared.registrar, shared.blank_page, release)

    def _release(self, device: verbs.Device) -> None:
        self._shared[device].users -= 1
        self._close_if_idle(device)

    def _close_if_idle(self, device: verbs.Device) -> None:
        """It outlives its connections while memory is registered, unless the device has gone."""
        shared = self._shared[device]
        if shared.timer is not None:
            shared.timer.cancel()
        if shared.users:
            return
        if not registry.is_empty() and sysfs.is_usable(device.name):
            again = functools.partial(self._close_if_idle, device)
            shared.timer = self.reactor.call_later(DEVICE_CHECK_INTERVAL, again)
            return
        del self._shared[device]
        registry.remove_device(shared.registrar)
        shared.blank_page.close()  # the domain goes with its last pin

    def announce(self) -> None:
        for call in list(self.on_register):
            call()
