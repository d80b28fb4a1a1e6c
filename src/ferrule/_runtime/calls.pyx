"""The queue of calls for the service thread, and that thread's sleep.

It is compiled so that adding a call is one step, which neither Ctrl-C nor a fork can split:
finalizers add to it at any moment.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EINTR, errno
from libc.math cimport ceil

from ferrule._base.completion cimport ASLEEP, AWAKE, Waker, open_waker, wake
from ferrule._base.descriptors cimport close_descriptor, generation
from ferrule._base.epoll cimport (
    BATCH, EPOLL_CTL_ADD, EPOLLET, EPOLLIN, control, epoll_event, epoll_wait,
)
from ferrule._base.native cimport compare_and_swap, exchange

from collections import deque


cdef extern from * nogil:
    """
    static __thread unsigned serves_generation;
    """
    unsigned serves_generation


cpdef bint on_service_thread() noexcept:
    return serves_generation == generation


cdef class Calls:
    cdef readonly object queue
    cdef Waker waker
    cdef int epoll

    def __init__(self, int epoll):
        self.queue, self.epoll = deque(), epoll
        open_waker(&self.waker)
        # By its edges, so that it never has to be read.
        if self.waker.event.fd < 0 or control(
            epoll, EPOLL_CTL_ADD, self.waker.event.fd, EPOLLIN | EPOLLET, self.waker.event.fd
        ):
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        close_descriptor(&self.waker.event)

    def add(self, function, *args):
        """In a forked child, calls are dropped."""
        if self.waker.event.generation == generation:
            self.queue.append((function, args))
            wake(&self.waker)

    def hand_over(self, function, *args):
        """For a caller that goes on to wait, and so can spare the GIL."""
        if self.waker.event.generation == generation:
            self.queue.append((function, args))
            with nogil:
                wake(&self.waker)

    def sleep(self, double seconds):
        """Until a call is queued or descriptors are ready, which it returns."""
        global serves_generation
        cdef epoll_event events[BATCH]
        cdef int count, index, milliseconds = <int>ceil(min(max(seconds, 0), 3600) * 1000)
        serves_generation = generation
        exchange(&self.waker.state, AWAKE)
        if self.queue or not compare_and_swap(&self.waker.state, AWAKE, ASLEEP):
            milliseconds = 0
        with nogil:
            count = epoll_wait(self.epoll, events, BATCH, milliseconds)
            if count < 0 and errno == EINTR:
                count = 0
            exchange(&self.waker.state, AWAKE)
        if count < 0:
            PyErr_SetFromErrno(OSError)
        return [events[index].data.fd for index in range(count)]
