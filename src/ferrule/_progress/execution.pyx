"""Follows the steps of one collective at a time, on a group's channels, without Python.

It never waits. One thread at a time may advance it, and another may take over between two steps.
Its sends and receives are the protocol's own, with no operation around them.
"""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memmove, memset

from ferrule._base.lists cimport append, first, following, init_list, pop
from ferrule._base.reductions cimport Operator, reduce
from ferrule._base.segments cimport add_range, add_segment, clear_segments, copy_in, copy_out
from ferrule._base.storage cimport allocate
from ferrule._base.threads cimport drop_gil, unlock
from ferrule._progress.operands cimport address_of
from ferrule._protocol.link cimport CANCELLED, LONG_WORK, NOT_OPEN, PENDING, SUCCEEDED, TOO_SMALL
from ferrule._protocol.message cimport INTO, free_message
from ferrule._protocol.schedules cimport (
    COMBINE, COPY, DATA, OUT, ROLL_CALL, SEND, TURN, WAIT, list_steps,
)
from ferrule._protocol.session cimport OPEN

cdef enum:
    BOUNCE = 16 << 10

cdef uint64_t RESERVED = 1ULL << 63


cdef void start(Channel channel, Exchange* exchange, Gil* gil) noexcept nogil:
    cdef bint sends = exchange.step.action == SEND
    channel.enter(gil)
    if channel.session.aborted or (sends and channel.session.state != OPEN):
        channel.link.finish(&exchange.receive.ticket, NOT_OPEN)
    elif sends:
        channel.session.inbox.budget.return_credit_if_due()
        channel.session.outbox.add(&exchange.send)
    else:
        channel.session.inbox.post(&exchange.receive)
    channel.leave()


cdef bint has_ended(Channel channel, Exchange* exchange, Gil* gil) noexcept nogil:
    channel.enter(gil)
    cdef bint ended = exchange.receive.ticket.status != PENDING
    unlock(&channel.mutex)
    return ended


cdef void stop(Channel channel, Exchange* exchange, Gil* gil) noexcept nogil:
    channel.enter(gil)
    if exchange.receive.ticket.status != PENDING:
        pass
    elif exchange.step.action == SEND:
        channel.session.outbox.stop(&exchange.send, CANCELLED)
    else:
        channel.session.inbox.stop(&exchange.receive, CANCELLED)
    channel.leave()


@cython.final
@cython.no_gc
cdef class Execution:
    def __cinit__(self, int members):
        init_list(&self.pending)
        init_list(&self.spare)
        self.members, self.bell = members, Operation()
        self.channels = <void**>calloc(members, sizeof(void*))
        self.awaited = <void**>calloc(members, sizeof(void*))
        self.awaited_in = <uint64_t*>calloc(members, sizeof(uint64_t))
        self.operands = <char**>calloc(members, sizeof(char*))
        if not (self.channels and self.awaited and self.awaited_in and self.operands):
            raise MemoryError

    def __dealloc__(self):
        free(self.channels)
        free(self.awaited)
        free(self.awaited_in)
        free(self.operands)

    cdef void free_memory(self) noexcept nogil:
        """Between two calls."""
        while first(&self.spare) != NULL:
            free(pop(&self.spare))
        if self.scratch.size:
            free(self.scratch.items.start)
        clear_segments(&self.scratch)
        free(self.steps.items)
        self.steps = Steps(NULL, 0, 0, False)

    cdef void begin(self, Call* call) noexcept nogil:
        cdef char* memory
        self.call, self.stage, self.index = call, 0, 0
        if call.schedule.scratch > self.scratch.size:
            self.free_memory()
            if (memory := allocate(call.schedule.scratch)) == NULL:
                self.fault.trouble = NO_MEMORY
                return
            # The padding of blocks is sent, and must not show what the heap held.
            memset(memory, 0, call.schedule.scratch)
            add_segment(&self.scratch, memory, call.schedule.scratch)
        list_steps(&call.schedule, 0, &self.steps)

    cdef Progress advance(self, Wait* wait) noexcept nogil:
        cdef Step* step
        if self.call.schedule.data_size + self.call.schedule.out_size > 2 * LONG_WORK:
            drop_gil(&wait.gil)
        while not self.fault.trouble:
            if self.steps.short_of_memory:
                self.fault.trouble = NO_MEMORY
            elif self.index < self.steps.count:
                step = &self.steps.items[self.index]
                if step.action == WAIT:
                    if not self.sweep(step.due, wait):
                        return FAULTY if self.fault.trouble else WAITING
                elif step.action == TURN:
                    self.leg, self.index = step.due, self.index + 1
                    return STALLED
                elif step.action == COPY:
                    self.copy(step)
                elif step.action == COMBINE:
                    self.combine(step)
                else:
                    self.post(step, &wait.gil)
                self.index += 1
            elif self.stage + 1 < self.call.schedule.stages:
                self.stage, self.index = self.stage + 1, 0
                list_steps(&self.call.schedule, self.stage, &self.steps)
            else:
                self.call = NULL
                return DONE
        return FAULTY

    cdef void withdraw(self, Gil* gil) noexcept nogil:
        """Afterwards the call's buffers are not touched again.

        The latest goes first, or a message that one receive gave up would land in the next.
        """
        cdef Exchange* exchange
        while (exchange := <Exchange*>self.pending.previous.item) != NULL:
            stop(<Channel>self.channels[exchange.step.peer], exchange, gil)
            self.recycle(exchange)
        self.call = NULL

    cdef Segments* space(self, int which) noexcept nogil:
        if which == DATA:
            return self.call.data
        return self.call.out if which == OUT else &self.scratch

    cdef void fail(self, Trouble trouble, Step* step, uint64_t size) noexcept nogil:
        cdef uint64_t header = sizeof(Header) if step.flow == ROLL_CALL else 0
        cdef uint64_t earlier = step.earlier if trouble == OTHER_SIZE else 0
        if not self.fault.trouble:
            self.fault = Fault(
                trouble, step.peer, step.flow, earlier + size, earlier + header + step.size
            )

    # Messages

    cdef void post(self, Step* step, Gil* gil) noexcept nogil:
        cdef Exchange* exchange = <Exchange*>pop(&self.spare)
        cdef void* channel = self.channels[step.peer]
        cdef bint sends = step.action == SEND
        cdef Header* header = &self.call.header if sends else &self.heard
        cdef Trouble trouble = NO_TROUBLE
        if exchange == NULL and (exchange := <Exchange*>malloc(sizeof(Exchange))) == NULL:
            self.fail(NO_MEMORY, step, 0)
            return
        memset(exchange, 0, sizeof(Exchange))
        if step.flow == ROLL_CALL:
            add_segment(&exchange.memory, <char*>header, sizeof(Header))
        if not add_range(
            &exchange.memory, self.space(step.source.space), step.source.offset, step.size
        ):
            trouble = NO_MEMORY
        elif channel == NULL:
            trouble = ENDED
        elif sends and exchange.memory.size > (<Channel>channel).peer_max_message_size:
            trouble = TOO_LARGE
        if trouble:
            self.fail(trouble, step, exchange.memory.size)
            self.recycle(exchange)
            return
        exchange.step = step[0]
        exchange.receive.ticket.completion = &self.bell.completion
        exchange.receive.tag = exchange.send.tag = RESERVED | <uint64_t>step.flow
        exchange.receive.mode, exchange.receive.target = INTO, &exchange.memory
        exchange.send.ticket, exchange.send.parts = &exchange.receive.ticket, -1
        exchange.send.transfer.source = &exchange.memory
        append(&self.pending, &exchange.node, exchange)
        start(<Channel>channel, exchange, gil)

    cdef bint sweep(self, uint64_t due, Wait* wait) noexcept nogil:
        """Returns whether all that are due have ended well. Every channel in use is listed."""
        cdef Exchange* exchange = <Exchange*>first(&self.pending)
        cdef Exchange* later
        cdef Ticket* until = NULL
        cdef size_t count = 0
        cdef int peer
        self.sweeps += 1
        while exchange != NULL:
            later, peer = <Exchange*>following(&exchange.node), exchange.step.peer
            if has_ended(<Channel>self.channels[peer], exchange, &wait.gil):
                self.check(exchange)
                self.recycle(exchange)
            else:
                if exchange.step.due <= due:
                    until = &exchange.receive.ticket
                if self.awaited_in[peer] != self.sweeps:
                    self.awaited_in[peer], self.awaited[count] = self.sweeps, self.channels[peer]
                    count += 1
            exchange = later
        wait.channels, wait.channel_count = self.awaited, count
        wait.until = until if count == 1 else NULL
        return until == NULL and not self.fault.trouble

    cdef void check(self, Exchange* exchange) noexcept nogil:
        cdef Ticket* ticket = &exchange.receive.ticket
        cdef Step* step = &exchange.step
        cdef uint64_t size
        if ticket.status == TOO_SMALL:
            self.fail(OTHER_SIZE, step, ticket.detail[0])
        elif ticket.status != SUCCEEDED:
            self.fail(ENDED, step, 0)
        elif step.action != SEND:
            size = exchange.receive.message.size
            if step.flow == ROLL_CALL and size >= sizeof(Header) and memcmp(
                &self.heard, &self.call.header, sizeof(Header)
            ):
                self.fail(OTHER_CALL, step, size)
            elif size != exchange.memory.size:
                self.fail(OTHER_SIZE, step, size)

    cdef void recycle(self, Exchange* exchange) noexcept nogil:
        if exchange.receive.message != NULL and exchange.receive.ticket.status == SUCCEEDED:
            free_message(exchange.receive.message)
        clear_segments(&exchange.memory)
        append(&self.spare, &exchange.node, exchange)

    # Memory

    cdef void copy(self, Step* step) noexcept nogil:
        cdef Segments* source = self.space(step.source.space)
        cdef Segments* target = self.space(step.target.space)
        cdef char* data = address_of(source, step.source.offset, step.size)
        cdef char* into = address_of(target, step.target.offset, step.size)
        cdef char bounce[BOUNCE]
        cdef uint64_t done = 0, size
        if data != NULL and into != NULL:
            if into != data:
                memmove(into, data, step.size)
        elif data != NULL:
            copy_in(target, step.target.offset, data, step.size)
        elif into != NULL:
            copy_out(source, step.source.offset, into, step.size)
        else:
            while (size := min(step.size - done, <uint64_t>BOUNCE)) != 0:
                copy_out(source, step.source.offset + done, bounce, size)
                copy_in(target, step.target.offset + done, bounce, size)
                done += size

    cdef void combine(self, Step* step) noexcept nogil:
        cdef int rank = self.call.schedule.rank, block
        cdef char* blocks = self.scratch.items.start + step.blocks
        self.operands[rank] = address_of(
            self.space(step.source.space), step.source.offset, step.size
        )
        for block in range(1, self.members):
            self.operands[(rank + block) % self.members] = blocks + block * step.stride
        reduce(
            self.call.number, <Operator>self.call.header.operation,
            address_of(self.space(step.target.space), step.target.offset, step.size),
            self.operands, self.members, step.size,
        )
