cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ferrule._base.lists cimport Node
from ferrule._base.threads cimport Gil
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.keys cimport Record
from ferrule._transports.rdma.pins cimport Pin, Pins, Span
from ferrule._transports.rdma.queue cimport MAX_RAILS, WorkQueue
from ferrule._transports.rdma.stream cimport RdmaStream

cdef enum:
    # The least that is worth registering for one use. Less is copied sooner.
    WORTH_PINNING = 4 << 20

cdef struct Opening:  # what one key opens
    Opening* next
    Pin* pin
    libs.ibv_mw* window  # NULL if the key is the pin's own
    uint32_t key

cdef struct Grant:  # a region, or the loan of a message
    Node node
    uint64_t number
    Span* spans
    size_t count
    bint writable, is_loan
    int rails  # it is opened on the first so many
    Opening* openings[MAX_RAILS]


@cython.final
@cython.no_gc
cdef class Grantor:
    cdef WorkQueue queue
    cdef RdmaStream stream
    cdef Pins pins
    cdef libs.ibv_pd* pd
    cdef int rail
    cdef char* slow_path
    cdef Grant* current  # NULL once all are settled
    cdef size_t span  # how far it has got in that
    cdef uint64_t address
    cdef uint64_t settled  # as the peer was told
    cdef Opening* closing
    cdef Opening* spare  # windows
    cdef int spare_count
    cdef uint64_t last_invalidation
    cdef char* records
    cdef size_t size, capacity
    cdef bint urgent  # the peer may be waiting for those

    cdef void begin(self, Grant* grant) noexcept nogil
    cdef bint has_work(self) noexcept nogil
    cdef void advance(self, uint64_t newest, Gil* gil) noexcept nogil
    cdef bint open_next(self, Gil* gil) noexcept nogil
    cdef Pin* pin_for(self, Span rest, int access, bint* fresh, Gil* gil) noexcept nogil
    cdef Opening* new_opening(self, Gil* gil) noexcept nogil
    cdef void add_record(self, Record record) noexcept nogil
    cdef void send_records(self) noexcept nogil
    cdef void revoke(self, Grant* grant) noexcept nogil
    cdef void invalidate(self, Gil* gil) noexcept nogil
    cdef void finish_closing(self, Gil* gil) noexcept nogil


cdef bint is_bindable(Pin* pin, char* slow_path) noexcept nogil
cdef void explain_pin(Pin* pin, char* slow_path) noexcept nogil
