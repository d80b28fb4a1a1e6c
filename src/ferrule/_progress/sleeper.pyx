"""How a thread sleeps.

Threads that sleep on one channel form a queue. Only the first watches the link, and it drives the
channel for all, so a message wakes the same few threads however many wait. A thread that sleeps on
several channels watches them for itself, since the lock of one could hold up the queue of another.
"""

cimport cython
from libc.stdlib cimport calloc, free
from posix.time cimport timespec
from posix.unistd cimport getpid

from ferrule._base.native cimport monotonic
from ferrule._base.system cimport POLLIN, ppoll

import threading

# A signal that comes just before the sleep, or to another thread, does not interrupt it.
cdef double MAIN_THREAD_NAP = 0.05
cdef double NAP = 60.0
cdef double NAP_WITHOUT_BELL = 0.02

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

        It leaves the queue before it returns, since a signal handler may then run for any time.
        """
        cdef pollfd* fds = <pollfd*>calloc(len(channels) + 1, sizeof(pollfd))
        cdef Operation operation
        cdef Channel channel
        cdef Channel shared = channels[0] if len(channels) == 1 and self.bell.fd >= 0 else None
        cdef Py_ssize_t index
        if fds == NULL:
            raise MemoryError
        deadline = min(deadline, monotonic() + self.nap)
        self.woken = False
        try:
            try:
                for operation in operations:
                    operation.add_waiter(self)
                if shared is None or self.join_queue(shared, fds, deadline):
                    for channel in channels:
                        channel.add_watcher(self)
                    for index, channel in enumerate(channels):
                        fds[index + 1] = pollfd(channel.link.fd, channel.events, 0)
                    self.doze(fds, len(channels) + 1, deadline)
            finally:
                for operation in operations:
                    operation.remove_waiter(self)
                for channel in channels:
                    channel.remove_watcher(self)
            for index, channel in enumerate(channels):
                channel.patience.note_woken(monotonic())
                channel.drive(operations[0] if len(operations) == 1 else None,
                              fds[index + 1].revents != 0)
        finally:
            free(fds)
            self.woken = True  # in case a finalizer slept in the middle of another sleep
            if shared is not None:
                self.leave_queue(shared)
        return 0

    cdef bint doze(self, pollfd* fds, Py_ssize_t count, double deadline) noexcept:
        """Returns false if a signal cut it short."""
        cdef double seconds = 0 if self.woken else max(0.0, deadline - monotonic())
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
        self.asleep = False
        return ready >= 0

    cdef bint join_queue(self, Channel channel, pollfd* fds, double deadline) except -1:
        """Sleeps while others are ahead. Returns whether it is first, and has still to sleep."""
        channel.sleepers.append(self)
        if channel.sleepers[0] is self or channel.inherited:
            return True
        return self.doze(fds, 1, deadline) and not self.woken and channel.sleepers[0] is self

    cdef int leave_queue(self, Channel channel) except -1:
        cdef bint first
        if self in channel.sleepers:
            first = channel.sleepers[0] is self
            channel.sleepers.remove(self)
            if first and channel.sleepers and not channel.inherited:
                (<Sleeper>channel.sleepers[0]).rouse(False)
        return 0


cdef Sleeper this_thread():
    cdef Sleeper sleeper = getattr(threads, "sleeper", None)
    if sleeper is None or sleeper.pid != getpid() or sleeper.bell.fd < 0:
        sleeper = threads.sleeper = Sleeper()
    return sleeper
