cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._base.table cimport Table
from ferrule._protocol.link cimport Link, Status, Ticket
from ferrule._protocol.writer cimport Transfer, Verdict, Writer


cdef struct Send:
    Ticket* ticket
    Transfer transfer
    Node in_order
    uint64_t number  # in the order of calls
    uint64_t tag
    int parts  # -1 if it is not in parts
    bint unpaid  # it is announced, and the receiver has yet to ask for all of it
    bint sought
    bint started  # the later sends of its tag wait for it

cdef struct TagQueue:  # the sends of one tag that have to wait for something
    uint64_t tag
    List held
    size_t started
    Send* newest  # of those that have started, until it finishes
    bint full  # until half of them have finished, so that the next ones start together
    Node node
    bint blocked

cdef struct Flush:
    Ticket ticket
    Node node
    uint64_t number  # that of the last send before it; once it is sent, its own
    uint64_t committed

cdef enum Eagerness:
    NOT_EAGER
    BUFFERED
    WRITTEN


@cython.final
@cython.no_gc
cdef class Outbox:
    cdef Link link
    cdef Writer writer
    cdef uint64_t credit, peer_max_buffered
    cdef List sends  # all that have not finished, in the order of calls
    cdef List queue  # of transfers, as are the tag_queues
    cdef List written
    cdef Table announced  # sends, by serial
    cdef Table tag_queues  # by tag
    cdef List ready_tags, blocked_tags
    cdef bint said_held
    cdef size_t unpaid, payable  # announcements that wait; those for which credit would do
    cdef uint64_t last_number
    cdef List waiting_flushes, sent_flushes
    cdef uint64_t last_flush
    cdef uint64_t committed, confirmed  # messages
    cdef bint lost_some
    cdef uint64_t messages, bytes

    cdef Eagerness send_eager(self, uint64_t tag, char* data, size_t size, bint at_once,
                              Verdict* verdict) noexcept nogil
    cdef void add(self, Send* send) noexcept nogil
    cdef void add_buffered(self, Send* send) noexcept nogil
    cdef void stop(self, Send* send, Status status) noexcept nogil
    cdef void stop_all(self, Status status, bint tell_peer) noexcept nogil
    cdef void add_flush(self, Flush* flush) noexcept nogil
    cdef bint is_idle(self) noexcept nogil
    cdef bint has_work(self) noexcept nogil
    cdef bint has_chores(self) noexcept nogil
    cdef bint pump(self) noexcept nogil
    cdef bint admit_next(self) noexcept nogil
    cdef bint admit(self, Send* send, bint sought) noexcept nogil
    cdef void line_up(self, Send* send) noexcept nogil
    cdef void start(self, Send* send) noexcept nogil
    cdef void stop_counting(self, Send* send) noexcept nogil
    cdef void forget(self, Send* send) noexcept nogil
    cdef void count(self, uint64_t tag, uint64_t size, int step) noexcept nogil
    cdef void finish_written(self) noexcept nogil
    cdef TagQueue* queue_for(self, uint64_t tag) noexcept nogil
    cdef bint may_go(self, TagQueue* tag_queue) noexcept nogil
    cdef void update(self, TagQueue* tag_queue) noexcept nogil
    cdef void block(self, TagQueue* tag_queue) noexcept nogil
    cdef Send* find(self, uint64_t serial) noexcept nogil
    cdef void on_request(self, uint64_t serial, uint64_t limit) noexcept nogil
    cdef void on_read_done(self, uint64_t serial, uint64_t offset, bint never) noexcept nogil
    cdef void on_credit(self, uint64_t amount) noexcept nogil
    cdef void release_credit(self) noexcept nogil
    cdef void on_seek(self, uint64_t tag) noexcept nogil
    cdef void on_flushed(self, uint64_t number) noexcept nogil
