cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List
from ferrule._base.segments cimport Segments
from ferrule._base.threads cimport Gil
from ferrule._protocol.stream cimport Copy, Registration, RemoteMemory
from ferrule._transports.rdma.grants cimport Grant
from ferrule._transports.rdma.keys cimport Record
from ferrule._transports.rdma.pins cimport Pin, Pins
from ferrule._transports.rdma.queue cimport MAX_RAILS, Posting
from ferrule._transports.rdma.stream cimport RdmaStream

cdef enum Step:
    POSTED
    NO_ROOM
    NO_KEY_YET


@cython.final
@cython.no_gc
cdef class RdmaMemory(RemoteMemory):
    cdef RdmaStream stream
    cdef Pins pins  # of the stream's device, which is the first rail's too
    cdef uint64_t lock_limit
    cdef int epoll
    cdef void* rails[MAX_RAILS]  # each a `Rail` that Python holds until it is dropped, or NULL
    cdef int rail_count  # one more than the highest index so far
    cdef uint64_t wanted  # rails
    cdef List grants, copies, ended_copies
    cdef uint64_t last_grant
    cdef bint revoking, can_post

    cdef void attach(self, void* rail) noexcept nogil
    cdef void drop(self, int index, Gil* gil) noexcept nogil
    cdef void want(self, int rails) noexcept nogil
    cdef int count_unregistered(self, Segments* memory, uint64_t offset, int most,
                                uint64_t* size) noexcept nogil
    cdef Grant* grant(self, Segments* memory, uint64_t offset, int rails,
                      Registration* registration) noexcept nogil
    cdef void advance(self, Gil* gil) noexcept nogil
    cdef Step post_next(self, Posting* posting, Gil* gil) noexcept nogil
    cdef int choose_rail(self, Posting* posting, uint64_t address, Record** key) noexcept nogil
    cdef Pin* pin_local(self, Posting* posting, int index, uint64_t start, uint64_t size,
                        Gil* gil) noexcept nogil
    cdef void end(self, Copy* copy, Gil* gil) noexcept nogil
