from ferrule._base.operation cimport Operation


cpdef double check_timeout(timeout) except -1
cpdef bint wait(Operation operation, double limit) except -1
cdef object conclude(Operation operation, double limit)
cpdef finish(Operation operation, timeout)
