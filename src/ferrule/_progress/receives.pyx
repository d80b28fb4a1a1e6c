"""Starts receives and probes, makes the memory that large messages land in, and takes results.

A *plan* is the step, in Python, that makes or chooses the target of a receive once the size or the
description of its message is known. A finished receive owns its message until its caller has the
result. Until then the message can go back to its queue, so an interruption loses nothing.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ferrule._base.buffers cimport ANYWHERE, CONTIGUOUS, WRITABLE, check_tag
from ferrule._base.descriptors cimport generation
from ferrule._base.native cimport add_atomically, compare_and_swap, load_acquire, store_release
from ferrule._base.segments cimport Segments, add_segment
from ferrule._base.storage cimport new_bytearray
from ferrule._base.system cimport sched_yield
from ferrule._base.threads cimport Gil, take_gil
from ferrule._progress.reports cimport explain_queue
from ferrule._progress.staging cimport ring_for, stager_for
from ferrule._protocol cimport message as modes
from ferrule._protocol.frames cimport table_size
from ferrule._protocol.link cimport (
    CANCELLED, NOT_OPEN, PLAN_FAILED, SUCCEEDED, TOO_SMALL, WITHDRAWN,
)
from ferrule._protocol.message cimport Message, free_message, needed_for_plan
from ferrule._protocol.stream cimport BROKEN, set_cause
from ferrule._runtime.calls cimport on_service_thread

import array

from ferrule._base.errors import BufferTooSmall, ProtocolError, Withdrawn, blamed, fresh_copy
from ferrule._base.operation import cancelled_error

cdef enum:
    LONG_COPY = 1 << 20  # worth the risk of having to win the GIL back

cdef uint64_t RESERVED = 1ULL << 63
cdef modes.Mode[7] MODES = [
    modes.NEW, modes.INTO, modes.NEW, modes.BY_SIZES, modes.BY_FIRST_PART, modes.PROBE,
    modes.DISCARD,
]

cdef struct Outline:  # what a plan is made from
    uint64_t number, size
    int parts
    char* head  # the table of parts, and perhaps the first of them
    uint64_t head_size


cdef bytearray copy_of(char* data, uint64_t size):
    cdef bytearray made = new_bytearray(size)
    cdef char* into = PyByteArray_AS_STRING(made)
    if size > LONG_COPY:
        with nogil:
            memcpy(into, data, size)
    elif size:
        memcpy(into, data, size)
    return made


@cython.final
@cython.no_gc
cdef class Receiving(ChannelOperation):
    def __dealloc__(self):
        if self.receive.message != NULL and self.ticket.status == SUCCEEDED:
            free_message(self.receive.message)

    cdef void stop(self) noexcept nogil:
        self.channel.session.inbox.stop(&self.receive, CANCELLED)

    cdef bint holds_buffers(self) noexcept:
        return not self.settled and self.form in (INTO, PARTS_INTO, PLANNED)

    cdef Buffers plan(self, uint64_t size, list sizes, bytes head):
        """Makes or chooses the target for a message with parts of these sizes."""
        cdef Buffers target = Buffers.__new__(Buffers)
        cdef Buffers memory = target
        cdef size_t index
        with cython.critical_section(self):  # another thread may be cancelling it
            if self.settled:
                raise cancelled_error()
            argument, spans = self.argument, self.given.spans() if self.given is not None else []
            if self.ring is not None:
                memory, spans = self.given, [
                    (start, end - start) for start, end in zip(self.places, self.places[1:])
                ]
        blocks = None
        if self.form == WHOLE:
            outcome = buffers = new_bytearray(size)
        elif self.form == PARTS:
            outcome = buffers = [new_bytearray(part) for part in sizes]
        elif self.form == PLANNED:
            targets, outcome = argument(head, sizes[1:])
            buffers = [bytearray(len(head))]
            buffers += [bytearray(item) if type(item) is int else item for item in targets]
        else:
            outcome, buffers = sizes, ()
            blocks = None if memory is target else array.array("Q")
            if len(sizes) > len(spans):
                raise ValueError(
                    f"the message has {len(sizes)} parts but there are {len(spans)} buffers; "
                    "it is still queued"
                )
            for index, (start, room) in enumerate(spans[:len(sizes)]):
                if sizes[index] > room:
                    raise too_small(sizes[index], room, f"part {index} of ")
                if blocks is not None:
                    blocks.extend((start, sizes[index]))
                elif not add_segment(&target.segments, <char*><size_t>start, sizes[index]):
                    raise MemoryError
        target.add_all(buffers, WRITABLE | ANYWHERE)
        if blocks is None and target.size() != size:
            raise ValueError(f"the message has {size} bytes, which is not what was expected")
        if self.stager is not None:  # of a message that went away
            self.stager.close()
            self.stager = None
        if size and memory.on_device is not None:
            self.stage(target, memory, blocks)
        with cython.critical_section(self):
            if not self.settled:
                self.target, self.outcome = target, outcome
        return target

    cdef int stage(self, Buffers target, Buffers memory, blocks) except -1:
        cdef Stager stager = stager_for(self.channel, memory, blocks, self.ring, True)
        self.stager = target.stager = stager
        if not self.stopping:
            stager.start_draining(self, True)
        return 0

    cdef bint withdraw(self) except -1:
        """Cancels it. What has reached a device is read back first, for the message to keep."""
        cdef Stager stager
        with cython.critical_section(self):
            self.stopping, stager = True, self.stager
        try:
            if stager is not None and not self.is_finished():
                self.channel.check_not_forked()
                stager.save()
        finally:
            stopped = ChannelOperation.cancel(self)
        return stopped

    cdef object contents(self):
        cdef Message* message = self.receive.message
        cdef uint64_t offset = 0
        cdef int index
        if self.stager is not None:
            self.stager.finish(NULL if message.in_target else message.memory, message.size)
        if self.form == INTO:
            return message.size
        if self.form == PLANNED:
            return self.outcome()
        if self.receive.target != NULL:
            parts = self.outcome
        elif self.form == WHOLE:
            return copy_of(message.memory, message.size)
        elif message.parts < 0:
            parts = [copy_of(message.memory, message.size)]
        else:
            parts = []
            for index in range(message.parts):
                parts.append(copy_of(message.memory + offset, message.table[index]))
                offset += message.table[index]
        return parts if self.argument is None else self.argument(parts)

    cdef int settle(self) except -1:
        """Gives a finished receive its value or its error. Ctrl-C leaves that to be done again."""
        cdef uint64_t thread = PyThread_get_thread_ident()
        while not compare_and_swap(&self.busy, 0, thread):
            if load_acquire(&self.busy) == thread:  # a signal handler or a finalizer has come in
                return 0
            self.channel.check_not_forked()
            with nogil:
                sched_yield()
        try:
            if self.settled:
                return 0
            if self.receive.touched and self.given is not None:
                self.given.note_written()
            if self.ticket.status == PLAN_FAILED:
                self.error = self.failure
            if self.ticket.status != SUCCEEDED or self.form == FOUND:
                return self.conclude(True)
            try:
                self.value = self.contents()
            except Exception as error:
                self.error = error.with_traceback(None)
            return self.conclude(self.error is None)
        finally:
            store_release(&self.busy, False)

    cdef int conclude(self, bint keeps) except -1:
        """Frees its message or gives that back, and lets go of its buffers."""
        cdef Gil gil = Gil(NULL, False)
        cdef Channel channel = self.channel
        cdef Message* message = self.receive.message
        cdef bint broken = isinstance(self.error, ProtocolError)
        cdef bytes text = self.error.args[0].encode("ascii", "replace") if broken else b""
        cdef char* why = text
        if self.stager is not None and message != NULL and not keeps:
            self.stager.save()
        if channel.generation == generation and (
            broken or (message != NULL and (self.receive.holds or not keeps))
        ):
            channel.enter(&gil)
            if message != NULL and keeps:
                channel.session.inbox.collect(&self.receive)
            elif message != NULL:
                channel.session.inbox.requeue(&self.receive)
            if broken:
                channel.session.aborted = True
                set_cause(&channel.link.fault, BROKEN, why)
            channel.leave()
            take_gil(&gil)
        if self.receive.message != NULL:
            free_message(self.receive.message)
            self.receive.message = NULL
        if broken:
            self.error = blamed(channel.peer, self.error)
            store_release(&channel.failure_raised, True)
        with cython.critical_section(self):
            self.settled = True
            if self.given is not None:
                self.given.release()
            if self.target is not None:
                self.target.release()
            self.argument = self.outcome = self.failure = self.ring = None
        channel.reap()
        return 0

    cpdef result(self):
        self.settle()
        if not self.settled:
            raise RuntimeError("this thread is already taking the result of this operation")
        if self.ticket.status == SUCCEEDED and self.error is None:
            if self.form == FOUND:
                return self.ticket.detail[1], self.ticket.detail[0]
            return self.value
        if self.ticket.status == SUCCEEDED or self.ticket.status == PLAN_FAILED:
            raise fresh_copy(self.error)
        if self.ticket.status == TOO_SMALL:
            raise too_small(self.ticket.detail[0], self.ticket.detail[1], "")
        if self.ticket.status == WITHDRAWN:
            raise Withdrawn(
                f"{self.channel.peer} withdrew the message with tag {self.receive.tag} "
                "that probe reported"
            )
        self.check_status()

    def done(self):
        """Once the application knows that its buffer is filled, it has had the message."""
        if not self.is_finished():
            self.channel.refresh()
            make_plans(self.channel)
        if not self.is_finished():
            return False
        if self.holds_buffers():
            self.settle()
        return True

    def cancel(self):
        stopped = self.withdraw()
        if stopped or (self.holds_buffers() and not self.receive.holds):
            self.settle()
        return stopped

    def give_back(self):
        if not self.settled and not load_acquire(&self.busy):
            self.error = cancelled_error()
            self.conclude(False)

    def abandon(self):
        if self.channel.generation == generation:
            self.withdraw()
            if self.ticket.status == SUCCEEDED:
                self.give_back()
            else:
                self.settle()

    def drop(self):
        if self.settled:
            return
        if self.stager is not None and on_service_thread():  # which must not wait for a device
            self.channel.reactor.defer(self.abandon)
        else:
            self.abandon()

    def describe(self):
        if self.receive.tag >= RESERVED:
            return f"waiting for a message from {self.channel.peer}"
        return f"waiting for a message with tag {self.receive.tag} from {self.channel.peer}"

    def hindrance(self):
        return explain_queue(self.channel, self.receive.tag) if self.receive.tag < RESERVED else ""


cdef object too_small(uint64_t size, uint64_t room, str part):
    return BufferTooSmall(
        f"{part}the message has {size} bytes but the buffer has {room}; it is still queued", size
    )


cdef Receiving post(Channel channel, uint64_t tag, Form form, argument, bint holds):
    """With `holds`, the caller waits for it now, and makes its plan if it needs one. The next
    receive of its tag then gets nothing until that caller has taken its result.
    """
    cdef Receiving receiving = Receiving.__new__(Receiving)
    cdef Receive* receive = &receiving.receive
    cdef Gil gil = Gil(NULL, holds)
    cdef bint started
    channel.check_not_forked()
    if form == INTO or form == PARTS_INTO:
        receiving.given = Buffers.__new__(Buffers)
        try:
            hold_given(receiving, channel, form, argument)
        except BaseException:
            receiving.given.release()
            raise
    else:
        receiving.argument = argument
    if form == INTO:
        receive.target = (
            &receiving.given.segments if receiving.stager is None else &receiving.stager.segments
        )
        receive.ticket.detail[1] = receive.target.size
    receiving.form, receive.mode, receive.tag, receive.holds = form, MODES[<int>form], tag, holds
    receive.any_tag = form == FOUND and tag == RESERVED
    receiving.track(channel, &receive.ticket)
    channel.enter(&gil)
    if started := not channel.session.aborted:
        channel.session.inbox.post(receive)
    else:
        channel.link.finish(&receive.ticket, NOT_OPEN)
    channel.leave()
    take_gil(&gil)
    channel.reap()
    if not started and form != DISCARDED:
        receiving.result()
    if form == INTO and receiving.stager is not None:
        receiving.stager.start_draining(receiving, True)
    return receiving


cdef int hold_given(Receiving receiving, Channel channel, Form form, argument) except -1:
    cdef Buffers given = receiving.given
    if form == INTO:
        given.add(argument, WRITABLE | CONTIGUOUS | ANYWHERE)
        if given.on_device is not None:
            receiving.stager = stager_for(channel, given, None, None, True)
        return 0
    receiving.places = [0]
    for buffer in argument:
        given.add(buffer, WRITABLE | CONTIGUOUS | ANYWHERE)
        receiving.places.append(given.size())
    if given.on_device is not None:
        receiving.ring = ring_for(given, given.size())
    return 0


def start_receive(wrapper, Channel channel, tag, Form form, argument):
    """Gives it to the application's `Operation` in the same step, lest Ctrl-C orphan it."""
    wrapper._operation = post(channel, check_tag(tag), form, argument, False)


def start_reserved_receive(Channel channel, number):
    return post(channel, RESERVED | check_tag(number), WHOLE, None, False)


def discard(Channel channel, tag):
    """It takes its turn among the receives of its tag, and only the engine holds it."""
    post(channel, check_tag(tag), DISCARDED, None, False)


def start_probe(Channel channel, tag):
    """With None, for any tag."""
    return post(channel, RESERVED if tag is None else check_tag(tag), FOUND, None, False)


cdef Receive* begin_plan(Channel channel, Outline* outline) noexcept nogil:
    """Copies what the plan needs, since the message may be withdrawn meanwhile."""
    cdef Receive* receive = channel.session.inbox.begin_plan()
    cdef Message* message
    cdef uint64_t table
    if receive == NULL:
        return NULL
    add_atomically(&receive.ticket.references, 1)
    message, table = receive.message, table_size(receive.message.parts)
    outline[0] = Outline(message.number, message.size, message.parts, NULL, 0)
    outline.head_size = needed_for_plan(message)
    channel.link.expect_work(outline.head_size)
    outline.head = <char*>malloc(outline.head_size + 1)
    if outline.head != NULL and table:
        memcpy(outline.head, message.table, table)
        if outline.head_size > table:
            memcpy(outline.head + table, message.memory, outline.head_size - table)
    return receive


cdef int make_plans(Channel channel) except -1:
    """Gives a target to each receive that waits for one. Any thread may do it for any other."""
    cdef Gil gil = Gil(NULL, True)
    cdef Outline outline
    cdef Receive* receive
    cdef Receiving receiving
    while True:
        channel.enter(&gil)
        receive = begin_plan(channel, &outline)
        channel.leave()
        take_gil(&gil)
        if receive == NULL:
            return channel.reap()
        receiving = <Receiving>receive.ticket.operation
        if add_atomically(&receive.ticket.references, -1) == 0:
            Py_DECREF(receiving)
        make_plan(receiving, &outline)


cdef int make_plan(Receiving receiving, Outline* outline) except -1:
    cdef Channel channel = receiving.channel
    cdef Gil gil = Gil(NULL, True)
    cdef Buffers target = None
    cdef Segments* segments = NULL
    cdef uint64_t number = 0, table = table_size(outline.parts)  # no message has that number
    cdef bint failed = False, applied
    cdef int index
    try:
        if outline.head == NULL:
            raise MemoryError
        sizes = [(<uint64_t*>outline.head)[index] for index in range(outline.parts)]
        if outline.parts < 0:
            sizes = [outline.size]
        target = receiving.plan(outline.size, sizes, outline.head[table:outline.head_size])
        segments = &target.segments if receiving.stager is None else &receiving.stager.segments
        number = outline.number
    except Exception as error:
        failure = error.with_traceback(None)
        with cython.critical_section(receiving):
            receiving.failure = failure
        failed, number = True, outline.number
    finally:
        free(outline.head)
        channel.enter(&gil)
        applied = channel.session.inbox.end_plan(&receiving.receive, number, segments, failed)
        channel.leave()
        take_gil(&gil)
        if target is not None and not applied:
            target.release()
    return 0
