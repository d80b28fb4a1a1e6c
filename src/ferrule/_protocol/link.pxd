cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ferrule._base.completion cimport Completion
from ferrule._base.lists cimport List, Node
from ferrule._base.segments cimport Segments
from ferrule._base.threads cimport Gil, drop_gil
from ferrule._protocol.frames cimport Range
from ferrule._protocol.stream cimport Cause, RemoteMemory, Stream

cdef enum:
    LONG_WORK = 96 << 10  # bytes that are worth giving up the GIL for

cdef enum Status:
    PENDING
    SUCCEEDED
    CANCELLED
    NOT_OPEN  # the session's `refusal` says why
    ENDED  # the session's `ending` says why
    TOO_SMALL
    WITHDRAWN
    PLAN_FAILED
    DENIED
    OUT_OF_MEMORY

# The protocol's part of an operation, like an MPI request. It must stay alive until it finishes.
cdef struct Ticket:
    Status status
    uint64_t detail[2]  # a size, a tag, or why an access was denied
    Node node
    # The rest is for whoever owns the session.
    Completion* completion
    void* operation
    Ticket* next
    uint64_t references
    bint has_callbacks

cdef enum IncomingKind:
    MESSAGE
    GET_DATA
    PUT_DATA

cdef struct Incoming:  # a transfer from the peer
    IncomingKind kind
    uint64_t serial
    uint64_t landed
    uint64_t allowed  # how far the peer may go
    Segments* target  # of a get or a put; NULL throws the bytes away

cdef struct Window:  # where the next bytes of a transfer go
    Segments* segments
    uint64_t offset
    uint64_t size


@cython.final
@cython.no_gc
cdef class Link:
    cdef Stream stream
    cdef RemoteMemory memory
    cdef Gil* gil  # of the thread that has the lock
    cdef Cause fault
    cdef List finished  # tickets
    cdef bint end_turn  # a waiting caller has its result, so the turn should end
    cdef bint muted  # no more frames are to be sent

    # The send buffer: frames that the stream has yet to take.
    cdef char* data
    cdef size_t start, size, capacity
    cdef uint64_t flushed  # all that it has passed on
    cdef size_t corked  # while it holds just so much, it waits for more messages to join them

    cdef inline void expect_work(self, uint64_t size) noexcept nogil:
        if size >= LONG_WORK:
            drop_gil(self.gil)

    cdef void finish(self, Ticket* ticket, Status status) noexcept nogil
    cdef bint broken(self, const char* format, uint64_t a=*, uint64_t b=*) noexcept nogil
    cdef bint out_of_memory(self) noexcept nogil
    cdef char* extend(self, size_t size) noexcept nogil
    cdef char* begin_frame(self, uint32_t code, uint64_t word, size_t length) noexcept nogil
    cdef void frame(self, uint32_t code, uint64_t word, uint64_t* arguments=*,
                    int count=*) noexcept nogil
    cdef void frame_with_ranges(self, uint32_t code, uint64_t word, uint64_t* arguments, int count,
                                Segments* memory, uint64_t offset) noexcept nogil
    cdef bint take_ranges(self, Range* ranges, size_t count, Segments* into) noexcept nogil
    cdef void drop(self, size_t size) noexcept nogil
    cdef void trim(self) noexcept nogil
