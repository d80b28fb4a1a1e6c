cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ferrule._base.table cimport Table
from ferrule._transports.rdma.stream cimport RdmaStream

cdef enum:
    KEY = 1  # it opens these bytes of a grant, after those of its earlier keys
    SETTLED = 2  # no more keys will come for this grant or an earlier one
    DROP = 3  # the keys of this grant are no longer valid

cdef struct Record:  # what a rail's stream carries
    uint32_t kind
    uint32_t key
    uint64_t grant
    uint64_t start
    uint64_t end


@cython.final
@cython.no_gc
cdef class PeerKeys:
    cdef RdmaStream stream
    cdef Table by_grant
    cdef size_t count
    cdef bint heard  # so the peer's engine has the rail
    cdef uint64_t settled
    cdef Record record
    cdef size_t filled

    cdef void read(self) noexcept nogil
    cdef void add(self, Record* record) noexcept nogil
    cdef void drop(self, uint64_t grant) noexcept nogil
    cdef Record* find(self, uint64_t grant, uint64_t address) noexcept nogil
