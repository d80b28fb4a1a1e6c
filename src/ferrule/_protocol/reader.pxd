cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.segments cimport Segments
from ferrule._base.stages cimport Stage
from ferrule._base.table cimport Table
from ferrule._protocol.access cimport Accessor
from ferrule._protocol.frames cimport Frame
from ferrule._protocol.inbox cimport Inbox
from ferrule._protocol.link cimport Incoming, Link, Window
from ferrule._protocol.outbox cimport Outbox
from ferrule._protocol.regions cimport Regions

cdef enum:
    # What `peek_eager` finds, other than a size.
    EMPTY = -1
    NEEDS_OPERATION = -2

cdef enum Phase:
    HEAD  # a frame's header and arguments
    LIST  # what follows them, to be kept until it is whole
    BODY  # bytes of a transfer
    VERDICT
    DRAIN  # a staged get or put has all come, and is on its way to the device


@cython.final
@cython.no_gc
cdef class Reader:
    cdef Link link
    cdef Inbox inbox
    cdef Outbox outbox
    cdef Regions regions
    cdef Accessor accessor
    cdef Table transfers  # announced messages and puts, by serial
    cdef size_t open_messages
    cdef uint64_t last_serial

    cdef Phase phase
    cdef Frame frame
    cdef size_t filled, needed  # of the head
    cdef uint64_t left  # of the list or the body
    cdef char* list
    cdef Incoming* incoming
    cdef Segments own

    cdef uint64_t heard  # bytes
    cdef uint64_t pings, answered_pings
    cdef uint64_t answers  # bytes that the peer's frames have added to the send buffer
    cdef uint64_t flushed_seen
    cdef bint peer_closed, peer_saw_close
    cdef bint peer_aborted
    cdef char* reason
    cdef size_t reason_size

    cdef Py_ssize_t peek_eager(self, uint64_t tag, char** payload) noexcept nogil
    cdef void take_eager(self, uint64_t tag, size_t size) noexcept nogil
    cdef Stage* stage(self) noexcept nogil
    cdef bint is_stalled(self) noexcept nogil
    cdef size_t step(self) noexcept nogil
    cdef size_t read_head(self) noexcept nogil
    cdef bint check_header(self) noexcept nogil
    cdef void begin_frame(self) noexcept nogil
    cdef void begin_body(self, Incoming* incoming, uint64_t size) noexcept nogil
    cdef size_t read_list(self) noexcept nogil
    cdef size_t read_body(self) noexcept nogil
    cdef size_t read_into(self, Window* window) noexcept nogil
    cdef size_t read_verdict(self) noexcept nogil
    cdef Incoming* find(self, uint64_t serial) noexcept nogil
    cdef bint is_new(self, uint64_t serial) noexcept nogil
    cdef void add(self, Incoming* incoming) noexcept nogil
    cdef void dispatch(self) noexcept nogil
    cdef void end(self) noexcept nogil
