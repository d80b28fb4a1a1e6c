cimport cython
from libc.stdint cimport uint64_t

from ferrule._protocol.frames cimport Frame, Spool
from ferrule._protocol.link cimport Link
from ferrule._base.operation cimport Operation
from ferrule._protocol.outbox cimport Outbox
from ferrule._protocol.receiving cimport Landing
from ferrule._protocol.regions cimport Regions, Span
from ferrule._protocol.sending cimport Send


@cython.no_gc
cdef class Request(Operation):
    cdef bytes key
    cdef uint64_t offset
    cdef bint writing
    cdef Py_buffer view
    cdef uint64_t number  # 0 until the peer has been asked
    cdef bint direct
    cdef Send put
    cdef Span landing

    cdef int conclude(self, error) except -1


@cython.final
@cython.no_gc
cdef class Access:
    cdef Link link
    cdef Spool spool
    cdef Outbox outbox
    cdef Regions regions
    cdef object peer
    cdef object waiting
    cdef dict asked
    cdef list direct
    cdef dict shared  # what the peer lets us reach directly, by key
    cdef list revoked  # keys whose revocation waits for direct accesses to end
    cdef bint busy

    cdef int add(self, Request request) except -1
    cdef bint work(self) except -1
    cdef int cancel(self, Request request) except -1
    cdef int abandon(self, error) except -1
    cdef int on_frame(self, Frame* frame) except -1
    cdef Landing on_transfer(self, Frame* frame)
    cdef bint start(self, Request request) except -1
    cdef int confirm_revocations(self) except -1
    cdef int on_outcome(self, uint64_t number, uint64_t status) except -1
