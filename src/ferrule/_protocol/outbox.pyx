"""The sender's side of messages: eager or rendezvous, credit, order within a tag, and flushes.

A small message for which there is credit goes eagerly, in one frame. Any other is announced, and
starts at once if it is paid for, or else when the receiver asks for it.
"""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ferrule._base.lists cimport append, first, init_list, is_linked, pop, unlink
from ferrule._base.segments cimport copy_out
from ferrule._base.table cimport table_add, table_clear, table_get, table_remove
from ferrule._protocol cimport frames
from ferrule._protocol.frames cimport (
    COMMIT, MAX_EAGER, MAX_UNPAID, code_of, cost_of, is_reserved, table_size,
)
from ferrule._protocol.link cimport SUCCEEDED
from ferrule._protocol.writer cimport ANNOUNCED, AWAITING_READ, COMMITTING, IDLE, QUEUED

cdef enum:
    BUFFER_GOAL = 64 << 10  # frames are made until the send buffer holds this much
    CHEAP_WRITE = 2048  # where a write is no system call, the reader had better start early
    BYTES_PER_TURN = 2 << 20


cdef inline uint64_t size_of(Send* send) noexcept nogil:
    return send.transfer.source.size - table_size(send.parts)


cdef inline Send* first_send(List* transfers) noexcept nogil:
    cdef Transfer* transfer = <Transfer*>first(transfers)
    return <Send*>transfer.owner if transfer != NULL else NULL


@cython.final
@cython.no_gc
cdef class Outbox:
    def __init__(self, Link link, Writer writer, uint64_t peer_max_buffered):
        self.link, self.writer = link, writer
        self.credit = self.peer_max_buffered = peer_max_buffered
        init_list(&self.sends)
        init_list(&self.queue)
        init_list(&self.written)
        init_list(&self.ready_tags)
        init_list(&self.blocked_tags)
        init_list(&self.waiting_flushes)
        init_list(&self.sent_flushes)

    def __dealloc__(self):
        table_clear(&self.announced)
        table_clear(&self.tag_queues)

    # Calls

    cdef Eagerness send_eager(self, uint64_t tag, char* data, size_t size, bint at_once,
                              Verdict* verdict) noexcept nogil:
        """For a message that needs no `Send` unless it is BUFFERED: see `add_buffered`."""
        cdef uint64_t cost = cost_of(size, -1)
        cdef bint idle = not self.writer.has_output(), cheap = self.link.stream.cheap_peek, corks
        cdef char* place
        if size > MAX_EAGER or cost > self.credit or first(&self.queue) != NULL:
            return NOT_EAGER
        if self.link.size >= BUFFER_GOAL or table_get(&self.tag_queues, tag) != NULL:
            return NOT_EAGER
        self.credit -= cost
        self.count(tag, size, 1)
        if at_once and idle and not self.link.size:
            if not self.writer.write_at_once(frames.EAGER, tag, data, size):
                return WRITTEN
        elif (place := self.link.begin_frame(frames.EAGER, tag, size + 1)) != NULL:
            memcpy(place, data, size)
            place[size] = COMMIT
            corks = idle and not at_once and (self.link.size < CHEAP_WRITE or not cheap)
            self.link.corked = self.link.size if corks else 0
        verdict[0] = Verdict(self.link.flushed + self.link.size - 1, size)
        if self.link.fault.kind:
            verdict.position = <uint64_t>-1
        return BUFFERED

    cdef void add(self, Send* send) noexcept nogil:
        self.last_number += 1
        send.number = self.last_number
        send.transfer.owner, send.transfer.done_list = send, &self.written
        send.transfer.state = QUEUED
        append(&self.sends, &send.in_order, send)
        append(&self.queue, &send.transfer.node, &send.transfer)

    cdef void add_buffered(self, Send* send) noexcept nogil:
        """It stands for the eager messages whose verdicts it has, and ends when they have gone."""
        self.link.corked = 0
        self.add(send)
        self.writer.await_flush(&send.transfer)

    cdef void stop(self, Send* send, Status status) noexcept nogil:
        """The peer will see only those of its messages that have gone: `detail` counts them."""
        cdef Transfer* transfer = &send.transfer
        cdef size_t gone = self.writer.withdraw(transfer), index
        for index in range(gone, transfer.verdict_count):
            self.count(send.tag, transfer.verdicts[index].size, -1)
        if not transfer.verdict_count and send.started:
            self.count(send.tag, size_of(send), -1)
        self.forget(send)
        send.ticket.detail[0] = gone
        self.link.finish(
            send.ticket, SUCCEEDED if gone and gone == transfer.verdict_count else status
        )

    cdef void stop_all(self, Status status, bint tell_peer) noexcept nogil:
        """Unless it is told, the peer keeps a gap in a tag from looking like a withdrawal."""
        cdef Send* send
        cdef Flush* flush
        self.finish_written()
        while (send := <Send*>first(&self.sends)) != NULL:
            self.lost_some = True
            if tell_peer:
                self.stop(send, status)
                continue
            send.ticket.detail[0] = self.writer.count_flushed(&send.transfer)
            self.writer.release(&send.transfer)
            self.forget(send)
            self.link.finish(send.ticket, status)
        while (flush := <Flush*>pop(&self.waiting_flushes)) != NULL:
            self.link.finish(&flush.ticket, status)
        while not tell_peer and (flush := <Flush*>pop(&self.sent_flushes)) != NULL:
            self.link.finish(&flush.ticket, status)

    cdef void add_flush(self, Flush* flush) noexcept nogil:
        flush.number = self.last_number
        append(&self.waiting_flushes, &flush.node, flush)

    cdef bint is_idle(self) noexcept nogil:
        return first(&self.sends) == NULL and first(&self.waiting_flushes) == NULL

    # Progress

    cdef bint has_work(self) noexcept nogil:
        """Whether `pump` would write, given room."""
        return (
            self.writer.has_output()
            or first(&self.writer.sending) != NULL
            or first(&self.queue) != NULL
            or first(&self.ready_tags) != NULL
            or (first(&self.blocked_tags) != NULL and self.unpaid < MAX_UNPAID)
        )

    cdef bint has_chores(self) noexcept nogil:
        """Whether `pump` would do anything at all."""
        if first(&self.written) != NULL or first(&self.waiting_flushes) != NULL:
            return True
        return self.said_held or self.has_work()

    cdef bint pump(self) noexcept nogil:
        """Writes a bounded share of what is ready. Returns whether any of it went."""
        cdef uint64_t before = self.writer.written
        cdef bint room = True
        cdef Transfer* transfer
        self.finish_written()
        while room and self.has_work() and not self.link.fault.kind:
            self.link.corked = 0  # or a full buffer would be neither added to nor written
            while self.link.size < BUFFER_GOAL and self.admit_next():
                pass
            while self.link.size < BUFFER_GOAL and not self.writer.chunk_left:
                if (transfer := <Transfer*>first(&self.writer.sending)) == NULL:
                    break
                self.writer.frame_next()
                if transfer.state == AWAITING_READ and not self.link.fault.kind:
                    self.update(self.queue_for((<Send*>transfer.owner).tag))
                    self.admit_next()  # one that may now follow it goes in the same write
            if self.writer.has_output() and not self.link.fault.kind:
                room = self.writer.write_once() and self.writer.written - before < BYTES_PER_TURN
            self.finish_written()
        return self.writer.written != before

    cdef void finish_written(self) noexcept nogil:
        """Finishes the sends that the stream has taken, and sends the flushes behind them."""
        cdef Send* send
        cdef Flush* flush
        while (send := first_send(&self.written)) != NULL:
            unlink(&send.transfer.node)
            send.transfer.state = IDLE
            self.forget(send)
            send.ticket.detail[0] = send.transfer.verdict_count
            self.link.finish(send.ticket, SUCCEEDED)
        send = <Send*>first(&self.sends)
        while (flush := <Flush*>first(&self.waiting_flushes)) != NULL:
            if send != NULL and send.number <= flush.number:
                break
            self.last_flush += 1
            flush.number = self.last_flush
            flush.committed = self.committed if send == NULL else self.confirmed
            append(&self.sent_flushes, &flush.node, flush)
            self.link.frame(frames.FLUSH, flush.number)
        if self.said_held and first(&self.blocked_tags) == NULL:
            self.said_held = False
            self.link.frame(frames.NONE_HELD, 0)

    cdef bint admit_next(self) noexcept nogil:
        """Takes one waiting send a step further. Returns false if there is none."""
        cdef TagQueue* tag_queue = <TagQueue*>first(&self.ready_tags)
        cdef Send* send
        if tag_queue == NULL and self.unpaid < MAX_UNPAID:
            tag_queue = <TagQueue*>first(&self.blocked_tags)
        if tag_queue != NULL and not self.may_go(tag_queue):  # another tag has taken its credit
            self.update(tag_queue)
            return True
        if tag_queue != NULL:
            send = first_send(&tag_queue.held)
        elif (send := first_send(&self.queue)) == NULL:
            return False
        elif (tag_queue := <TagQueue*>table_get(&self.tag_queues, send.tag)) != NULL:
            append(&tag_queue.held, &send.transfer.node, &send.transfer)
            self.update(tag_queue)
            return True
        if self.admit(send, False):
            if tag_queue != NULL:
                self.update(tag_queue)
        elif tag_queue != NULL:
            self.block(tag_queue)
        elif (tag_queue := self.queue_for(send.tag)) != NULL:
            append(&tag_queue.held, &send.transfer.node, &send.transfer)
            self.block(tag_queue)
        return not self.link.fault.kind

    cdef bint admit(self, Send* send, bint sought) noexcept nogil:
        """Tells the peer of it, unless too many announcements wait."""
        cdef Transfer* transfer = &send.transfer
        cdef uint64_t total = transfer.source.size, cost = cost_of(size_of(send), send.parts)
        cdef bint paid = cost <= self.credit and not sought
        cdef uint64_t[3] arguments = [send.tag, size_of(send), frames.PAID if paid else 0]
        cdef char* place
        if not paid and not sought and self.unpaid >= MAX_UNPAID:
            return False
        unlink(&transfer.node)
        transfer.verdict.size = size_of(send)
        self.credit -= cost if paid else 0
        if paid and total <= MAX_EAGER and transfer.source.stage == NULL:
            place = self.link.begin_frame(code_of(frames.EAGER, send.parts), send.tag, total + 1)
            if place != NULL:
                copy_out(transfer.source, 0, place, total)
                place[total] = COMMIT
            self.count(send.tag, size_of(send), 1)
            transfer.verdict.position = self.link.flushed + self.link.size - 1
            transfer.verdicts, transfer.verdict_count = &transfer.verdict, 1
            self.writer.await_flush(transfer)
            return True
        self.writer.last_serial += 1
        transfer.serial, transfer.state = self.writer.last_serial, ANNOUNCED
        transfer.zero_copy = True
        if not table_add(&self.announced, transfer.serial, send):
            self.link.out_of_memory()
        if sought:
            arguments[2] = frames.SOUGHT
        self.link.frame(code_of(frames.ANNOUNCE, send.parts), transfer.serial, arguments, 3)
        if paid:
            self.line_up(send)
            self.start(send)
        else:
            send.unpaid, send.sought = True, sought
            self.unpaid += not sought
            self.payable += cost <= self.peer_max_buffered
            self.release_credit()
        return True

    cdef void line_up(self, Send* send) noexcept nogil:
        """It starts while earlier ones of its tag are being read, so it commits after them."""
        cdef TagQueue* tag_queue = <TagQueue*>table_get(&self.tag_queues, send.tag)
        cdef Send* newest = tag_queue.newest if tag_queue != NULL else NULL
        if newest != NULL and newest.transfer.state != COMMITTING:
            send.transfer.ahead, newest.transfer.behind = &newest.transfer, &send.transfer

    cdef void start(self, Send* send) noexcept nogil:
        """A later message that overtook it would be lost with it, if this process ended."""
        cdef TagQueue* tag_queue = self.queue_for(send.tag)
        if tag_queue != NULL:
            send.started = True
            self.count(send.tag, size_of(send), 1)
            tag_queue.newest = NULL if tag_queue.started and not send.transfer.ahead else send
            tag_queue.started += 1
            tag_queue.full |= tag_queue.started >= <size_t>self.link.memory.max_reads
            self.update(tag_queue)
        self.writer.send(&send.transfer, send.transfer.source.size)

    cdef void stop_counting(self, Send* send) noexcept nogil:
        if send.unpaid:
            send.unpaid = False
            self.unpaid -= not send.sought
            self.payable -= cost_of(size_of(send), send.parts) <= self.peer_max_buffered

    cdef void forget(self, Send* send) noexcept nogil:
        cdef TagQueue* tag_queue = <TagQueue*>table_get(&self.tag_queues, send.tag)
        unlink(&send.in_order)
        self.stop_counting(send)
        if send.transfer.serial:
            table_remove(&self.announced, send.transfer.serial)
        if tag_queue != NULL:
            tag_queue.started -= send.started
            tag_queue.full &= 2 * tag_queue.started > <size_t>self.link.memory.max_reads
            if tag_queue.newest == send:
                tag_queue.newest = NULL
            self.update(tag_queue)

    cdef void count(self, uint64_t tag, uint64_t size, int step) noexcept nogil:
        self.committed += step > 0  # a flush may have counted one that is then withdrawn
        if not is_reserved(tag):
            self.messages += step
            self.bytes += step * size

    # Queues of one tag

    cdef TagQueue* queue_for(self, uint64_t tag) noexcept nogil:
        cdef TagQueue* tag_queue = <TagQueue*>table_get(&self.tag_queues, tag)
        if tag_queue == NULL:
            tag_queue = <TagQueue*>calloc(1, sizeof(TagQueue))
            if tag_queue == NULL or not table_add(&self.tag_queues, tag, tag_queue):
                free(tag_queue)
                self.link.out_of_memory()
                return NULL
            tag_queue.tag = tag
            init_list(&tag_queue.held)
        return tag_queue

    cdef bint may_go(self, TagQueue* tag_queue) noexcept nogil:
        """Its first held send may follow those that are lent, if it is likely to be lent too."""
        cdef Send* send = first_send(&tag_queue.held)
        if send == NULL or not tag_queue.started:
            return send != NULL
        if tag_queue.full or tag_queue.newest == NULL or not tag_queue.newest.transfer.lent:
            return False
        if size_of(send) <= MAX_EAGER or size_of(send) < self.link.memory.min_message:
            return False
        return cost_of(size_of(send), send.parts) <= self.credit

    cdef void update(self, TagQueue* tag_queue) noexcept nogil:
        """Frees it, or makes it ready, if nothing holds it up."""
        if not self.may_go(tag_queue):
            unlink(&tag_queue.node)
            tag_queue.blocked = False
            if not tag_queue.started:
                table_remove(&self.tag_queues, tag_queue.tag)
                free(tag_queue)
        elif not is_linked(&tag_queue.node):
            append(&self.ready_tags, &tag_queue.node, tag_queue)

    cdef void block(self, TagQueue* tag_queue) noexcept nogil:
        """It waits for room among the announcements, or for the receiver to seek its tag."""
        append(&self.blocked_tags, &tag_queue.node, tag_queue)
        tag_queue.blocked = self.said_held = True
        self.link.frame(frames.HELD, tag_queue.tag)

    # Frames

    cdef Send* find(self, uint64_t serial) noexcept nogil:
        """NULL if it has been withdrawn."""
        if not 0 < serial <= self.writer.last_serial:
            self.link.broken("it named transfer %lu, which was never announced", serial)
        return <Send*>table_get(&self.announced, serial)

    cdef void on_request(self, uint64_t serial, uint64_t limit) noexcept nogil:
        cdef Send* send = self.find(serial)
        if send == NULL:
            return
        if not send.unpaid or not send.transfer.limit <= limit <= send.transfer.source.size:
            self.link.broken("it asked for %lu bytes of transfer %lu out of turn", limit, serial)
        elif limit < send.transfer.source.size:
            self.writer.send(&send.transfer, limit)
        else:
            self.stop_counting(send)
            self.start(send)

    cdef void on_read_done(self, uint64_t serial, uint64_t offset, bint never) noexcept nogil:
        cdef Send* send = self.find(serial)
        if send != NULL:
            self.writer.on_read_done(&send.transfer, offset, never)

    cdef void on_credit(self, uint64_t amount) noexcept nogil:
        if amount > self.peer_max_buffered - self.credit:
            self.link.broken("it returned credit that it was never given")
            return
        self.credit += amount
        self.release_credit()

    cdef void release_credit(self) noexcept nogil:
        """The receiver pays for announcements, and may need this to have enough."""
        if self.payable and self.credit:
            self.link.frame(frames.RELEASE, self.credit)
            self.credit = 0

    cdef void on_seek(self, uint64_t tag) noexcept nogil:
        cdef TagQueue* tag_queue = <TagQueue*>table_get(&self.tag_queues, tag)
        if tag_queue == NULL or not tag_queue.blocked:
            self.link.frame(frames.MISS, tag)
            return
        self.admit(first_send(&tag_queue.held), True)
        self.update(tag_queue)

    cdef void on_flushed(self, uint64_t number) noexcept nogil:
        cdef Flush* flush
        if not 0 < number <= self.last_flush:
            self.link.broken("it answered a flush that was not sent")
            return
        while (flush := <Flush*>first(&self.sent_flushes)) != NULL and flush.number <= number:
            unlink(&flush.node)
            self.confirmed = flush.committed
            self.link.finish(&flush.ticket, SUCCEEDED)
