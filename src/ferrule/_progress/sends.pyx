"""Starts sends and flushes. Arguments are checked first, so a bad one sends nothing."""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdlib cimport free, malloc

from ferrule._base.buffers cimport ANYWHERE, READABLE, Buffers, check_tag, hold, is_contiguous
from ferrule._base.lists cimport unlink
from ferrule._base.threads cimport Gil, take_gil, unlock
from ferrule._progress.channel cimport ChannelOperation
from ferrule._progress.reports cimport Obstacle, explain_obstacle, obstacle_to
from ferrule._progress.staging cimport Stager, stager_for
from ferrule._protocol.frames cimport MAX_EAGER, MAX_PARTS, table_size
from ferrule._protocol.link cimport CANCELLED, ENDED, NOT_OPEN, PENDING, SUCCEEDED, Ticket
from ferrule._protocol.outbox cimport BUFFERED, NOT_EAGER, WRITTEN, Eagerness, Flush, Outbox, Send
from ferrule._protocol.session cimport DRAINING, OPEN
from ferrule._protocol.writer cimport Verdict

from ferrule._base.devices import OnDevice
from ferrule._base.errors import MessageTooLarge
from ferrule._base.operation import finished

cdef enum:
    MAX_BATCH = 2048  # messages
    ON_DEVICE = 100  # beside the values of Eagerness

cdef uint64_t RESERVED = 1ULL << 63
cdef object NOTHING = object()


@cython.final
@cython.no_gc
cdef class Sending(ChannelOperation):
    cdef Ticket own_ticket
    cdef Send send
    cdef Buffers buffers
    cdef Verdict* verdicts  # of a batch
    cdef Obstacle obstacle  # when it was stopped

    def __dealloc__(self):
        free(self.verdicts)

    cdef Sending start(self, Channel channel, uint64_t tag, int parts):
        cdef Gil gil = Gil(NULL, False)
        cdef bint started
        cdef Stager stager = None
        try:
            channel.check_not_forked()
            check_size(channel, self.buffers.size() - table_size(parts))
            if self.buffers.on_device is not None:
                stager = stager_for(channel, self.buffers, None, None, False)
        except BaseException:
            self.buffers.release()
            raise
        self.send.ticket, self.send.tag, self.send.parts = &self.own_ticket, tag, parts
        self.send.transfer.source = &self.buffers.segments if stager is None else &stager.segments
        self.track(channel, &self.own_ticket)
        channel.enter(&gil)
        if started := channel.session.state == OPEN:
            channel.session.inbox.budget.return_credit_if_due()
            channel.session.outbox.add(&self.send)
        else:
            channel.link.finish(self.ticket, NOT_OPEN)
        channel.leave()
        take_gil(&gil)
        self.check_started(started)
        if stager is not None:
            stager.start_filling(self, &self.send.transfer)
        return self

    cdef Sending follow(self, Channel channel, uint64_t tag, Verdict* verdicts, size_t count):
        """Waits for eager messages that are in the send buffer."""
        cdef Gil gil = Gil(NULL, False)
        self.send.ticket, self.send.tag, self.send.parts = &self.own_ticket, tag, -1
        self.send.transfer.verdicts, self.send.transfer.verdict_count = verdicts, count
        self.track(channel, &self.own_ticket)
        channel.enter(&gil)
        if channel.session.state < DRAINING:
            channel.session.outbox.add_buffered(&self.send)
        else:
            self.ticket.detail[0] = channel.session.writer.count_flushed(&self.send.transfer)
            channel.link.finish(self.ticket, SUCCEEDED if self.ticket.detail[0] == count else ENDED)
        channel.leave()
        take_gil(&gil)
        channel.reap()
        return self

    cdef void stop(self) noexcept nogil:
        self.obstacle = obstacle_to(self.channel.session.outbox, &self.send)
        self.channel.session.outbox.stop(&self.send, CANCELLED)

    cdef bint holds_buffers(self) noexcept:
        return self.buffers is not None and (self.buffers.count or self.buffers.device_size)

    cdef int let_go(self) except -1:
        if self.buffers is not None:
            self.buffers.release()
        return 0

    def describe(self):
        tag = f" with tag {self.send.tag}" if self.send.tag < RESERVED else ""
        fate = ", which will not see the message" if self.was_cancelled() else ""
        return f"sending{tag} to {self.channel.peer}{fate}"

    def hindrance(self):
        cdef Gil gil = Gil(NULL, False)
        cdef Channel channel = self.channel
        cdef Outbox outbox = channel.session.outbox
        cdef Obstacle obstacle
        channel.check_not_forked()
        channel.enter(&gil)
        obstacle = self.obstacle
        if self.ticket.status == PENDING:
            obstacle = obstacle_to(outbox, &self.send)
        unlock(&channel.mutex)
        take_gil(&gil)
        return explain_obstacle(channel, obstacle)


cdef int check_size(Channel channel, uint64_t size) except -1:
    if size > channel.peer_max_message_size:
        raise MessageTooLarge(
            f"the message has {size} bytes but {channel.peer} takes at most "
            f"{channel.peer_max_message_size}; split it, or raise max_message_size there"
        )
    return 0


cdef inline int send_eager(Channel channel, uint64_t tag, char* data, size_t size, bint at_once,
                           Verdict* verdict) except -1:
    cdef Gil gil = Gil(NULL, False)
    cdef Eagerness outcome = NOT_EAGER
    if size > MAX_EAGER or size > channel.peer_max_message_size:
        return NOT_EAGER
    channel.check_not_forked()
    channel.enter(&gil)
    if channel.session.state == OPEN:
        outcome = channel.session.outbox.send_eager(tag, data, size, at_once, verdict)
        if channel.session.stream.resets:
            channel.session.inbox.budget.return_credit_if_due()
    channel.leave()
    take_gil(&gil)
    return outcome


cdef int try_eager(Channel channel, data, uint64_t tag, bint at_once, Verdict* verdict,
                   Py_buffer* view) except -1:
    """If it returns NOT_EAGER, the caller has `view` to release."""
    cdef int outcome = NOT_EAGER
    if type(data) is bytes:
        outcome = send_eager(
            channel, tag, PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data), at_once, verdict
        )
        if outcome == NOT_EAGER:
            hold(data, view, READABLE)
        return outcome
    try:
        hold(data, view, READABLE)
    except OnDevice:
        return ON_DEVICE
    try:
        if is_contiguous(view):
            outcome = send_eager(channel, tag, <char*>view.buf, view.len, at_once, verdict)
    except BaseException:
        PyBuffer_Release(view)
        raise
    if outcome != NOT_EAGER:
        PyBuffer_Release(view)
    return outcome


cdef Sending sending_of(Py_buffer* view):
    cdef Sending sending
    try:
        sending = Sending.__new__(Sending)
        sending.buffers = Buffers.__new__(Buffers)
    except MemoryError:
        PyBuffer_Release(view)
        raise
    sending.buffers.take_over(view)
    return sending


cdef Sending sending_from_device(data):
    cdef Sending sending = Sending.__new__(Sending)
    sending.buffers = Buffers.__new__(Buffers)
    sending.buffers.add_from_device(data, READABLE)
    return sending


cdef Operation send_buffer(Channel channel, data, uint64_t tag):
    """Returns None if the stream has taken the message already."""
    cdef Py_buffer view
    cdef Verdict verdict
    cdef Sending sending
    cdef int outcome = try_eager(channel, data, tag, True, &verdict, &view)
    if outcome == WRITTEN:
        return None
    if outcome == NOT_EAGER:
        return sending_of(&view).start(channel, tag, -1)
    if outcome == ON_DEVICE:
        return sending_from_device(data).start(channel, tag, -1)
    sending = Sending.__new__(Sending)
    sending.send.transfer.verdict = verdict
    return sending.follow(channel, tag, &sending.send.transfer.verdict, 1)


def start_send(Channel channel, data, tag):
    return send_buffer(channel, data, check_tag(tag)) or finished()


def start_reserved_send(Channel channel, data, number):
    return send_buffer(channel, data, RESERVED | check_tag(number)) or finished()


def start_send_parts(Channel channel, buffers, tag, encode=None):
    """With `encode`, a function from `buffers` to the parts, a part may be a list of buffers."""
    cdef uint64_t number = check_tag(tag), before
    cdef Sending sending = Sending.__new__(Sending)
    cdef list parts = list(buffers) if encode is None else encode(buffers)
    cdef Py_ssize_t index
    if len(parts) > MAX_PARTS:
        raise MessageTooLarge(f"a message has at most {MAX_PARTS} parts, not {len(parts)}")
    table = bytearray(table_size(len(parts)))
    sending.buffers = Buffers.__new__(Buffers)
    try:
        sending.buffers.add(table, READABLE)
        for index in range(len(parts)):
            before = sending.buffers.size()
            if encode is None:
                sending.buffers.add(parts[index], READABLE | ANYWHERE)
            else:
                sending.buffers.add_all(parts[index], READABLE | ANYWHERE)
            (<uint64_t*>PyByteArray_AS_STRING(table))[index] = sending.buffers.size() - before
    except BaseException:
        sending.buffers.release()
        raise
    return sending.start(channel, number, len(parts))


@cython.final
cdef class Batches:
    """The operations of one `send_many`, each of which has to end before the next is asked for.

    A message is copied as it is taken, so an iterator may reuse its buffer, and the send buffer is
    flushed on a timer, so an iterator may take its time.
    """

    cdef Channel channel
    cdef uint64_t tag
    cdef object messages
    cdef object postponed  # a message that could not join the last batch
    cdef object error  # to be raised once those before it have gone
    cdef Sending current
    cdef uint64_t earlier

    def __init__(self, Channel channel, messages, tag):
        self.channel, self.tag = channel, check_tag(tag)
        if isinstance(messages, (str, bytes, bytearray, memoryview)):
            raise TypeError("send_many takes several messages, such as a list of bytes")
        self.messages, self.postponed = iter(messages), NOTHING

    @property
    def sent(self):
        """Cancels what is unfinished."""
        if self.current is None:
            return self.earlier
        self.current.abandon()
        return self.earlier + self.current.ticket.detail[0]

    def __iter__(self):
        return self

    def __next__(self):
        if self.current is not None:
            self.earlier, self.current = self.earlier + self.current.ticket.detail[0], None
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        self.start_next()
        if self.current is None:
            raise StopIteration
        return self.current

    cdef int start_next(self) except -1:
        cdef Sending batch = Sending.__new__(Sending)
        cdef size_t count = 0
        cdef int outcome
        cdef Py_buffer view
        batch.verdicts = <Verdict*>malloc(MAX_BATCH * sizeof(Verdict))
        if batch.verdicts == NULL:
            raise MemoryError
        try:
            while count < MAX_BATCH:
                message, self.postponed = self.postponed, NOTHING
                if message is NOTHING and (message := next(self.messages, NOTHING)) is NOTHING:
                    break
                outcome = try_eager(
                    self.channel, message, self.tag, False, &batch.verdicts[count], &view
                )
                if outcome == BUFFERED:
                    count += 1
                    continue
                if count:
                    self.postponed = message
                    if outcome != ON_DEVICE:
                        PyBuffer_Release(&view)
                elif outcome == ON_DEVICE:
                    self.current = sending_from_device(message).start(self.channel, self.tag, -1)
                else:
                    self.current = sending_of(&view).start(self.channel, self.tag, -1)
                break
        except Exception as error:
            if not count:
                raise
            self.error = error
        finally:
            if count:
                self.current = batch.follow(self.channel, self.tag, batch.verdicts, count)
        return 0


@cython.final
@cython.no_gc
cdef class Flushing(ChannelOperation):
    cdef Flush flush

    cdef void stop(self) noexcept nogil:
        unlink(&self.flush.node)
        self.channel.link.finish(self.ticket, CANCELLED)

    def describe(self):
        return f"waiting for {self.channel.peer} to confirm what was sent"


def start_flush(Channel channel):
    cdef Flushing flushing = Flushing.__new__(Flushing)
    cdef Gil gil = Gil(NULL, False)
    cdef bint started
    channel.check_not_forked()
    flushing.track(channel, &flushing.flush.ticket)
    channel.enter(&gil)
    if started := channel.session.state == OPEN:
        channel.session.outbox.add_flush(&flushing.flush)
    else:
        channel.link.finish(flushing.ticket, NOT_OPEN)
    channel.leave()
    take_gil(&gil)
    flushing.check_started(started)
    return flushing
