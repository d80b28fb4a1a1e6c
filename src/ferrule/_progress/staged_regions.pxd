cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.buffers cimport Buffers
from ferrule._base.segments cimport Segments
from ferrule._progress.channel cimport Channel
from ferrule._progress.staging cimport Copier, Span
from ferrule._protocol.regions cimport Region, Service

cdef struct Job:  # what was found under the lock
    Span span
    bint is_new  # the ring has gone to another access, which has these blocks
    char* blocks
    size_t blocks_size


@cython.final
@cython.no_gc
cdef class RegionStager(Copier):
    cdef Region* region
    cdef Segments extent  # only its size
    cdef uint64_t serials[2]  # of the get and the put that have the rings
    cdef list blocks  # of those

    cdef Service* holder_of(self, bint writing) noexcept nogil
    cdef Job lend_ring(self, Service* service, bint writing) noexcept nogil
    cdef Job next_for_get(self) noexcept nogil
    cdef Job next_for_put(self) noexcept nogil
    cdef bint serve(self, bint writing) except -1


cdef RegionStager stage_region(Channel channel, Buffers buffers, Region* region)
