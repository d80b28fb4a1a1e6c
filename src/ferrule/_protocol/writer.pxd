cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._base.segments cimport Segments
from ferrule._protocol.link cimport Link, Ticket
from ferrule._protocol.stream cimport Registration

cdef enum TransferState:
    IDLE
    QUEUED  # the peer knows nothing of it
    ANNOUNCED  # it has gone as far as the receiver allows
    SENDING
    AWAITING_READ  # the receiver copies it from this process's memory
    AWAITING_TURN  # all of it has gone, but the transfer ahead of it has yet to commit
    COMMITTING  # all of it is in the send buffer or beyond

cdef struct Verdict:  # the byte that commits a transfer, until the stream has taken it
    uint64_t position  # among all the bytes of the send buffer
    uint64_t size  # of its message

cdef struct Transfer:  # a message, the data of a put, or the reply to a get
    TransferState state
    Node node
    Segments* source  # a message's begins with its table of parts
    uint64_t serial
    uint64_t offset  # how far it has gone
    uint64_t limit  # how far it may go
    bint is_reply
    bint zero_copy  # is yet to be tried
    bint lent  # it has been offered to be read
    Registration registration
    Transfer* ahead  # it commits only after this one
    Transfer* behind
    Verdict* verdicts  # several for a batch of eager messages
    size_t verdict_count
    Verdict verdict
    List* done_list  # where it goes once the stream has all of it, for its owner to finish
    void* owner


@cython.final
@cython.no_gc
cdef class Writer:
    cdef Link link
    cdef List sending, committing
    cdef uint64_t last_serial
    cdef uint64_t written
    cdef size_t offered  # transfers that await a read
    cdef bint reads_refused

    # The body of a DATA frame that goes straight from its source. It follows the first `ahead`
    # bytes of the send buffer.
    cdef Segments* chunk
    cdef uint64_t chunk_offset, chunk_left, ahead
    cdef Segments orphan  # a copy of the rest, once the source has been given back

    cdef inline bint has_output(self) noexcept nogil:
        return self.link.size != self.link.corked or self.chunk_left

    cdef void send(self, Transfer* transfer, uint64_t limit) noexcept nogil
    cdef void resume(self, Transfer* transfer) noexcept nogil
    cdef bint can_copy(self, Segments* source, uint64_t offset, uint64_t size) noexcept nogil
    cdef void commit(self, Transfer* transfer) noexcept nogil
    cdef Transfer* leave_line(self, Transfer* transfer) noexcept nogil
    cdef void await_flush(self, Transfer* transfer) noexcept nogil
    cdef void on_read_done(self, Transfer* transfer, uint64_t offset, bint never) noexcept nogil
    cdef void release(self, Transfer* transfer) noexcept nogil
    cdef size_t withdraw(self, Transfer* transfer) noexcept nogil
    cdef size_t count_flushed(self, Transfer* transfer) noexcept nogil
    cdef size_t count_sealed(self, Transfer* transfer) noexcept nogil
    cdef void frame_next(self) noexcept nogil
    cdef bint offer_read(self, Transfer* transfer) noexcept nogil
    cdef void end_frame(self, Transfer* transfer, int verdict) noexcept nogil
    cdef bint write_once(self) noexcept nogil
    cdef size_t write_at_once(self, uint32_t code, uint64_t word, char* data,
                              size_t size) noexcept nogil
    cdef void free_orphan(self) noexcept nogil
