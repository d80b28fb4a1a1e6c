cimport cython
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from ferrule._base.buffers cimport Buffers
from ferrule._base.reductions cimport Number
from ferrule._base.segments cimport Segments
from ferrule._protocol.schedules cimport Kind, Schedule


cdef struct Header:  # of a call, as `_protocol/group_messages.py` reads it
    uint64_t number
    uint64_t count  # of items, where all members know it
    uint64_t digest  # of the sizes of rows, unless they are equal
    uint32_t root
    uint8_t kind, operation
    uint16_t purpose
    char dtype[32]

cdef struct Call:
    Header header
    Schedule schedule
    Number number
    Segments* data
    Segments* out


@cython.final
cdef class Items:
    cdef str name
    cdef char padded[32]
    cdef size_t size
    cdef int number
    cdef dict operators


@cython.final
@cython.no_gc
cdef class Operands:
    cdef Call call
    cdef Buffers data, out
    cdef Items items
    cdef object windows  # if anything is on a device
    cdef Buffers data_window, out_window

    cdef int take(self, Kind kind, int rank, int members, data, out, op, root) except -1
    cdef int take_sides(self, data, out) except -1
    cdef int hold(self, Buffers buffers, value, bint writes) except -1
    cdef int hold_rows(self, Buffers buffers, rows, bint writes, uint64_t** starts) except -1
    cdef int check_sizes(self) except -1
    cdef int separate(self, bint same) except -1
    cdef int plan_windows(self, bint same, bint reads, bint writes) except -1
    cdef int turn(self, uint64_t leg) except -1
    cdef int release(self) except -1


cdef int check_rank(rank, int members, str name) except -1
cdef char* address_of(Segments* segments, uint64_t offset, uint64_t size) noexcept nogil
