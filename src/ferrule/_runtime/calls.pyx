"""The queue of calls for the service thread, and that thread's sleep.

It is compiled so that adding a call is one step, which neither Ctrl-C nor a fork can split:
channels add to it under their locks, and finalizers at any moment.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EINTR, errno
from libc.math cimport ceil

from ferrule._base.native cimport monotonic
from ferrule._base.system cimport POLLIN, poll, pollfd, sched_yield
from ferrule._runtime.bell cimport Bell, ring_postponed
from ferrule._runtime.epoll cimport (
    BATCH, EPOLL_CTL_ADD, EPOLLET, EPOLLIN, control, epoll_event, epoll_wait,
)

from collections import deque

cdef double MAX_LINGER = 200e-6


cdef class Calls:
    cdef readonly object queue
    cdef Bell bell
    cdef int epoll
    cdef bint asleep
    cdef bint crowded  # this turn has several descriptors to serve

    def __init__(self, int epoll):
        self.queue, self.epoll = deque(), epoll
        self.bell = Bell()
        # By its edges, so that it never has to be read.
        if self.bell.fd < 0 or control(epoll, EPOLL_CTL_ADD, self.bell.fd, EPOLLIN | EPOLLET):
            PyErr_SetFromErrno(OSError)

    def add(self, function, *args):
        if self.enqueue(function, args):
            self.bell.ring()

    def hand_over(self, function, *args):
        """For a caller that goes on to wait, and so can spare the GIL."""
        if self.enqueue(function, args):
            with nogil:
                self.bell.ring()

    cdef bint enqueue(self, function, tuple args) except -1:
        """Returns whether it falls to the caller to wake the service thread."""
        cdef bint asleep
        if self.bell.fd < 0:
            return False
        self.queue.append((function, args))
        asleep, self.asleep = self.asleep, False
        return asleep

    def idle(self):
        return self.asleep and not self.queue

    def sleep(self, double seconds):
        """Until a call is queued or descriptors are ready, which it returns."""
        cdef epoll_event events[BATCH]
        cdef int count, index
        cdef int milliseconds = 0 if self.queue else <int>ceil(min(max(seconds, 0), 3600) * 1000)
        self.asleep = True
        with nogil:
            ring_postponed()
            count = epoll_wait(self.epoll, events, BATCH, milliseconds)
        if count < 0 and errno != EINTR:
            PyErr_SetFromErrno(OSError)
        self.asleep, self.crowded = False, count > 1
        return [events[index].data.fd for index in range(count)]

    def linger(self, int fd, double seconds):
        """Polls `fd` while the service thread has nothing else to do. Returns whether it is ready.

        It is for input that is known to be on its way, which may come sooner than a thread wakes.
        """
        cdef pollfd[2] fds = [pollfd(fd, POLLIN, 0), pollfd(self.epoll, POLLIN, 0)]
        cdef double deadline = monotonic() + min(seconds, MAX_LINGER)
        if poll(fds, 2, 0) or self.queue or self.crowded or not seconds:
            return fds[0].revents != 0
        self.asleep = True
        with nogil:
            ring_postponed()
            while not poll(fds, 2, 0) and monotonic() < deadline:
                sched_yield()
        self.asleep = False
        return fds[0].revents != 0

    def close(self):
        """Calls are dropped from now on."""
        self.bell.close()
