"""How long a thread polls before it sleeps, and how it shares its core meanwhile.

Polling that keeps missing is tried less and less. But if waking takes longer than `spin`, both
peers would sleep on every message. Such a wait is two wake-ups long, and polling would halve it.
So after a short sleep the next poll may last two thirds of that wait, which is too short for a
peer that is merely slow to answer.

Yielding is cheap beside a peer that yields too. Beside something that computes, each message would
wait out a time slice. So while long yields recur the core counts as crowded, and polls keep it.
The same goes for the GIL.

Nothing here reads a clock.
"""

cimport cython

cdef double STRETCH = 2.0 / 3
cdef double LONGEST = 20  # times `spin`; polling that took so long was no better than sleeping
cdef double MAX_STRETCH = 0.05  # seconds; no host wakes so slowly
cdef int MAX_LATE_HITS = 256  # outlasts the peer's backoff

cdef double IDLE_YIELD = 1.5e-6  # a yield that takes longer has run something else
cdef double YIELD_INTERVAL = 5e-6
cdef double TIME_SLICE = 1e-3
cdef int RECURRENCE = 16  # yields
cdef double CROWDED_FOR = 10e-3
cdef double MAX_KEPT = 250e-6  # idle; or two threads that poll long would crowd each other


cdef double spin_time(SpinPolicy* policy, double spin) noexcept nogil:
    """For one wait."""
    if policy.skips:
        policy.skips -= 1
        return 0
    return max(spin, min(policy.stretch, LONGEST * spin))


cdef void note_miss(SpinPolicy* policy) noexcept nogil:
    """Down to once in 128 waits."""
    policy.misses = min(policy.misses + 1, 9)
    policy.skips = (1 << policy.misses >> 2) - (policy.misses > 1)


cdef void note_hit(SpinPolicy* policy, double spin, double seconds) noexcept nogil:
    if seconds >= LONGEST * spin:
        note_miss(policy)
    elif policy.stretch and seconds > spin and policy.late_hits < MAX_LATE_HITS:
        # Messages that come at random hit less often than they miss, and so back off.
        policy.misses = max(0, policy.misses - 1)
        policy.late_hits += 1
    else:
        policy.misses, policy.stretch = 0, 0


cdef void note_giving_up(SpinPolicy* policy, double spin, double idle_since,
                         double now) noexcept nogil:
    """A poll that something else cut short is no miss."""
    policy.gave_up_on = idle_since
    if 0 < spin < now - idle_since:
        note_miss(policy)


cdef void note_woken(SpinPolicy* policy, double spin, double now) noexcept nogil:
    cdef double stretch = STRETCH * (now - policy.gave_up_on)
    if policy.gave_up_on:
        policy.stretch = stretch if spin < stretch < min(LONGEST * spin, MAX_STRETCH) else 0
        policy.gave_up_on, policy.late_hits = 0, 0


cdef bint should_yield(SpinPolicy* policy, double idle_since, double last_yield,
                       double now) noexcept nogil:
    if now < policy.crowded_until and now - idle_since <= MAX_KEPT:
        return False
    return now - max(idle_since, last_yield) >= policy.yield_after


cdef void note_yield(SpinPolicy* policy, double left, double now) noexcept nogil:
    """While nobody else wants the core, that is worth asking only now and then."""
    policy.yield_after = YIELD_INTERVAL if now - left < IDLE_YIELD else 0
    if now - left > TIME_SLICE:
        if policy.since_long_yield:
            policy.crowded_until = now + CROWDED_FOR
        policy.since_long_yield = RECURRENCE
    elif policy.since_long_yield:
        policy.since_long_yield -= 1


@cython.final
cdef class Policy:
    """One that Python can drive, with a clock of its own."""

    cdef SpinPolicy policy
    cdef double spin

    def __init__(self, double spin):
        self.spin = spin

    def spin_time(self):
        return spin_time(&self.policy, self.spin)

    def note_hit(self, double seconds):
        note_hit(&self.policy, self.spin, seconds)

    def note_giving_up(self, double idle_since, double now):
        note_giving_up(&self.policy, self.spin, idle_since, now)

    def note_woken(self, double now):
        note_woken(&self.policy, self.spin, now)

    def should_yield(self, double idle_since, double last_yield, double now):
        return should_yield(&self.policy, idle_since, last_yield, now)

    def note_yield(self, double left, double now):
        note_yield(&self.policy, left, now)
