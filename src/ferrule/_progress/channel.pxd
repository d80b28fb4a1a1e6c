cimport cython
from libc.stdint cimport uint64_t

from ferrule._progress.patience cimport Backoff, Patience
from ferrule._base.operation cimport Operation, Waiter
from ferrule._protocol.verbs cimport Verbs


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass


cdef class Watcher(Waiter):
    cdef int update(self, Channel channel, int events) except -1
    cdef int forget(self, Channel channel) except -1
    cdef int note_attention(self, Channel channel) except -1
    cdef int note_end(self, Channel channel, error) except -1


@cython.final
cdef class Channel(Verbs):
    cdef Py_ssize_t lockers
    cdef unsigned long holder
    cdef sem_t turnstile
    cdef readonly bint inherited
    cdef readonly object opened
    cdef object call_soon

    cdef Watcher steward
    cdef list watchers
    cdef list sleepers  # of which only the first is a watcher
    cdef Watcher lingerer  # one that nobody waits through just now, until the steward's next tick
    cdef int events
    cdef int keepers  # watchers that stand in for the steward
    cdef bint hot
    cdef int ticks_left  # that the steward lets pass before it takes over
    cdef double closing_since
    cdef double next_check

    cdef void* latest  # the operation of the latest call to wait or receive; only compared
    cdef double check_interval
    cdef Backoff glances
    cdef readonly Patience patience
    cdef object __weakref__

    cdef int attend(self) except -1
    cdef int hand_back(self) except -1
    cdef int drive(self, Operation until, bint woken) except -1
    cdef bint try_drive(self) except -1
    cdef int add_watcher(self, Watcher watcher) except -1
    cdef int remove_watcher(self, Watcher watcher) except -1
    cdef int let_linger(self, Watcher watcher) except -1
    cdef int rearm(self) except -1
    cdef int sweep(self, double now) except -1
    cdef bint locked_here(self) noexcept
    cdef bint favours(self, Operation operation) noexcept
    cdef bint transfers_for(self, Operation operation) noexcept
    cdef bint midway(self) noexcept
    cdef bint waits_in_line(self, Operation operation) except -1
