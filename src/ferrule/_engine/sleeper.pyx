"""How a thread sleeps.

Threads that sleep on one channel form a queue. Only the first watches the link, and it drives the
channel for all, so a message wakes the same few threads however many wait.
"""

cimport cython
from libc.stdlib cimport calloc, free
from posix.time cimport timespec
from posix.unistd cimport getpid

from ferrule._protocol.native cimport monotonic
from ferrule._protocol.system cimport POLLIN, ppoll

import threading

# A signal that comes just before the sleep, or to another thread, does not interrupt it.
cdef double MAIN_THREAD_NAP = 0.05
cdef double NAP = 60.0
cdef double NAP_WITHOUT_BELL = 0.001

cdef object threads = threading.local()


@cython.final
cdef class Sleeper(Watcher):
    """One for each thread."""

    def __cinit__(self):
        self.bell = Bell()
        self.pid = getpid()
        self.nap = MAIN_THREAD_NAP if threading.get_native_id() == self.pid else NAP
        if self.bell.fd < 0:
            self.nap = NAP_WITHOUT_BELL

    cdef int wake(self, Operation operation) except -1:
        self.woken = True
        self.rouse(operation is not None and operation.channel is None)
        return 0

    cdef int update(self, Channel channel, int events) except -1:
        if self.asleep or not events:
            self.wake(None)
        return 0

    cdef void rouse(self, bint after_turn) noexcept:
        if self.asleep:
            self.asleep = False
            if after_turn:
                self.bell.ring_after_turn()
            else:
                self.bell.ring()

    cdef int sleep(self, list operations, list channels, double deadline) except -1:
        """Until an operation ends, a channel has work, a signal comes or the deadline passes.

        It leaves the queues before it returns, since a signal handler may then run for any time.
        """
        cdef pollfd* fds = <pollfd*>calloc(len(channels) + 1, sizeof(pollfd))
        cdef Operation operation
        cdef Channel channel
        cdef Py_ssize_t index
        if fds == NULL:
            raise MemoryError
        deadline = min(deadline, monotonic() + self.nap)
        self.woken = False
        try:
            try:
                for operation in operations:
                    operation.add_waiter(self)
                for channel in channels:
                    channel.sleepers.append(self)
                self.watch(channels, fds + 1)
                while self.doze(fds, len(channels) + 1, deadline):
                    self.watch(channels, fds + 1)
            finally:
                for operation in operations:
                    operation.remove_waiter(self)
                for channel in channels:
                    channel.remove_watcher(self)
            for index, channel in enumerate(channels):
                channel.drive(operations[0] if len(operations) == 1 else None,
                              fds[index + 1].revents != 0)
        finally:
            free(fds)
            self.woken = True  # in case a finalizer slept in the middle of another sleep
            for channel in channels:
                self.leave_queue(channel)
        return 0

    cdef int watch(self, list channels, pollfd* fds) except -1:
        cdef Channel channel
        cdef Py_ssize_t index
        self.promoted = False
        for channel in channels:
            if channel.inherited or (channel.sleepers[0] is self and self not in channel.watchers):
                channel.add_watcher(self)
        # Only now, since the events may have changed while we waited for a lock.
        for index, channel in enumerate(channels):
            fds[index] = pollfd(-1, channel.events, 0)
            if self in channel.watchers:
                fds[index].fd = channel.link.fd
        return 0

    cdef bint doze(self, pollfd* fds, Py_ssize_t count, double deadline) noexcept:
        """Returns whether it woke only because it has another link to watch."""
        cdef double seconds = 0 if self.woken or self.promoted else max(0.0, deadline - monotonic())
        cdef timespec timeout
        cdef int ready
        timeout.tv_sec = <long>seconds
        timeout.tv_nsec = <long>((seconds - <long>seconds) * 1e9)
        fds[0] = pollfd(self.bell.fd, POLLIN, 0)
        self.asleep = True
        with nogil:
            ready = ppoll(fds, count, &timeout, NULL)
        if fds[0].revents:
            self.bell.hush()
            ready -= 1
        self.asleep = False
        return self.promoted and not self.woken and ready == 0

    cdef int leave_queue(self, Channel channel) except -1:
        cdef Sleeper heir
        cdef bint first
        if self in channel.sleepers:
            first = channel.sleepers[0] is self
            channel.sleepers.remove(self)
            if first and channel.sleepers and not channel.inherited:
                heir = channel.sleepers[0]
                heir.promoted = True
                heir.rouse(False)
        return 0


cdef Sleeper this_thread():
    cdef Sleeper sleeper = getattr(threads, "sleeper", None)
    if sleeper is None or sleeper.pid != getpid() or sleeper.bell.fd < 0:
        sleeper = threads.sleeper = Sleeper()
    return sleeper
