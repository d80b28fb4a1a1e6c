from ferrule._base.operation cimport Operation
from ferrule._progress.polling cimport Outcome, Wait


cdef Outcome drive(Wait* wait) noexcept nogil
cpdef double check_timeout(timeout) except -1
cpdef bint wait(Operation operation, double limit) except -1
cdef object conclude(Operation operation, double limit)
cpdef finish(Operation operation, timeout)
