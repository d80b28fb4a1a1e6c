cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.lists cimport List, Node
from ferrule._protocol.access cimport Accessor
from ferrule._protocol.frames cimport HEADER_SIZE
from ferrule._protocol.inbox cimport Inbox
from ferrule._protocol.link cimport Link, Status, Ticket
from ferrule._protocol.outbox cimport Outbox
from ferrule._protocol.reader cimport Reader
from ferrule._protocol.regions cimport Regions
from ferrule._protocol.stream cimport Cause, CauseKind, Stream
from ferrule._protocol.writer cimport Writer

cdef enum SessionState:
    OPEN
    CLOSING  # by either side; no more calls are taken
    DRAINING  # every call has ended, and what was sent is being seen off
    OVER

cdef struct Close:
    Ticket ticket
    Node node


@cython.final
@cython.no_gc
cdef class Session:
    cdef Link link
    cdef Stream stream
    cdef Writer writer
    cdef Outbox outbox
    cdef Inbox inbox
    cdef Regions regions
    cdef Accessor accessor
    cdef Reader reader

    cdef SessionState state
    cdef Cause refusal  # why calls are no longer taken
    cdef Cause ending  # why those under way have ended
    cdef bint aborted  # here, so that queued messages are not read either
    cdef bint undelivered  # the peer may lack something that was sent
    cdef List closes
    cdef bint closing_here, close_sent, close_answered
    cdef char* farewell  # the reason of an ABORT that takes the place of CLOSE
    cdef bint answers_late  # what a turn has read is answered only by `write_pending`
    cdef uint64_t moves  # grows with every turn that gets something done

    cdef double silence_timeout
    cdef double last_heard, last_traffic, pinged_at, quiet_since
    cdef uint64_t heard_seen, traffic_seen, left_seen, pings
    cdef bint plan_seen

    cdef inline uint64_t count_traffic(self) noexcept nogil:
        """A number that changes whenever anything but a ping comes or goes."""
        cdef uint64_t pings = self.pings + self.reader.pings + self.reader.answered_pings
        cdef uint64_t framed = self.reader.heard + self.writer.written + self.link.size
        return framed - HEADER_SIZE * pings + self.link.memory.moves

    cdef void progress(self, bint woken, Ticket* until) noexcept nogil
    cdef bint read(self, Ticket* until) noexcept nogil
    cdef bint copy(self) noexcept nogil
    cdef void write_pending(self) noexcept nogil
    cdef bint write(self) noexcept nogil
    cdef void send_close(self) noexcept nogil
    cdef int arm(self) noexcept nogil
    cdef bint is_busy(self) noexcept nogil
    cdef bint is_serving(self) noexcept nogil
    cdef bint is_midway(self) noexcept nogil
    cdef bint all_confirmed(self) noexcept nogil
    cdef void tick(self, double now) noexcept nogil
    cdef void keep_alive(self, double now) noexcept nogil
    cdef void see_off(self, double now) noexcept nogil
    cdef void close(self, Close* close, const char* farewell) noexcept nogil
    cdef void stop_close(self, Close* close) noexcept nogil
    cdef bint give_up(self) noexcept nogil
    cdef uint64_t count_delivery(self) noexcept nogil
    cdef void abort(self, const char* reason, size_t size) noexcept nogil
    cdef void send_abort(self, const char* reason, size_t size) noexcept nogil
    cdef void on_peer_closed(self) noexcept nogil
    cdef void end_calls(self, CauseKind kind, const char* text, bint delivered) noexcept nogil
    cdef void end(self, CauseKind kind, const char* text) noexcept nogil
    cdef void finish_closes(self, Status status) noexcept nogil
