from libc.stdint cimport uint64_t

from ferrule._base.operation cimport Operation
from ferrule._progress.channel cimport Channel


cdef Operation send_buffer(Channel channel, data, uint64_t tag)
cdef int check_size(Channel channel, uint64_t size) except -1
