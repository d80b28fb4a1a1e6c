"""Calls a `Session` from Python as `ferrule._progress` does, but with no lock, thread or clock."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ferrule._base.buffers cimport CONTIGUOUS, READABLE, WRITABLE, Buffers
from ferrule._base.lists cimport first, following, pop, unlink
from ferrule._base.segments cimport copy_out
from ferrule._protocol.access cimport Access
from ferrule._protocol.frames cimport Key, Range, table_size
from ferrule._protocol.link cimport CANCELLED, ENDED, NOT_OPEN, PENDING, SUCCEEDED, Ticket
from ferrule._protocol.message cimport Message, Mode, Receive, free_message, needed_for_plan
from ferrule._protocol.outbox cimport BUFFERED, NOT_EAGER, Flush, Send
from ferrule._protocol.regions cimport Region
from ferrule._protocol.session cimport DRAINING, OPEN, OVER, Close, Session
from ferrule._protocol.stream cimport Stream
from ferrule._protocol.writer cimport Verdict

import struct

STATUSES = (
    "pending succeeded cancelled not_open ended too_small withdrawn plan_failed denied no_memory"
).split()
MODES = ["into", "new", "by_sizes", "by_first_part", "probe"]
CAUSES = [None, *"lost broken failed closed_here closed_by_peer aborted_here aborted".split()]


cdef Buffers held(buffers, int access):
    cdef Buffers result = Buffers.__new__(Buffers)
    for buffer in buffers:
        result.add(buffer, access)
    return result


cdef class Side:
    cdef Session session
    cdef readonly Stream stream
    cdef readonly set calls  # that have not finished
    cdef public object on_finish

    def __init__(self, Stream stream, max_buffered, max_message_size=1 << 30, silence_timeout=0):
        self.session = Session(
            stream, max_message_size, max_buffered, max_buffered, silence_timeout
        )
        self.stream, self.calls = stream, set()

    cdef leave(self):
        cdef Ticket* ticket
        cdef Call call
        self.session.write_pending()
        while (ticket := <Ticket*>pop(&self.session.link.finished)) != NULL:
            call = <Call>ticket.operation
            self.calls.remove(call)
            if self.on_finish is not None:
                self.on_finish(call)

    def progress(self):
        self.session.progress(True, NULL)
        self.leave()

    def tick(self, now):
        self.session.tick(now)
        self.leave()

    def abort(self, bytes reason=b""):
        self.session.abort(reason, len(reason))
        self.leave()

    def take_at_once(self, tag):
        """The number and bytes of a message that needs no operation, or None."""
        cdef Message* message = self.session.inbox.peek_complete(tag)
        cdef Py_ssize_t size
        cdef char* data
        taken = None
        if message != NULL:
            taken = message.number, message.memory[:message.size] if message.size else b""
            self.session.inbox.take_complete(message)
        elif self.session.state < DRAINING:
            if (size := self.session.reader.peek_eager(tag, &data)) >= 0:
                self.session.inbox.last_number += 1
                taken = self.session.inbox.last_number, data[:size]
                self.session.reader.take_eager(tag, size)
        self.leave()
        return taken

    def begin_plan(self):
        """A receive, and the number, size, table and first part of its message; or None."""
        cdef Receive* receive = self.session.inbox.begin_plan()
        cdef Message* message
        cdef uint64_t head
        if receive == NULL:
            return None
        message = receive.message
        head = needed_for_plan(message) - table_size(message.parts)
        plan = (
            <Call>receive.ticket.operation, message.number, message.size, sizes_of(message),
            message.memory[:head] if head else b"",
        )
        self.leave()
        return plan

    @property
    def would_sleep(self):
        return self.session.state == OVER or self.session.arm() != 0

    @property
    def is_open(self):
        return self.session.state == OPEN

    @property
    def is_draining(self):
        return self.session.state == DRAINING

    @property
    def is_over(self):
        return self.session.state == OVER

    @property
    def ending(self):
        return CAUSES[<int>self.session.ending.kind], self.session.ending.text.decode()

    @property
    def credit(self):
        return self.session.outbox.credit

    @property
    def budget(self):
        """What is charged, and what is spare."""
        return self.session.inbox.budget.charged, self.session.inbox.budget.spare

    @property
    def queued(self):
        """The tag of each message, the memory that it takes, and what it is charged."""
        cdef Message* message = <Message*>first(&self.session.inbox.arrivals)
        result = []
        while message != NULL:
            result.append((message.tag, message.capacity, message.charge))
            message = <Message*>following(&message.in_arrivals)
        return result

    @property
    def leftovers(self):
        """Counts that are all zero when nothing is under way."""
        cdef Session session = self.session
        return [
            session.outbox.unpaid, session.outbox.payable, session.outbox.announced.count,
            session.outbox.tag_queues.count, session.writer.offered, session.inbox.budget.unpaid,
            session.inbox.seeks, session.reader.transfers.count, session.reader.open_messages,
            session.regions.asked, session.regions.blocks, session.accessor.asked.count,
            session.accessor.blocks_asked, session.accessor.direct, session.is_midway(),
        ]


cdef sizes_of(Message* message):
    if message.parts < 0:
        return None
    return [message.table[index] for index in range(message.parts)]


cdef class Call:
    cdef readonly Side side
    cdef Ticket* ticket
    cdef Buffers buffers
    cdef dict __dict__

    cdef bint track(self, Side side, Ticket* ticket, bint needs_open=True):
        """Returns whether the session is to be given it."""
        self.side, self.ticket, ticket.operation = side, ticket, <void*>self
        side.calls.add(self)
        if needs_open and side.session.state != OPEN:
            side.session.link.finish(ticket, NOT_OPEN)
        return ticket.status == PENDING

    cdef stop(self):
        raise NotImplementedError

    def cancel(self):
        if self.ticket.status == PENDING:
            self.stop()
            self.side.leave()
        return self.ticket.status == CANCELLED

    @property
    def status(self):
        return STATUSES[<int>self.ticket.status]

    @property
    def detail(self):
        return self.ticket.detail[0], self.ticket.detail[1]


cdef class Sending(Call):
    cdef Ticket own_ticket
    cdef Send send

    def __init__(self, Side side, tag, buffers, in_parts=False):
        sizes = [memoryview(buffer).nbytes for buffer in buffers] if in_parts else []
        self.buffers = held([struct.pack(f"<{len(sizes)}Q", *sizes), *buffers], READABLE)
        self.send.ticket, self.send.tag = &self.own_ticket, tag
        self.send.parts = len(sizes) if in_parts else -1
        self.send.transfer.source = &self.buffers.segments
        if self.track(side, &self.own_ticket):
            side.session.inbox.budget.return_credit_if_due()
            side.session.outbox.add(&self.send)
        side.leave()

    cdef stop(self):
        self.side.session.outbox.stop(&self.send, CANCELLED)


cdef class Batch(Call):
    """Eager messages, which become an operation only with `follow`."""

    cdef Ticket own_ticket
    cdef Send send
    cdef Verdict verdicts[64]
    cdef readonly size_t count

    def __init__(self, Side side, tag):
        self.side, self.ticket = side, &self.own_ticket
        self.send.ticket, self.send.tag, self.send.parts = &self.own_ticket, tag, -1

    def add(self, bytes data, at_once=False):
        """Returns whether the message was taken."""
        cdef int outcome = NOT_EAGER
        if self.side.session.state == OPEN and self.count < 64:
            outcome = self.side.session.outbox.send_eager(
                self.send.tag, data, len(data), at_once, &self.verdicts[self.count]
            )
        self.count += outcome == BUFFERED
        self.side.leave()
        return outcome != NOT_EAGER

    def follow(self):
        cdef Session session = self.side.session
        self.send.transfer.verdicts, self.send.transfer.verdict_count = self.verdicts, self.count
        self.track(self.side, self.ticket, False)
        if self.count and session.state < DRAINING:
            session.outbox.add_buffered(&self.send)
        else:
            self.ticket.detail[0] = session.writer.count_flushed(&self.send.transfer)
            session.link.finish(
                self.ticket, SUCCEEDED if self.ticket.detail[0] == self.count else ENDED
            )
        self.side.leave()

    cdef stop(self):
        self.side.session.outbox.stop(&self.send, CANCELLED)


cdef class Receiving(Call):
    cdef Receive receive

    def __init__(self, Side side, tag, mode="new", into=None, holds=False):
        """A probe's tag may be None."""
        self.receive.mode, self.receive.holds = <Mode><int>MODES.index(mode), holds
        self.receive.tag, self.receive.any_tag = tag or 0, tag is None
        if into is not None:
            self.buffers = held([into], WRITABLE | CONTIGUOUS)
            self.receive.target = &self.buffers.segments
        self.track(side, &self.receive.ticket, False)
        side.session.inbox.post(&self.receive)
        side.leave()

    def __dealloc__(self):
        if self.receive.message != NULL and self.receive.ticket.status == SUCCEEDED:
            free_message(self.receive.message)

    cdef stop(self):
        self.side.session.inbox.stop(&self.receive, CANCELLED)

    def end_plan(self, number, buffers):
        """It fails if `buffers` is None. Returns whether the plan still applied."""
        cdef Buffers target = held(buffers or [], WRITABLE)
        applied = self.side.session.inbox.end_plan(
            &self.receive, number, &target.segments, buffers is None
        )
        if applied:
            self.buffers = target
        self.side.leave()
        return applied

    @property
    def message(self):
        """Its number, its bytes, and the sizes of its parts."""
        cdef Message* message = self.receive.message
        assert self.ticket.status == SUCCEEDED and message != NULL
        cdef bytearray data = bytearray(message.size)
        if self.receive.target != NULL:
            copy_out(self.receive.target, 0, data, message.size)
        elif message.size:
            memcpy(<char*>data, message.memory, message.size)
        return message.number, bytes(data), sizes_of(message)

    def collect(self):
        data = self.message[1]
        self.side.session.inbox.collect(&self.receive)
        free_message(self.receive.message)
        self.receive.message = NULL
        self.side.leave()
        return data

    def give_back(self):
        self.side.session.inbox.requeue(&self.receive)
        self.side.leave()


cdef class Flushing(Call):
    cdef Flush flush

    def __init__(self, Side side):
        if self.track(side, &self.flush.ticket):
            side.session.outbox.add_flush(&self.flush)
        side.leave()

    cdef stop(self):
        unlink(&self.flush.node)
        self.side.session.link.finish(self.ticket, CANCELLED)


cdef class Accessing(Call):
    cdef Access access
    cdef Send notice
    cdef Buffers notice_buffers
    cdef bytes blocks

    def __init__(self, Side side, bytes key, blocks, buffer, writing=False, notify=None, tag=0):
        self.buffers = held([buffer], READABLE if writing else WRITABLE | CONTIGUOUS)
        self.blocks = b"".join([struct.pack("<2Q", *block) for block in blocks])
        memcpy(&self.access.key, <char*>key, sizeof(Key))
        self.access.blocks, self.access.count = <Range*><char*>self.blocks, len(blocks)
        self.access.local, self.access.writing = &self.buffers.segments, writing
        if notify is not None:
            self.notice_buffers = held([notify], READABLE)
            self.notice.ticket, self.notice.tag, self.notice.parts = &self.access.ticket, tag, -1
            self.notice.transfer.source = &self.notice_buffers.segments
            self.access.notice = &self.notice
        if self.track(side, &self.access.ticket):
            side.session.accessor.add(&self.access)
        side.leave()

    cdef stop(self):
        self.side.session.accessor.stop(&self.access, CANCELLED)


cdef class Exposure(Call):
    cdef Region region

    def __init__(self, Side side, bytes key, buffers, writable=False):
        self.buffers = held(buffers, CONTIGUOUS | (WRITABLE if writable else READABLE))
        memcpy(&self.region.key, <char*>key, sizeof(Key))
        self.region.memory, self.region.writable = &self.buffers.segments, writable
        if self.track(side, &self.region.ticket):
            side.session.regions.expose(&self.region)
        side.leave()

    def revoke(self):
        self.side.session.regions.revoke(&self.region)
        self.side.leave()

    cdef stop(self):
        self.side.session.regions.revoke(&self.region)
        if self.ticket.status == PENDING:
            self.side.session.regions.release(&self.region)


cdef class Closing(Call):
    cdef Close close

    def __init__(self, Side side):
        self.track(side, &self.close.ticket, False)
        side.session.close(&self.close, NULL)
        side.leave()

    cdef stop(self):
        self.side.session.stop_close(&self.close)
