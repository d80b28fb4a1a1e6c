cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.descriptors cimport Descriptor
from ferrule._protocol.stream cimport Stream
from ferrule._transports.shm.layout cimport Side


@cython.final
cdef class ShmStream(Stream):
    cdef Descriptor socket
    cdef Side* sides
    cdef Side* ours
    cdef Side* theirs
    cdef bint hung_up

    cdef uint64_t slots_written, slots_free_until
    cdef uint64_t bulk_written, bulk_free_until
    cdef uint64_t bulk_when_checked, bulk_when_trimmed

    cdef uint64_t slots_read, slots_reported
    cdef uint64_t bulk_read, bulk_reported
    cdef char* record
    cdef size_t record_left, record_bulk

    cdef bint look_for_room(self) noexcept nogil
    cdef void report(self) noexcept nogil
