cimport cython


cdef struct Backoff:
    int misses
    int skips


@cython.final
cdef class Patience:
    cdef double spin
    cdef double stretch  # what the last sleep would justify, if that is more than `spin`
    cdef double gave_up_on  # when the wait that is asleep began, or 0
    cdef int late_hits  # since a sleep was last timed
    cdef Backoff backoff

    cpdef double allowance(self) noexcept
    cpdef void note_hit(self, double seconds) noexcept
    cpdef void note_giving_up(self, double idle_since, double now) noexcept
    cpdef void note_woken(self, double now) noexcept


cdef inline bint worth_trying(Backoff* backoff) noexcept:
    if backoff.skips:
        backoff.skips -= 1
        return False
    return True


cdef inline void note_outcome(Backoff* backoff, bint hit) noexcept:
    """Polling that keeps missing is tried less and less, down to once in 128 waits."""
    if hit:
        backoff.misses = 0
    else:
        backoff.misses = min(backoff.misses + 1, 9)
        backoff.skips = (1 << backoff.misses >> 2) - (backoff.misses > 1)
