"""Learns whether large pieces move faster a link's usual way, or a rival one.

Either can be twice as fast as the other, with the processor, the size of the pages and whether the
cores share a cache. So the faster leads, and the other gets a trial now and then.
A heat counts by its median, since its first pieces are cold and anything may hold up another.
"""

cimport cython
from libc.math cimport INFINITY

cdef enum:
    SAMPLE = 2 << 20  # a longer piece counts several times
    BETWEEN_TRIALS = 32 * HEAT


@cython.final
cdef class Race:
    def __cinit__(self):
        self.leader = self.running = USUAL

    cpdef void record(self, Py_ssize_t size, double seconds) noexcept:
        """A piece went the `running` way. Infinite time is a foul; the second loses the heat."""
        cdef Py_ssize_t samples = max(1, size // SAMPLE)
        self.until_trial -= samples
        for _ in range(min(samples, HEAT - self.count)):
            self.add_sample(seconds / size)
        if self.count > 1 and self.costs[self.count - 2] == INFINITY:
            self.end_heat(INFINITY)
        elif self.count == HEAT:
            self.end_heat(self.costs[HEAT // 2])

    cdef void add_sample(self, double cost) noexcept:
        cdef int place = self.count
        while place and self.costs[place - 1] > cost:
            self.costs[place] = self.costs[place - 1]
            place -= 1
        self.costs[place] = cost
        self.count += 1

    cdef void end_heat(self, double cost) noexcept:
        self.count = 0
        if self.running == self.leader:
            self.leaders_cost = cost
            if self.until_trial <= 0 or cost > self.losers_cost:
                self.running = RIVAL if self.leader == USUAL else USUAL
            return
        if cost < self.leaders_cost:
            self.leader = self.running
        self.losers_cost = max(cost, self.leaders_cost)
        self.running, self.until_trial = self.leader, BETWEEN_TRIALS
