"""One connection's life: turns of reading and writing, closing, and failure.

Each side sends CLOSE when it has no more messages, and says in it whether it has seen the peer's.
Only the side that hears it has been seen closes the link, and the other follows. So no link is
closed over unread bytes, which on TCP could lose them, and a link that just ends is a lost peer.
"""

cimport cython

from ferrule._protocol.frames cimport CLOSE

from ferrule._base.errors import Closed, Error, PeerLost, ProtocolError, fresh_copy
from ferrule._base.operation import cancelled_error

cdef enum:
    STEPS_PER_TURN = 512
    BYTES_PER_TURN = 2 << 20


@cython.no_gc
cdef class Closer(Operation):
    def cancel(self):
        return not self.finished and self.channel.cancel_close(self)

    def describe(self):
        return f"closing, so the connection to {self.channel.peer} was aborted with data unsent"


cdef class Session:
    """A subclass that threads share makes `enter` and `leave` a lock."""

    def __init__(self, Link link, peer, max_message_size, max_buffered,
                 peer_max_message_size, peer_max_buffered):
        self.link = link
        self.peer = peer
        self.spool = Spool()
        self.inbox = Inbox(link, self.spool, peer, max_message_size, max_buffered)
        self.outbox = Outbox(link, self.spool, peer_max_buffered)
        self.access = Access(link, self.spool, self.outbox, peer)
        self.reader = Reader(link, self.spool, self.inbox, self.outbox, self.access)
        self.peer_max_message_size = peer_max_message_size
        self.closers = []

    cdef int enter(self) except -1:
        return 0

    cdef int leave(self) except -1:
        return 0

    cdef int release_link(self, error) except -1:
        self.link.close()
        return 0

    cdef int check_open(self) except -1:
        if self.refusal is not None:
            raise fresh_copy(self.refusal)
        return 0

    cpdef progress(self):
        self.enter()
        try:
            self.turn(None)
        finally:
            self.leave()

    cdef int turn(self, Operation until) except -1:
        """A bounded share of the work, which stops reading once a caller has its message."""
        cdef bint moved
        if self.over:
            return 0
        try:
            moved = self.link.work()
            moved |= self.read(until)
            if self.reader.peer_closed and not self.close_answered:
                self.on_peer_closed()
            if self.access.busy:
                moved |= self.access.work()
            if self.reader.peer_saw_close or self.link.ended is not None:
                self.on_link_ended()
            else:
                moved |= self.write()
                if self.link.registers:
                    self.reader.prepare_for_loan()
            self.moves += moved
        except (OSError, MemoryError) as error:
            self.on_fault(error)
        return 0

    cdef int arm(self) except -1:
        """The poll events to sleep on, or 0 if a turn has work to do now."""
        if self.link.ended is not None or (self.reader.loan_size and not self.link.fetch_pending):
            return 0
        return self.link.arm(self.outbox.writing())

    cdef int push(self) except -1:
        """The writing part of a turn."""
        if not self.over:
            try:
                self.moves += self.write()
            except (OSError, MemoryError) as error:
                self.on_fault(error)
        return 0

    cdef bint read(self, Operation until) except -1:
        cdef Py_ssize_t count, total = 0
        self.inbox.handed_over = False
        for _ in range(STEPS_PER_TURN):
            count = self.reader.step()
            total += count
            if count == 0:
                self.reader.send_receipt()
            if count == 0 or total >= BYTES_PER_TURN or self.reader.peer_saw_close:
                break
            if self.inbox.handed_over or (until is not None and until.finished):
                break
        if self.inbox.unasked:
            self.inbox.ask()
        return total > 0

    cdef bint write(self) except -1:
        cdef bint moved = self.outbox.pump()
        cdef bint may_answer
        if self.refusal is None or self.close_answered:
            return moved
        # The peer hangs up on our answer, and would drop its own to a flush, a get or a put.
        may_answer = self.reader.peer_closed and not (self.outbox.flushes or self.access.asked)
        if self.close_sent and not may_answer:
            return moved
        # The answer to a CLOSE may end the link at once, so no send may be left to settle.
        if self.outbox.all_sent() and not (self.access.waiting or self.access.direct):
            self.close_sent = True
            self.close_answered = may_answer
            self.spool.header(CLOSE, 0, self.close_answered)
            moved |= self.outbox.pump()
        return moved

    cdef int on_peer_closed(self) except -1:
        """If this side is closing too, its sends still go; otherwise they fail."""
        error = Closed(f"{self.peer} closed the connection")
        self.inbox.peer_done = True
        if self.refusal is None:
            self.refusal = error
            self.access.abandon(error)
            self.access.regions.stop_serving()
            self.outbox.stop_sending(error)
        if self.inbox.error is None:
            self.inbox.refuse(self.refusal)
        return 0

    cdef int on_link_ended(self) except -1:
        if self.reader.peer_closed:
            return self.end(self.refusal, True)
        return self.end(PeerLost(f"lost {self.peer}: {self.link.ended}"), False)

    cdef int on_fault(self, error) except -1:
        # Not str(error), which would raise a pending Ctrl-C and leave the fault unhandled.
        reason = "out of memory" if isinstance(error, MemoryError) else error.args[-1]
        if isinstance(error, ProtocolError):
            return self.end(ProtocolError(f"{self.peer} broke the protocol: {reason}"), False)
        return self.end(Error(f"the connection to {self.peer} failed: {reason}"), False)

    cdef int end(self, error, bint clean) except -1:
        cdef bint delivered
        if self.over:
            return 0
        if clean:
            delivered = self.outbox.all_sent()
        else:
            delivered = self.closers and self.close_delivered()
        self.over = self.inbox.peer_done = True
        if self.refusal is None:
            self.refusal = error
        self.release_link(error)  # first, so that no buffer is in use when it is given back
        if self.reader.transfer is not None:
            self.reader.transfer.withdraw()
        self.reader.small = self.reader.transfer = None
        self.access.abandon(error)
        self.access.asked.clear()  # they refer to us, in a cycle that the collector cannot see
        self.access.regions.abandon()
        self.outbox.abandon(error, self.reader.peer_saw_close)
        if self.inbox.error is None:
            self.inbox.error = error
        self.inbox.drop_unfinished(not clean)
        self.inbox.refuse(error)
        while self.closers:
            if delivered:
                (<Operation>self.closers.pop()).succeed()
            else:
                (<Operation>self.closers.pop()).fail(error)
        return 0

    cdef bint close_delivered(self) except -1:
        """Whether our CLOSE, and so all before it, has reached the peer's host."""
        try:
            return self.close_sent and not self.outbox.writing() and self.link.delivered()
        except OSError:  # which has ended the link
            return False

    def close(self):
        """Returns an operation that ends when the peer has all that was sent."""
        cdef Closer closer = Closer.__new__(Closer)
        closer.channel = self
        self.enter()
        try:
            self.turn(None)  # a loss that has already happened is not this call's failure
            if self.over:
                closer.succeed()
            else:
                self.closers.append(closer)
                self.closing = True
                if self.refusal is None:
                    self.refusal = Closed(f"the connection to {self.peer} is closed")
                self.access.regions.stop_serving()
                self.push()
        finally:
            self.leave()
        return closer

    cdef bint stop_waiting_for_peer(self) except -1:
        """A peer that is stopped or busy need not answer a CLOSE that is sure to reach it."""
        if not self.close_delivered():
            return False
        self.access.regions.abandon()
        self.inbox.refuse(self.refusal)
        while self.closers:
            (<Operation>self.closers.pop()).succeed()
        return True

    def cancel_close(self, Operation closer):
        self.enter()
        try:
            if closer.finished or self.stop_waiting_for_peer():
                return False
            self.closers.remove(closer)
            closer.fail(cancelled_error())
            self.end(self.refusal, False)
            return True
        finally:
            self.leave()

    def abort(self):
        self.enter()
        try:
            self.aborted = True
            self.end(Closed(f"the connection to {self.peer} was aborted by this side"), False)
        finally:
            self.leave()

    def counts(self):
        return {
            "messages_sent": self.outbox.messages,
            "bytes_sent": self.outbox.bytes,
            "messages_received": self.inbox.messages,
            "bytes_received": self.inbox.bytes,
            "bytes_buffered": self.inbox.charged - self.inbox.owed,
        }
