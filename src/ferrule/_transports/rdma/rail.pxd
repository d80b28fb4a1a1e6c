cimport cython
from libc.stdint cimport uint64_t

from ferrule._transports.rdma.grants cimport Grantor
from ferrule._transports.rdma.keys cimport PeerKeys
from ferrule._transports.rdma.pins cimport Pins
from ferrule._transports.rdma.queue cimport WorkQueue
from ferrule._transports.rdma.stream cimport RdmaStream


@cython.final
@cython.no_gc
cdef class Rail:
    cdef readonly RdmaStream stream
    cdef readonly int index
    cdef WorkQueue queue
    cdef Grantor grantor
    cdef PeerKeys keys
    cdef Pins pins
    cdef uint64_t lock_limit
    cdef bint iwarp
    cdef uint64_t is_dropped

    cdef bint has_news(self) noexcept nogil
