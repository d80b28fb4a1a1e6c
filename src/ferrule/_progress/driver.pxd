cimport cython

from ferrule._progress.poller cimport Poller
from ferrule._base.operation cimport Waiter


@cython.final
cdef class Driver(Poller):
    cdef dict waits  # how many there are on each channel
    cdef list due  # futures, which only the loop's own thread may resolve
    cdef bint dispatching


@cython.final
cdef class Vigil(Waiter):
    cdef Driver driver
    cdef object future
    cdef object timer
    cdef list operations
    cdef list channels
    cdef bint lingers

    cdef int begin(self, list operations, list channels, double limit) except -1
    cdef void resume(self, unsigned ticket) noexcept
    cdef int end(self) except -1
