"""Learns how long the waits on one channel should poll.

Where a wake-up outlasts `spin`, each side would fall asleep while the other is waking, for good.
Such a wait is two wake-ups long, and polling would halve it. So after a short sleep the next poll
may last two thirds of that wait. That is too short for a peer that is merely slow to answer.
"""

cimport cython

cdef double STRETCH = 2.0 / 3
cdef double LONGEST = 20  # times `spin`; polling that took so long was no better than sleeping
cdef double MOST_STRETCHED = 0.05  # seconds; no host wakes so slowly
cdef int MOST_LATE_HITS = 256  # outlasts the peer's backoff


@cython.final
cdef class Patience:
    def __init__(self, double spin):
        self.spin = spin

    cpdef double allowance(self) noexcept:
        """For one wait."""
        return max(self.spin, self.stretch) if worth_trying(&self.backoff) else 0

    cpdef void note_hit(self, double seconds) noexcept:
        if seconds >= LONGEST * self.spin:
            note_outcome(&self.backoff, False)
        elif self.stretch and seconds > self.spin and self.late_hits < MOST_LATE_HITS:
            # Messages that come at random hit less often than they miss, and so back off.
            self.backoff.misses = max(0, self.backoff.misses - 1)
            self.late_hits += 1
        else:
            note_outcome(&self.backoff, True)
            self.stretch = 0

    cpdef void note_giving_up(self, double idle_since, double now) noexcept:
        """A poll that something else cut short is no miss."""
        self.gave_up_on = idle_since
        if now - idle_since > self.spin:
            note_outcome(&self.backoff, False)

    cpdef void note_woken(self, double now) noexcept:
        cdef double stretch = STRETCH * (now - self.gave_up_on)
        cdef double longest = min(LONGEST * self.spin, MOST_STRETCHED)
        if self.gave_up_on:
            self.stretch = stretch if self.spin < stretch < longest else 0
            self.gave_up_on, self.late_hits = 0, 0
