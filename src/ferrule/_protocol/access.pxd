cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._base.segments cimport Segments
from ferrule._base.table cimport Table
from ferrule._protocol.frames cimport Key, Range
from ferrule._protocol.link cimport Incoming, Link, Status, Ticket
from ferrule._protocol.outbox cimport Outbox, Send
from ferrule._protocol.stream cimport Copy
from ferrule._protocol.writer cimport Transfer, Writer

cdef enum AccessState:
    WAITING
    DIRECT  # the transport copies it
    ASKED  # of the peer
    NOTIFYING

cdef struct RemoteRegion:
    Key key
    uint64_t transport_key
    Segments memory
    bint writable
    bint revoked
    size_t users
    Node node

cdef struct Access:  # a get or a put, of any number of blocks
    Ticket ticket
    AccessState state
    Node node
    Key key
    bint writing
    Range* blocks
    size_t count
    Segments* local  # as large as the blocks together
    Send* notice  # to be sent once all has landed, or NULL
    bint refused  # by the transport
    RemoteRegion* region
    Segments remote
    Copy copy
    Transfer data  # of a put that is asked
    Question* question

cdef struct Question:  # it outlives a cancelled access, since the peer will still answer
    Incoming incoming
    Access* access
    size_t blocks
    bint writing
    Node node


@cython.final
@cython.no_gc
cdef class Accessor:
    cdef Link link
    cdef Writer writer
    cdef Outbox outbox
    cdef List waiting, under_way, questions, written
    cdef Table asked  # questions, by serial
    cdef size_t blocks_asked
    cdef int direct
    cdef bint direct_refused
    cdef Table by_key  # remote regions
    cdef List regions
    cdef size_t known_ranges
    cdef uint64_t bytes_got, bytes_put

    cdef void add(self, Access* access) noexcept nogil
    cdef void stop(self, Access* access, Status status) noexcept nogil
    cdef void call_off(self, Access* access, Status status) noexcept nogil
    cdef void stop_all(self, Status status) noexcept nogil
    cdef void end(self, Status status) noexcept nogil
    cdef bint is_idle(self) noexcept nogil
    cdef void start_waiting(self) noexcept nogil
    cdef RemoteRegion* region_for(self, Access* access) noexcept nogil
    cdef bint start_direct(self, Access* access, RemoteRegion* region) noexcept nogil
    cdef void leave_direct(self, Access* access) noexcept nogil
    cdef bint ask(self, Access* access) noexcept nogil
    cdef void succeed(self, Access* access) noexcept nogil
    cdef void forget_question(self, Question* question) noexcept nogil
    cdef void forget_region(self, RemoteRegion* region) noexcept nogil
    cdef Incoming* find_reply(self, uint64_t serial) noexcept nogil
    cdef void on_copied(self, Copy* copy) noexcept nogil
    cdef void on_outcome(self, uint64_t serial, uint64_t status, uint64_t index) noexcept nogil
    cdef void on_expose(self, Key key, uint64_t transport_key, bint writable, Range* ranges,
                        size_t count) noexcept nogil
    cdef void on_revoke(self, Key key) noexcept nogil
