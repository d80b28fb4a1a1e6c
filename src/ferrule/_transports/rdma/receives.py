"""Buffers that are posted for a foreign peer's messages, on one queue pair or on a shared queue."""

import contextlib
import mmap

from ferrule._base.errors import TransportUnavailable
from ferrule._runtime.reactor import Reactor, Timer
from ferrule._transports.rdma import sysfs, verbs
from ferrule._transports.rdma.monitor import Monitor

SENT = 1 << 32  # a ticket that is no receive slot
DRAIN_PATIENCE = 1.0  # for a driver that does not report the last receive


class Receives:
    """They come with a protection domain, which their queue pairs have to use.

    A receive's ticket is its slot. Each user closes them once, after its queue pair.
    """

    def __init__(self, device: verbs.Device, depth: int, size: int, *, shared: bool) -> None:
        if shared and not device.max_shared_queues:
            raise TransportUnavailable(f"{device.name} has no shared receive queues")
        if depth > device.max_queue_depth:
            raise TransportUnavailable(
                f"receive_depth is {depth} but {device.name} allows {device.max_queue_depth}"
            )
        self.depth, self.size, self.users = depth, size, 1
        self._buffer = memoryview(mmap.mmap(-1, depth * size))
        with contextlib.ExitStack() as undo:
            self.domain = verbs.Domain(device)
            undo.callback(self.domain.close)
            self._memory = verbs.Memory(self.domain, self._buffer, verbs.LOCAL_WRITE)
            undo.callback(self._memory.close)
            self.queue = verbs.SharedQueue(self.domain, depth) if shared else None
            if self.queue:
                undo.callback(self.queue.close)
                for slot in range(depth):
                    self.post(slot, self.queue)
            self._undo = undo.pop_all()

    def post(self, slot: int, target: verbs.QueuePair | verbs.SharedQueue) -> None:
        target.post_receive(slot, self._memory, slot * self.size, self.size)

    def copy(self, slot: int, length: int) -> bytearray:
        start = slot * self.size
        return bytearray(self._buffer[start : start + length])

    def revoke(self) -> None:
        """Frees the memory, so that a message for a receive that is still posted fails."""
        self._memory.close()
        self._buffer.release()

    def close(self) -> None:
        self.users -= 1
        if not self.users:
            self._undo.close()
            self._buffer.release()


class Drain:
    """Closes a queue pair of a shared queue, and posts again the receives that it had taken.

    An adapter flushes those some time after the pair is halted, and says when it has done so.
    Destroying the pair before that would lose them for all the others.
    """

    def __init__(
        self, reactor: Reactor, monitor: Monitor, pair: verbs.QueuePair, receives: Receives
    ) -> None:
        self._reactor, self._monitor, self._pair, self._receives = reactor, monitor, pair, receives
        # The software devices flush as they halt, and need not report it.
        self._drained = sysfs.is_software(monitor.name)
        self._timer: Timer | None = None
        receives.users += 1
        reactor.resources.add(self)
        monitor.on_last_receive[pair.number] = self._last_receive

    def close(self) -> None:
        self._pair.halt()
        if self._drained:
            self._finish()
        else:
            self._timer = self._reactor.call_later(DRAIN_PATIENCE, self._finish)

    def shutdown(self) -> None:
        """At exit nobody needs the receives."""

    def disown(self) -> None:
        self._pair.disown()

    def _last_receive(self) -> None:
        self._drained = True
        if self._timer:
            self._timer.cancel()
            self._finish()

    def _finish(self) -> None:
        assert self._receives.queue is not None
        del self._monitor.on_last_receive[self._pair.number]
        self._reactor.resources.discard(self)
        with contextlib.suppress(OSError):  # the device has gone
            for ticket, _, _ in self._pair.poll():
                if ticket != SENT:
                    self._receives.post(ticket, self._receives.queue)
        self._pair.close()
        self._receives.close()


class SharedReceives:
    """The process's shared receive queues: one for each device, depth and size."""

    def __init__(self, reactor: Reactor) -> None:
        self._all: dict[tuple[str, int, int], Receives] = {}

    def join(self, device: verbs.Device, depth: int, size: int) -> Receives:
        self._all = {key: receives for key, receives in self._all.items() if receives.users}
        key = device.name, depth, size
        if key in self._all:
            self._all[key].users += 1
        else:
            self._all[key] = Receives(device, depth, size, shared=True)
        return self._all[key]
