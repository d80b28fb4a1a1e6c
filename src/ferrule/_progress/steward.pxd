cimport cython

from ferrule._progress.poller cimport Poller


@cython.final
cdef class Steward(Poller):
    cdef object reactor
    cdef object call_soon
    cdef object log
    cdef readonly set members
    cdef list hot
    cdef unsigned shares_seen  # at the last tick
    cdef int ticker
    cdef double wound_at
    cdef long period  # of the ticker, or 0
    cdef long calm_ticks
    cdef bint sweeping
    cdef double served_at, busy_since, paused
    cdef dict loops

    cdef void set_period(self, long nanoseconds) noexcept
