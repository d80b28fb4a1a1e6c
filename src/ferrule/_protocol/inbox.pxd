cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List
from ferrule._base.segments cimport Segments
from ferrule._base.table cimport Table
from ferrule._protocol.credit cimport Budget
from ferrule._protocol.frames cimport Range
from ferrule._protocol.link cimport Link, Status, Window
from ferrule._protocol.message cimport Mailbox, Message, Receive
from ferrule._protocol.stream cimport Copy


@cython.final
@cython.no_gc
cdef class Inbox:
    cdef Link link
    cdef Budget budget
    cdef uint64_t max_message_size
    cdef Table mailboxes  # by tag
    cdef List arrivals  # every queued message
    cdef List receives  # every receive and probe that waits
    cdef List any_probes
    cdef List unplanned  # receives whose target Python should choose now
    cdef size_t planning  # those for which it is doing so
    cdef bint plans_are_late  # so that messages do not wait for them
    cdef List wanted_reads, other_reads
    cdef int reading, awaited  # counts of messages
    cdef bint sender_holds  # sends that it has no room to announce
    cdef uint64_t seeks
    cdef Status ended  # what a receive gets that finds no message
    cdef uint64_t last_number
    cdef uint64_t messages, bytes

    cdef void post(self, Receive* receive) noexcept nogil
    cdef void stop(self, Receive* receive, Status status) noexcept nogil
    cdef void collect(self, Receive* receive) noexcept nogil
    cdef void requeue(self, Receive* receive) noexcept nogil
    cdef Message* peek_complete(self, uint64_t tag) noexcept nogil
    cdef bint has_unclaimed(self) noexcept nogil
    cdef void take_complete(self, Message* message) noexcept nogil
    cdef void count(self, uint64_t tag, uint64_t size, int step) noexcept nogil
    cdef Receive* begin_plan(self) noexcept nogil
    cdef bint end_plan(self, Receive* receive, uint64_t number, Segments* target,
                       bint failed) noexcept nogil
    cdef void end(self, Status status) noexcept nogil

    cdef Mailbox* mailbox_for(self, uint64_t tag) noexcept nogil
    cdef void match(self, Mailbox* box) noexcept nogil
    cdef void bind_ahead(self, Mailbox* box) noexcept nogil
    cdef void bind(self, Message* message, Receive* receive) noexcept nogil
    cdef void unbind(self, Message* message) noexcept nogil
    cdef void choose_destination(self, Message* message) noexcept nogil
    cdef void deliver(self, Message* message) noexcept nogil
    cdef void dequeue(self, Message* message) noexcept nogil
    cdef void finish(self, Receive* receive, Status status) noexcept nogil
    cdef void report(self, Message* message, List* probes) noexcept nogil
    cdef void discard(self, Message* message) noexcept nogil

    cdef Message* on_announce(self, uint64_t serial, uint64_t tag, uint64_t size, int parts,
                              uint64_t how) noexcept nogil
    cdef bint window(self, Message* message, Segments* own, Window* window) noexcept nogil
    cdef bint stalls(self, Message* message) noexcept nogil
    cdef void advance(self, Message* message, uint64_t size) noexcept nogil
    cdef void on_end(self, Message* message, bint committed) noexcept nogil
    cdef void on_held(self, uint64_t tag) noexcept nogil
    cdef bint on_seek_answered(self, uint64_t tag) noexcept nogil

    cdef void on_read(self, Message* message, uint64_t key, Range* ranges,
                      size_t count) noexcept nogil
    cdef Message* next_to_read(self) noexcept nogil
    cdef void start_reads(self) noexcept nogil
    cdef void start_read(self, Message* message) noexcept nogil
    cdef void on_copied(self, Copy* copy) noexcept nogil
    cdef void pause_read(self, Message* message) noexcept nogil
    cdef void end_read(self, Message* message, bint never) noexcept nogil
    cdef void set_awaited(self, Message* message, bint awaited) noexcept nogil
    cdef bint land(self, Message* message, uint64_t size) noexcept nogil
