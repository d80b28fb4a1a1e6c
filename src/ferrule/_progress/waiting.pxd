from libc.stdint cimport uint64_t

from ferrule._progress.channel cimport Channel
from ferrule._base.operation cimport Operation
from ferrule._protocol.receiving cimport Mode


cpdef double check_timeout(timeout) except -1
cdef object poll_for(Channel channel, uint64_t tag, Mode mode, Py_buffer* view, double limit,
                     bint task)
cdef bint spin_for(Operation operation, double deadline, bint task) except -1
cdef list spin_for_any(list operations, list channels, double deadline, bint task)
cdef list finished_among(list operations)
cdef list channels_to_drive(list operations)
cpdef abandon(Operation operation)
cdef conclude(Operation operation, double limit)
cpdef bint wait(Operation operation, double limit) except -1
cpdef finish(Operation operation, timeout)
