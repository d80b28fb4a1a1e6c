cimport cython
from libc.stdint cimport uint64_t

from ferrule._protocol.frames cimport Spool
from ferrule._protocol.link cimport Link
from ferrule._protocol.receiving cimport Message, Mode, Receive


@cython.final
@cython.no_gc
cdef class Mailbox:
    cdef Message message
    cdef Message last_message
    cdef Receive receiver
    cdef Receive last_receiver


@cython.final
@cython.no_gc
cdef class Inbox:
    cdef Link link
    cdef Spool spool
    cdef object peer
    cdef uint64_t max_message_size
    cdef uint64_t window
    cdef uint64_t charged  # credit that the peer has spent and not got back
    cdef uint64_t owed  # the part of it whose messages are gone
    cdef bint peer_starved
    cdef bint peer_done  # it will send no more, so it needs no credit
    cdef dict mailboxes
    cdef dict offers
    cdef list unasked  # offers that a receive waits for
    cdef list probes
    cdef void* oldest
    cdef void* newest
    cdef object error  # for a receive that finds no message
    cdef bint handed_over  # a waiting caller has its message
    cdef uint64_t messages
    cdef uint64_t bytes

    cdef int charge(self, uint64_t cost) except -1
    cdef int refund(self, uint64_t cost) except -1
    cdef int count(self, uint64_t tag, Py_ssize_t size) except -1
    cdef Message announce(self, uint64_t tag, uint64_t size, Py_ssize_t parts, bint started)
    cdef int on_offer(self, uint64_t tag, uint64_t serial, uint64_t size,
                      Py_ssize_t parts) except -1
    cdef Message on_start(self, uint64_t serial, bint paid)
    cdef int on_whole(self, Message message) except -1
    cdef int drop(self, Message message) except -1
    cdef int ask(self) except -1

    cdef Mailbox find(self, uint64_t tag)
    cdef object take(self, Mailbox box, Mode mode, Py_buffer* view)
    cdef int post(self, Receive receive) except -1
    cdef object collect(self, Receive receive)
    cdef int unpost(self, Receive receive) except -1
    cdef int refuse(self, error) except -1
    cdef int drop_unfinished(self, bint with_followers) except -1

    cdef Mailbox open_box(self, uint64_t tag)
    cdef int match(self, uint64_t tag, Mailbox box) except -1
    cdef int unlink(self, Mailbox box, Message message) except -1
    cdef int retire(self, Mailbox box, Receive receive) except -1
    cdef Message unclaimed(self, uint64_t tag)
    cdef Message oldest_unclaimed(self)
    cdef int answer_probes(self) except -1
