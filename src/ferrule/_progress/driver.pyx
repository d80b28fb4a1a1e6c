"""Drives the channels that an event loop's tasks are waiting on, and wakes those tasks."""

cimport cython
from libc.math cimport INFINITY

from ferrule._progress.channel cimport Channel
from ferrule._progress.poller cimport Poller
from ferrule._progress.share cimport begin_share, note_driver, others_ready, take_ticket
from ferrule._base.native cimport monotonic
from ferrule._base.operation cimport Operation, Waiter

import asyncio
import weakref

from ferrule._progress.steward import Steward
from ferrule._runtime.reactor import get_reactor

cdef double STRETCH = 100e-6

cdef dict drivers = {}  # by a weak reference to the loop


cdef Driver driver_for(loop):
    cdef Driver driver = drivers.get(weakref.ref(loop))
    return start_driver(loop) if driver is None or driver.fd < 0 else driver


def start_driver(loop):
    for reference in list(drivers):  # a copy in one step, since other threads add theirs
        if (other := reference()) is not None and other.is_closed():
            drivers.pop(reference, None)
    reactor = get_reactor()
    driver = drivers[weakref.ref(loop, forget_loop)] = Driver()
    loop.add_reader(driver.fd, driver.dispatch)
    reactor.call_soon(reactor.own, driver)
    reactor.call_soon(lambda: reactor.service(Steward).back_up(driver))
    return driver


def forget_loop(reference):
    drivers.pop(reference, None)


cpdef int resolve(future) except -1:
    if not future.done():
        future.set_result(take_ticket())
    return 0


@cython.final
cdef class Driver(Poller):
    def __init__(self):
        self.waits, self.due = {}, []

    cdef int serve(self, Channel channel, bint woken) except -1:
        """A turn ends with the first message that it hands over, but more tasks may be waiting."""
        cdef Py_ssize_t others = self.waits.get(channel, 0) - 1
        cdef double deadline = monotonic() + STRETCH if others > 0 else 0
        if channel.inherited:
            return 0
        if channel.lingerer is self:  # no task came back for it
            return channel.remove_watcher(self)
        channel.attend()
        channel.drive(None, woken)
        if channel.midway() and not channel.inbox.handed_over and channel in self.ready:
            del self.ready[channel]  # in a slow loop, the next dispatch is far off
            channel.drive(None, False)
        while others > 0 and channel.inbox.handed_over and monotonic() < deadline:
            channel.drive(None, False)
            others -= 1
        return 0

    def dispatch(self):
        note_driver(self.fd)
        self.dispatching = True
        try:
            self.serve_all()
        finally:
            self.dispatching = False
        due, self.due = self.due, []
        for future in due:
            resolve(future)


@cython.final
cdef class Vigil(Waiter):
    """Resolves a future when one of the operations ends, from `begin` until `end`."""

    cdef int begin(self, list operations, list channels, double limit) except -1:
        cdef Operation operation
        cdef Channel channel
        self.operations, self.channels = operations, []
        loop = asyncio.get_running_loop()
        self.driver, self.future = driver_for(loop), loop.create_future()
        for channel in channels:
            waits = self.driver.waits[channel] = self.driver.waits.get(channel, 0) + 1
            channel.keepers += 1
            self.channels.append(channel)
            if channel.lingerer is self.driver:
                channel.lingerer = None
            elif waits == 1:
                channel.add_watcher(self.driver)
        for operation in operations:
            operation.add_waiter(self)
        if limit < INFINITY:
            self.timer = loop.call_later(limit, resolve, self.future)
        return 0

    cdef int wake(self, Operation operation) except -1:
        self.driver.due.append(self.future)
        if self.driver.dispatching:
            return 0
        if operation.channel is not None:
            return self.driver.ring()
        self.driver.bell.ring_after_turn()
        return 0

    cdef void resume(self, unsigned ticket) noexcept:
        """While other tasks are ready this one cannot poll, so it will soon sleep again."""
        begin_share(ticket)
        self.lingers = others_ready()

    cdef int end(self) except -1:
        cdef Operation operation
        cdef Channel channel
        for operation in self.operations:
            operation.remove_waiter(self)
        for channel in self.channels:
            channel.keepers -= 1
            # Only now, since the way through the loop is most of what a task's wake-up costs.
            channel.patience.note_woken(monotonic())
            if waits := self.driver.waits.pop(channel) - 1:
                self.driver.waits[channel] = waits
            elif self.lingers:
                channel.let_linger(self.driver)
            else:
                channel.remove_watcher(self.driver)
            if len(self.channels) == 1:
                channel.attend()
            else:
                channel.hand_back()
        if self.timer is not None:
            self.timer.cancel()
        return 0
