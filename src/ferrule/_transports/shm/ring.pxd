from libc.stdint cimport uint64_t

from ferrule._protocol.link cimport Link
from ferrule._transports.shm.layout cimport Side


cdef class RingLink(Link):
    cdef Side* sides
    cdef Side* ours
    cdef Side* theirs
    cdef bint hung_up
    cdef bint woke_reader  # set by a write that had to

    cdef uint64_t slots_written, slots_free_until
    cdef uint64_t bulk_written, bulk_free_until
    cdef uint64_t bulk_when_checked, bulk_when_trimmed

    cdef uint64_t slots_read, slots_reported
    cdef uint64_t bulk_read, bulk_reported
    cdef uint64_t behind  # records read since the ring was last seen empty
    cdef char* record
    cdef Py_ssize_t record_left
    cdef Py_ssize_t record_bulk

    cdef bint look_for_room(self) except -1
    cdef void report(self) noexcept
    cdef bint has_work(self) except -1
    cdef void release(self) noexcept
