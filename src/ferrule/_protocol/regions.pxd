cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._base.segments cimport Segments
from ferrule._base.stages cimport Stage, sem_t
from ferrule._base.table cimport Table
from ferrule._protocol.frames cimport Key, Range
from ferrule._protocol.link cimport Incoming, Link, Ticket
from ferrule._protocol.stream cimport Registration
from ferrule._protocol.writer cimport Transfer, Writer


cdef struct Region:
    Ticket ticket  # it finishes when the memory is its owner's alone again
    Node node
    Key key
    Segments* memory
    bint writable
    bint open
    bint announced  # the peer knows where it is
    Registration registration
    # If it is staged, `memory` has only a size. Python lends a ring to one access at a time.
    sem_t* wakeup
    char* rings[2]  # for gets, and for puts
    uint64_t ring_size

cdef struct Service:  # a get or a put of the peer's
    Incoming incoming  # of a put
    Transfer reply  # to a get
    Node node
    Region* region
    Segments memory
    size_t blocks
    Stage stage
    Range* staged_blocks
    uint64_t outcome[2]  # and the index of the block at fault


@cython.final
@cython.no_gc
cdef class Regions:
    cdef Link link
    cdef Writer writer
    cdef Table by_key
    cdef List regions, services, replied
    cdef size_t asked, blocks, pieces  # of the services
    cdef bint closing

    cdef void expose(self, Region* region) noexcept nogil
    cdef void revoke(self, Region* region) noexcept nogil
    cdef void release(self, Region* region) noexcept nogil
    cdef void stop_serving(self) noexcept nogil
    cdef void end(self) noexcept nogil
    cdef void forget_replied(self) noexcept nogil
    cdef void interrupt(self, Region* region) noexcept nogil
    cdef Region* find(self, Key key) noexcept nogil
    cdef Service* begin(self, Key key, Range* blocks, size_t count, bint writing) noexcept nogil
    cdef uint64_t lay_out(self, Service* service, Region* region, Range* blocks,
                          bint writing) noexcept nogil
    cdef uint64_t stage(self, Service* service, Region* region, Range* blocks,
                        bint writing) noexcept nogil
    cdef void dismiss(self, Service* service) noexcept nogil
    cdef void forget(self, Service* service) noexcept nogil
    cdef void on_get(self, uint64_t serial, Key key, Range* blocks, size_t count) noexcept nogil
    cdef Service* on_put(self, uint64_t serial, Key key, Range* blocks,
                         size_t count) noexcept nogil
    cdef void on_put_ended(self, Service* service, bint committed) noexcept nogil
