cimport cython
from libc.stdint cimport uint64_t

from ferrule._protocol.frames cimport Spool
from ferrule._protocol.link cimport Link
from ferrule._base.operation cimport Operation
from ferrule._protocol.outbox cimport Outbox
from ferrule._protocol.receiving cimport Landing

cdef enum:
    KEY_SIZE = 16
    MAX_ASKED = 256  # gets and puts that one side may have waiting at the other

cdef enum:
    GRANTED = 0
    UNKNOWN_KEY = 1
    OUT_OF_BOUNDS = 2
    READ_ONLY = 3
    CLOSING = 4


@cython.no_gc
cdef class Span(Landing):
    cdef char* next_byte


@cython.final
@cython.no_gc
cdef class Exposure(Operation):
    cdef readonly bytes key
    cdef Py_buffer view
    cdef bint writable
    cdef bint open
    cdef object handle


@cython.final
@cython.no_gc
cdef class Regions:
    cdef Link link
    cdef Spool spool
    cdef Outbox outbox
    cdef dict exposures
    cdef list replies
    cdef Span incoming
    cdef bint serving

    cdef int expose(self, Exposure exposure) except -1
    cdef int revoke(self, Exposure exposure) except -1
    cdef int release(self, Exposure exposure) except -1
    cdef int stop_serving(self) except -1
    cdef int abandon(self) except -1
    cdef int on_get(self, uint64_t number, uint64_t* arguments) except -1
    cdef Landing on_put(self, uint64_t serial, uint64_t* arguments)
    cdef int on_revoked(self, bytes key) except -1
    cdef int interrupt(self, Exposure exposure) except -1


cdef inline bytes key_at(uint64_t* arguments):
    return (<char*>arguments)[:KEY_SIZE]


cdef inline bint fits(uint64_t offset, uint64_t size, uint64_t length) noexcept:
    return offset <= length and size <= length - offset
