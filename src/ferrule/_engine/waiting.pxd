from ferrule._engine.channel cimport Channel
from ferrule._protocol.operation cimport Operation


cpdef double check_timeout(timeout) except -1
cdef bint spin_for(Operation operation, double deadline) except -1
cdef list spin_for_any(list operations, list channels, double deadline)
cdef list channels_to_drive(list operations)
cpdef abandon(Operation operation)
cpdef conclude(Operation operation, double limit)
cpdef bint wait(Operation operation, double limit) except -1
cpdef finish(Operation operation, timeout)
