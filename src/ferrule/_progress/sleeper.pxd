cimport cython

from ferrule._progress.channel cimport Channel, Watcher
from ferrule._base.operation cimport Operation
from ferrule._base.system cimport pollfd
from ferrule._runtime.bell cimport Bell


@cython.final
cdef class Sleeper(Watcher):
    cdef Bell bell
    cdef int pid
    cdef bint asleep
    cdef bint woken
    cdef double nap

    cdef int sleep(self, list operations, list channels, double deadline) except -1
    cdef bint doze(self, pollfd* fds, Py_ssize_t count, double deadline) noexcept
    cdef bint join_queue(self, Channel channel, pollfd* fds, double deadline) except -1
    cdef int leave_queue(self, Channel channel) except -1
    cdef void rouse(self, bint after_turn) noexcept


cdef Sleeper this_thread()
