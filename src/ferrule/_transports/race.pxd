cimport cython

cpdef enum Way:
    USUAL
    RIVAL

cdef enum:
    HEAT = 15  # samples


@cython.final
cdef class Race:
    cdef readonly Way leader
    cdef readonly Way running
    cdef double costs[HEAT]  # of this heat's samples, lowest first
    cdef int count
    cdef double leaders_cost
    cdef double losers_cost
    cdef Py_ssize_t until_trial

    cpdef void record(self, Py_ssize_t size, double seconds) noexcept
    cdef void add_sample(self, double cost) noexcept
    cdef void end_heat(self, double cost) noexcept
