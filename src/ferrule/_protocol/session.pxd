cimport cython
from libc.stdint cimport uint64_t

from ferrule._protocol.access cimport Access
from ferrule._protocol.frames cimport Spool
from ferrule._protocol.inbox cimport Inbox
from ferrule._protocol.link cimport Link
from ferrule._base.operation cimport Operation
from ferrule._protocol.outbox cimport Outbox
from ferrule._protocol.reader cimport Reader


cdef class Session:
    cdef readonly Link link
    cdef readonly object peer
    cdef Spool spool
    cdef Inbox inbox
    cdef Outbox outbox
    cdef Access access
    cdef Reader reader
    cdef uint64_t peer_max_message_size
    cdef readonly object refusal  # what a new send raises; None while the connection is open
    cdef readonly bint over  # the link is closed
    cdef bint aborted
    cdef bint closing
    cdef bint close_sent
    cdef bint close_answered
    cdef list closers
    cdef uint64_t moves  # counts the turns in which something moved

    cdef int enter(self) except -1
    cdef int leave(self) except -1
    cdef int release_link(self, error) except -1

    cdef int turn(self, Operation until) except -1
    cdef int arm(self) except -1
    cdef int push(self) except -1
    cdef bint read(self, Operation until) except -1
    cdef bint write(self) except -1
    cdef int on_peer_closed(self) except -1
    cdef int on_link_ended(self) except -1
    cdef int on_fault(self, error) except -1
    cdef int end(self, error, bint clean) except -1
    cdef bint close_delivered(self) except -1
    cdef bint stop_waiting_for_peer(self) except -1
    cdef int check_open(self) except -1
    cpdef progress(self)
