cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._base.operation cimport Operation
from ferrule._base.segments cimport Segments
from ferrule._base.threads cimport Gil
from ferrule._progress.channel cimport Channel
from ferrule._progress.operands cimport Call, Header
from ferrule._progress.polling cimport Wait
from ferrule._protocol.link cimport Ticket
from ferrule._protocol.message cimport Receive
from ferrule._protocol.outbox cimport Send
from ferrule._protocol.schedules cimport Flow, Step, Steps

cpdef enum Trouble:
    NO_TROUBLE
    ENDED  # the connection to the peer
    OTHER_CALL  # the peer's header is `heard`
    OTHER_SIZE  # its message has `size` bytes; if that is more than `expected`, it is still queued
    TOO_LARGE  # for the peer's max_message_size
    NO_MEMORY
    EXPIRED
    ABANDONED

cdef struct Fault:
    Trouble trouble
    int peer
    Flow flow
    uint64_t size, expected

cdef struct Exchange:  # one message of a call, on its way out or in
    Node node
    Send send
    Receive receive  # its ticket is the send's too
    Segments memory
    Step step

cdef enum Progress:
    DONE
    WAITING  # on the channels that it has put in the `Wait`
    STALLED  # until Python has turned the windows to `leg`
    FAULTY


@cython.final
@cython.no_gc
cdef class Execution:
    cdef int members
    cdef void** channels  # by rank
    cdef void** awaited
    cdef uint64_t* awaited_in  # by rank: the sweep that last listed its channel
    cdef uint64_t sweeps
    cdef char** operands
    cdef Operation bell  # finishes whenever a message does, and is then reset
    cdef Segments scratch
    cdef List pending, spare

    cdef Call* call  # NULL between two
    cdef Steps steps
    cdef uint64_t stage, leg
    cdef size_t index
    cdef Header heard
    cdef Fault fault

    cdef void begin(self, Call* call) noexcept nogil
    cdef Progress advance(self, Wait* wait) noexcept nogil
    cdef void withdraw(self, Gil* gil) noexcept nogil
    cdef void free_memory(self) noexcept nogil
    cdef Segments* space(self, int which) noexcept nogil
    cdef void fail(self, Trouble trouble, Step* step, uint64_t size) noexcept nogil
    cdef void post(self, Step* step, Gil* gil) noexcept nogil
    cdef bint sweep(self, uint64_t due, Wait* wait) noexcept nogil
    cdef void check(self, Exchange* exchange) noexcept nogil
    cdef void recycle(self, Exchange* exchange) noexcept nogil
    cdef void copy(self, Step* step) noexcept nogil
    cdef void combine(self, Step* step) noexcept nogil
