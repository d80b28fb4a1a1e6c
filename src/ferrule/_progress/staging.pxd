cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.buffers cimport Buffers
from ferrule._base.segments cimport Segments
from ferrule._base.stages cimport Stage, sem_t
from ferrule._base.threads cimport Mutex
from ferrule._progress.channel cimport Channel, ChannelOperation
from ferrule._protocol.writer cimport Transfer

cdef struct Span:  # of a transfer
    uint64_t start
    uint64_t end


@cython.no_gc
cdef class Copier:
    cdef Channel channel
    cdef object space, ring
    cdef Segments* host  # NULL once it is closed
    cdef sem_t wakeup
    cdef Mutex mutex  # held while a copy is in flight
    cdef uint64_t holder  # of the mutex
    cdef unsigned generation
    cdef bint halted

    cdef int open(self, Channel channel, Buffers buffers) except -1
    cdef bint acquire(self) except -1
    cdef void release(self, bint acquired) noexcept
    cdef int copy(self, blocks, ring, Span span, bint inward) except -1
    cdef void sleep(self) noexcept
    cdef int start(self, ChannelOperation operation) except -1
    cdef bint step(self) except -1
    cdef int give_up(self, ChannelOperation operation, error) except -1
    cpdef halt(self)


@cython.final
@cython.no_gc
cdef class Stager(Copier):
    cdef Segments segments  # for the engine
    cdef Stage stage
    cdef object blocks
    cdef Transfer* outgoing
    cdef bint is_message

    cdef int start_filling(self, ChannelOperation operation, Transfer* transfer) except -1
    cdef int start_draining(self, ChannelOperation operation, bint is_message) except -1
    cdef bint fill(self) except -1
    cdef bint drain(self) except -1
    cdef int finish(self, char* whole, uint64_t size) except -1
    cdef int save(self) except -1


cdef char* address_of(ring) except NULL
cdef object ring_for(Buffers buffers, uint64_t size)
cdef Stager stager_for(Channel channel, Buffers buffers, blocks, ring, bint inward)
cdef Span next_to_fill(Stage* stage, uint64_t size) noexcept nogil
cdef Span next_to_drain(Stage* stage, uint64_t size) noexcept nogil
cdef void note_drained(Stage* stage, uint64_t end, uint64_t size) noexcept nogil
