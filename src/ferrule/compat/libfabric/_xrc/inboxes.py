"""A connection's shared receive queue, whose number has to outlast the connection.

A peer is not told of a close, and its sends name only that number. An adapter may give it to the
next queue at once, and the next connection would then get them. So a queue is kept for as long as
the target queue pair through which its peer sent.
"""

import contextlib

from ferrule._runtime.reactor import Reactor, Timer
from ferrule._transports.rdma import verbs, xrc
from ferrule._transports.rdma.receives import Receives
from ferrule.compat.libfabric._xrc import sharing

# With this many behind it a target takes no more connections, so that it ends with its last one.
MAX_KEPT = 64
SWEEP_INTERVAL = 1.0


class Inbox:
    target = 0  # once the peer may know of the queue

    def __init__(self, reactor: Reactor, device: verbs.Device, depth: int, size: int) -> None:
        self._reactor, self.device_name = reactor, device.name
        with contextlib.ExitStack() as undo:
            self.domain = sharing.open_domain(device)
            undo.callback(self.domain.close)
            self.receives = Receives(device, depth, size, shared=False)
            undo.callback(self.receives.close)
            self.queue = xrc.ReceiveQueue(self.receives.domain, self.domain, depth)
            undo.callback(self.queue.close)
            for slot in range(depth):
                self.receives.post(slot, self.queue)
            self.free = undo.pop_all().close

    def open_target(self, number: int = 0) -> xrc.TargetPair:
        return xrc.TargetPair(self.receives.domain, self.domain, number)

    def is_reachable(self) -> bool:
        """Another process may be what holds the target, so only the device can tell."""
        try:
            self.open_target(self.target).close()
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self.target and self.is_reachable():
            self.receives.revoke()
            self._reactor.service(ClosedInboxes).keep(self)
        else:
            self.free()


class ClosedInboxes:
    """Get it with `reactor.service`."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._by_target: dict[tuple[str, int], list[Inbox]] = {}
        self._timer: Timer | None = None
        reactor.resources.add(self)

    def keep(self, inbox: Inbox) -> None:
        self._by_target.setdefault((inbox.device_name, inbox.target), []).append(inbox)
        self._timer = self._timer or self._reactor.call_later(SWEEP_INTERVAL, self._sweep)

    def is_worn(self, device_name: str, target: int) -> bool:
        return len(self._by_target.get((device_name, target), ())) >= MAX_KEPT

    def shutdown(self) -> None:
        """The kernel frees them."""

    def disown(self) -> None:
        for inboxes in self._by_target.values():
            for inbox in inboxes:
                inbox.queue.disown()

    def _sweep(self) -> None:
        self._timer = None
        for key, inboxes in list(self._by_target.items()):
            if not inboxes[0].is_reachable():
                for inbox in self._by_target.pop(key):
                    inbox.free()
        if self._by_target:
            self._timer = self._reactor.call_later(SWEEP_INTERVAL, self._sweep)
