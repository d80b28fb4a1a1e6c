"""One connection's life: turns of reading and writing, liveness, closing and failure.

Each side sends CLOSE when it has no more messages, and says in it whether it has seen the peer's.
The side that hears that it has been seen hangs up, and the other follows. So a close is confirmed
by the peer itself, and a stream that just ends is a lost peer.

Whoever has a session calls it under one lock, and calls `write_pending` before letting go of that.
"""

cimport cython
from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport memcpy, strdup, strlen

from ferrule._base.lists cimport append, first, init_list, pop, unlink
from ferrule._base.system cimport POLLERR
from ferrule._protocol cimport frames
from ferrule._protocol.link cimport CANCELLED, ENDED, NOT_OPEN, PENDING, SUCCEEDED
from ferrule._protocol.reader cimport HEAD
from ferrule._protocol.stream cimport (
    ABORTED_BY_PEER, ABORTED_HERE, CLOSED_BY_PEER, CLOSED_HERE, LOST, Copy, set_cause,
)

cdef enum:
    STEPS_PER_TURN = 1024
    BYTES_PER_TURN = 2 << 20

cdef double HANG_UP_GRACE = 1.0  # for the peer's last word, when nothing depends on it
cdef double DRAIN_TIMEOUT = 10.0  # for a peer that takes nothing


@cython.final
@cython.no_gc
cdef class Session:
    def __init__(self, Stream stream, uint64_t max_message_size, uint64_t max_buffered,
                 uint64_t peer_max_buffered, double silence_timeout):
        self.stream, self.silence_timeout = stream, silence_timeout
        self.link = Link(stream)
        self.writer = Writer(self.link)
        self.outbox = Outbox(self.link, self.writer, peer_max_buffered)
        self.inbox = Inbox(self.link, max_message_size, max_buffered)
        self.regions = Regions(self.link, self.writer)
        self.accessor = Accessor(self.link, self.writer, self.outbox)
        self.reader = Reader(self.link, self.inbox, self.outbox, self.regions, self.accessor)
        init_list(&self.closes)

    def __dealloc__(self):
        free(self.farewell)

    # Turns

    cdef void progress(self, bint woken, Ticket* until) noexcept nogil:
        """A bounded share of the work. It stops reading once a caller has its result."""
        cdef bint moved
        if self.state == OVER:
            return
        self.link.end_turn, self.link.corked = False, 0
        self.stream.progress(woken)
        moved = self.read(until)
        if self.reader.peer_closed and not self.inbox.ended:
            self.on_peer_closed()
        if self.state < DRAINING and not self.link.end_turn:
            moved |= self.copy()
        if self.reader.peer_aborted:
            self.end(ABORTED_BY_PEER, "")
        elif self.reader.peer_saw_close:
            self.end(CLOSED_BY_PEER, "")
        elif self.stream.fault.kind == LOST and self.reader.peer_closed:
            self.end(CLOSED_BY_PEER, "")
        elif self.stream.fault.kind:
            self.end(self.stream.fault.kind, self.stream.fault.text)
        elif not (moved and self.answers_late):
            moved |= self.write()
        self.moves += moved

    cdef bint read(self, Ticket* until) noexcept nogil:
        cdef size_t count, total = 0
        cdef char* data
        for _ in range(STEPS_PER_TURN):
            if self.state < DRAINING:
                count = self.reader.step()
            elif count := self.stream.peek(&data):
                self.stream.consume(count)
            total += count
            if count == 0 or total >= BYTES_PER_TURN or self.link.end_turn:
                break
            if until != NULL and until.status != PENDING:
                self.link.end_turn = True
                break
        return total > 0

    cdef bint copy(self) noexcept nogil:
        """Zero-copy reads, gets and puts. On shared memory, also a share of the peer's."""
        cdef uint64_t before = self.link.memory.moves
        cdef Copy* copy
        cdef int ended = 0
        self.inbox.start_reads()
        if not self.link.memory.busy or not self.link.memory.has_work():
            return False
        while ended < self.link.memory.max_reads:
            if (copy := self.link.memory.poll(self.link.gil)) == NULL:
                break
            if copy.for_message:
                self.inbox.on_copied(copy)
            else:
                self.accessor.on_copied(copy)
            ended += 1
        return ended or self.link.memory.moves != before

    cdef void write_pending(self) noexcept nogil:
        """Sends what a call has made ready, and acts on a fault."""
        if self.state != OVER:
            if self.state != OPEN or self.outbox.has_chores():
                self.moves += self.write()
            if self.link.fault.kind:
                self.end(self.link.fault.kind, self.link.fault.text)
        if self.link.memory.unflushed:
            self.link.memory.flush(self.link.gil)

    cdef bint write(self) noexcept nogil:
        cdef bint moved = self.outbox.pump()
        self.regions.forget_replied()
        if self.state == CLOSING and not self.close_answered:
            self.send_close()
            moved |= self.outbox.pump()
        return moved

    cdef void send_close(self) noexcept nogil:
        # The peer hangs up on our answer, and would drop its own to a flush.
        cdef bint answers = self.reader.peer_closed and first(&self.outbox.sent_flushes) == NULL
        if not self.outbox.is_idle() or not self.accessor.is_idle():
            return
        if self.farewell != NULL:
            self.send_abort(self.farewell, strlen(self.farewell))
            self.end_calls(CLOSED_HERE, "", True)
        elif answers or not self.close_sent:
            self.link.frame(frames.CLOSE, answers)
            self.close_sent, self.quiet_since = True, 0
            self.close_answered = self.link.muted = answers

    cdef int arm(self) noexcept nogil:
        """The poll events to sleep on, or 0 if a turn has work to do now."""
        cdef int events
        if self.state < DRAINING and self.reader.is_stalled():
            return POLLERR
        events = self.stream.arm(self.outbox.has_work())
        if self.state < DRAINING and self.link.memory.busy and self.link.memory.has_work():
            return 0
        return 0 if self.inbox.next_to_read() != NULL else events

    cdef bint is_busy(self) noexcept nogil:
        """Whether there is more to do than to wait for the next frame."""
        return self.state != OPEN or self.outbox.has_work() or self.is_midway() or (
            self.link.memory.busy and self.link.memory.has_work()
        )

    cdef bint is_serving(self) noexcept nogil:
        return self.regions.asked > 0

    cdef bint is_midway(self) noexcept nogil:
        """Whether the rest of a transfer is known to be on its way."""
        return (
            self.reader.phase != HEAD
            or self.inbox.awaited
            or first(&self.inbox.wanted_reads) != NULL
            or first(&self.inbox.other_reads) != NULL
            or self.accessor.direct
            or self.writer.chunk_left
            or self.writer.offered
        )

    # Timers

    cdef void tick(self, double now) noexcept nogil:
        cdef bint planning = first(&self.inbox.unplanned) != NULL or self.inbox.planning
        if self.state == OVER:
            return
        self.stream.tick(now)
        self.link.memory.tick()
        self.link.trim()
        self.inbox.plans_are_late, self.plan_seen = planning and self.plan_seen, planning
        self.progress(True, NULL)
        if self.state < DRAINING:
            self.keep_alive(now)
        if self.state == DRAINING or (self.state == CLOSING and self.close_sent):
            self.see_off(now)

    cdef void keep_alive(self, double now) noexcept nogil:
        """Pings are not traffic when they come from the peer, or only one side would send them."""
        cdef uint64_t traffic = self.reader.heard - frames.HEADER_SIZE * self.reader.pings
        cdef double limit = self.silence_timeout
        cdef char text[96]
        if self.reader.heard != self.heard_seen or not self.last_heard or self.reader.is_stalled():
            self.heard_seen, self.last_heard, self.pinged_at = self.reader.heard, now, 0
        if traffic + self.writer.written != self.traffic_seen or not self.last_traffic:
            self.traffic_seen, self.last_traffic = traffic + self.writer.written, now
        if limit and self.pinged_at and now - self.pinged_at >= limit:
            snprintf(text, sizeof(text), "it has not answered for %g s (silence_timeout)", limit)
            self.end(LOST, text)
        elif limit and not self.pinged_at and now - self.last_heard >= limit / 8:
            self.pinged_at = now
            self.link.frame(frames.PING, True)
            self.pings += 1
        elif 0 < self.stream.keepalive <= now - self.last_traffic and not self.link.size:
            self.link.frame(frames.PING, False)
            self.pings += 1

    cdef void see_off(self, double now) noexcept nogil:
        """Stops waiting for a peer that is stopped, once that loses nothing."""
        cdef uint64_t left = self.link.size + self.writer.chunk_left + self.stream.undelivered()
        if left < self.left_seen or not self.quiet_since:
            self.quiet_since = now
        self.left_seen = left
        if now - self.quiet_since < HANG_UP_GRACE:
            return
        if self.state == CLOSING:
            if self.reader.peer_closed or self.all_confirmed():
                self.end_calls(self.refusal.kind, "", True)
            elif first(&self.closes) == NULL and now - self.quiet_since > DRAIN_TIMEOUT:
                self.end_calls(self.refusal.kind, "", False)
        if self.state == DRAINING and not self.writer.has_output() and self.stream.shutdown():
            self.state = OVER
        elif self.state == DRAINING and now - self.quiet_since > DRAIN_TIMEOUT:
            self.stream.shutdown()
            self.state = OVER

    # The end

    cdef bint all_confirmed(self) noexcept nogil:
        return (
            self.outbox.is_idle()
            and not self.outbox.lost_some
            and self.outbox.confirmed == self.outbox.committed
        )

    cdef void close(self, Close* close, const char* farewell) noexcept nogil:
        """With a farewell, the peer is told of a failure once it has all that was sent."""
        if self.state >= DRAINING:
            if close != NULL:
                self.link.finish(&close.ticket, ENDED if self.undelivered else SUCCEEDED)
            return
        if close != NULL:
            append(&self.closes, &close.node, close)
        if self.state == OPEN:
            self.state, self.closing_here = CLOSING, True
            set_cause(&self.refusal, CLOSED_HERE, "")
            if farewell != NULL and (farewell := strdup(farewell)) == NULL:
                self.link.out_of_memory()
            self.farewell = <char*>farewell
            self.regions.stop_serving()

    cdef void stop_close(self, Close* close) noexcept nogil:
        """Gives up unfinished sends. What has been handed over is left to arrive."""
        if self.close_sent and (self.reader.peer_closed or self.all_confirmed()):
            self.end_calls(self.refusal.kind, "", True)
            return
        unlink(&close.node)
        self.link.finish(&close.ticket, CANCELLED)
        if not self.close_sent:
            self.send_abort(self.farewell, strlen(self.farewell) if self.farewell else 0)
        self.end_calls(CLOSED_HERE, "", False)
        self.undelivered = False  # its caller knows

    cdef bint give_up(self) noexcept nogil:
        """At exit. Returns whether all that was sent will still arrive."""
        cdef bint whole = self.outbox.is_idle() and self.accessor.is_idle()
        if self.state < DRAINING and not self.close_sent:
            self.send_abort(self.farewell, strlen(self.farewell) if self.farewell else 0)
            self.write()
        self.end_calls(CLOSED_HERE, "", False)
        self.state = OVER
        return self.stream.shutdown() and whole

    cdef uint64_t count_delivery(self) noexcept nogil:
        """A number that changes whenever the peer takes something."""
        cdef uint64_t pings = frames.HEADER_SIZE * (self.pings + self.reader.answered_pings)
        return self.writer.written - pings + self.link.memory.moves - 2 * self.stream.undelivered()

    cdef void abort(self, const char* reason, size_t size) noexcept nogil:
        self.aborted = True
        if self.state < DRAINING:
            set_cause(&self.refusal, ABORTED_HERE, "")
            if not self.close_sent:
                self.send_abort(reason, size)
            self.end_calls(ABORTED_HERE, "", False)
        self.undelivered = False

    cdef void send_abort(self, const char* reason, size_t size) noexcept nogil:
        cdef char* body = self.link.begin_frame(frames.ABORT, 0, size)
        if body != NULL and size:
            memcpy(body, reason, size)

    cdef void on_peer_closed(self) noexcept nogil:
        """If this side is closing too, its sends still go; otherwise they fail."""
        set_cause(&self.refusal, CLOSED_BY_PEER, "")
        if self.state == OPEN:
            self.state = CLOSING
            self.accessor.stop_all(NOT_OPEN)
            self.regions.stop_serving()
            self.outbox.stop_all(NOT_OPEN, True)
        self.inbox.end(NOT_OPEN)

    cdef void end_calls(self, CauseKind kind, const char* text, bint delivered) noexcept nogil:
        """Gives back every buffer. Only what is in the send buffer is still written."""
        if self.state >= DRAINING:
            return
        set_cause(&self.ending, kind, text)
        set_cause(&self.refusal, kind, text)
        self.state, self.quiet_since, self.undelivered = DRAINING, 0, not delivered
        self.link.muted, self.link.corked = True, 0
        self.reader.end()
        self.accessor.end(ENDED)
        self.outbox.stop_all(ENDED, False)
        self.regions.end()
        self.inbox.end(ENDED)
        self.finish_closes(SUCCEEDED if delivered else ENDED)

    cdef void end(self, CauseKind kind, const char* text) noexcept nogil:
        """The stream is of no more use."""
        cdef bint delivered = self.all_confirmed()
        if kind == CLOSED_BY_PEER:
            delivered = self.outbox.is_idle() or not self.closing_here
            kind = self.refusal.kind if delivered else CLOSED_BY_PEER
        self.end_calls(kind, text, delivered)
        self.state = OVER

    cdef void finish_closes(self, Status status) noexcept nogil:
        cdef Close* close
        while (close := <Close*>pop(&self.closes)) != NULL:
            self.link.finish(&close.ticket, status)
