"""Drives the channels that an event loop's tasks are waiting on, and wakes those tasks."""

cimport cython

from ferrule._engine.channel cimport Channel
from ferrule._engine.poller cimport Poller
from ferrule._engine.share cimport note_driver, take_ticket
from ferrule._protocol.native cimport monotonic
from ferrule._protocol.operation cimport Operation, Waiter

cdef double STRETCH = 100e-6


cdef int resolve(future) except -1:
    if not future.done():
        future.set_result(take_ticket())
    return 0


@cython.final
cdef class Driver(Poller):
    cdef dict waits  # how many there are on each channel
    cdef list due  # futures, which only the loop's own thread may resolve
    cdef bint dispatching

    def __init__(self):
        self.waits, self.due = {}, []

    cdef int serve(self, Channel channel, bint woken) except -1:
        """A turn ends with the first message that it hands over, but more tasks may be waiting."""
        cdef Py_ssize_t others = self.waits.get(channel, 0) - 1
        cdef double deadline = monotonic() + STRETCH
        if channel.inherited:
            return 0
        channel.attend()
        channel.drive(None, woken)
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
    """Resolves a future when one of the operations ends, from when it is made until `end`."""

    cdef Driver driver
    cdef object future
    cdef list operations
    cdef list channels

    def __init__(self, Driver driver, future, list operations, list channels):
        cdef Operation operation
        cdef Channel channel
        self.driver, self.future, self.operations, self.channels = driver, future, operations, []
        try:
            for channel in channels:
                waits = driver.waits[channel] = driver.waits.get(channel, 0) + 1
                channel.keepers += 1
                self.channels.append(channel)
                if waits == 1:
                    channel.add_watcher(driver)
            for operation in operations:
                operation.add_waiter(self)
        except BaseException:
            self.end()
            raise

    cdef int wake(self, Operation operation) except -1:
        self.driver.due.append(self.future)
        if self.driver.dispatching:
            return 0
        if operation.channel is not None:
            return self.driver.ring()
        self.driver.bell.ring_after_turn()
        return 0

    def expire(self):
        resolve(self.future)

    def end(self):
        cdef Operation operation
        cdef Channel channel
        for operation in self.operations:
            operation.remove_waiter(self)
        for channel in self.channels:
            channel.keepers -= 1
            self.driver.waits[channel] -= 1
            if not self.driver.waits[channel]:
                del self.driver.waits[channel]
                channel.remove_watcher(self.driver)
            if len(self.channels) == 1:
                channel.attend()
            else:
                channel.hand_back()
        self.operations = self.channels = []
