"""The queue of calls for the service thread.

It is compiled so that adding a call is one step, which neither Ctrl-C nor a fork can split:
channels add to it under their locks, and finalizers at any moment.
"""

from libc.stdint cimport uint64_t
from posix.unistd cimport write

from collections import deque


cdef class Calls:
    cdef readonly object queue
    cdef public int bell  # an eventfd, or -1 in a forked child
    cdef public bint asleep

    def __init__(self, int bell):
        self.queue = deque()
        self.bell = bell

    def add(self, function, *args):
        cdef uint64_t one = 1
        if self.bell < 0:
            return
        self.queue.append((function, args))
        if self.asleep:
            self.asleep = False
            write(self.bell, &one, sizeof(one))
