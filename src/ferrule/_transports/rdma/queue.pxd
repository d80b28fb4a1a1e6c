cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ferrule._base.lists cimport Node
from ferrule._base.threads cimport Gil
from ferrule._protocol.stream cimport Copy
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.pins cimport Pin, Span
from ferrule._transports.rdma.stream cimport RdmaStream

cdef enum:
    MAX_RAILS = 4
    MAX_WORK = 192  # with the stream's own sends, a send queue of 256
    MAX_CHAIN = 32

cdef struct Posting:  # of one copy
    Copy* copy
    int in_flight  # work requests
    bint stopped  # no more are to be posted
    uint64_t failed_at  # the offset of the first that failed
    uint64_t newest[MAX_RAILS]  # the number of its last on each rail
    Pin* temporary  # of the local bytes that come next, on `pinned_rail`
    int pinned_rail
    bint pinning_failed

cdef struct Work:
    Posting* posting  # NULL unless it is a transfer
    uint64_t offset  # in its copy
    uint32_t size
    uint32_t scratch_used
    char* scratch
    char* landing  # where a read into the scratch belongs
    Pin* pin


@cython.final
@cython.no_gc
cdef class WorkQueue:
    cdef RdmaStream stream
    cdef uint64_t work_size, chain_size, max_bytes
    cdef bint fences_reads
    cdef Work work[MAX_WORK]
    cdef uint64_t added, retired  # counts of work requests, and so the numbers of the last ones
    cdef uint64_t bytes_in_flight
    cdef char* scratch
    cdef uint64_t scratch_size, scratch_head, scratch_tail

    # Those that are yet to be posted, with room for a fence.
    cdef libs.ibv_send_wr chain[MAX_CHAIN + 1]
    cdef libs.ibv_sge parts[MAX_CHAIN + 1]
    cdef int chained
    cdef uint64_t chained_bytes, chained_scratch
    cdef bint unfenced

    cdef inline bint has_room(self) noexcept nogil:
        """For a transfer or a bind. Some is always left for invalidations."""
        return self.added - self.retired < MAX_WORK - MAX_CHAIN

    cdef inline bint takes_transfer(self) noexcept nogil:
        return self.has_room() and self.bytes_in_flight < self.max_bytes

    cdef uint64_t transfer(self, Posting* posting, char* local, uint64_t size, Pin* pin,
                           uint64_t address, uint32_t key) noexcept nogil
    cdef uint64_t take_scratch(self, uint64_t size) noexcept nogil
    cdef void bind(self, libs.ibv_mw* window, uint32_t key, Pin* pin, Span span,
                   int access) noexcept nogil
    cdef void invalidate(self, uint32_t key, Gil* gil) noexcept nogil
    cdef libs.ibv_send_wr* add(self) noexcept nogil
    cdef void post(self) noexcept nogil
    cdef uint64_t retire(self, Gil* gil) noexcept nogil
    cdef void retire_one(self, bint failed, Gil* gil) noexcept nogil
    cdef void wait_for(self, uint64_t number, Gil* gil) noexcept nogil
    cdef void abandon(self, Gil* gil) noexcept nogil
