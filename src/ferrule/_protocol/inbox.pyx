"""The receiver's side of messages: matching them to receives by tag, and losing none.

The first message of a tag is bound to its first receive, and lands in that receive's target. If
the receive is cancelled, the message takes back what had landed and stays first. Where several
zero-copy reads can be under way, the next few messages are bound to the next few receives.
"""

cimport cython
from libc.stdlib cimport calloc, free

from ferrule._base.lists cimport (
    Node, append, first, following, init_list, insert_after, pop, prepend, unlink,
)
from ferrule._base.stages cimport restart_stage
from ferrule._base.table cimport table_add, table_clear, table_get, table_remove
from ferrule._base.threads cimport drop_gil
from ferrule._protocol cimport frames
from ferrule._protocol.frames cimport cost_of, is_reserved, table_size
from ferrule._protocol.link cimport (
    MESSAGE, OUT_OF_MEMORY, PENDING, PLAN_FAILED, SUCCEEDED, TOO_SMALL, WITHDRAWN,
)
from ferrule._protocol.message cimport (
    DISCARD, INTO, PROBE, Read, awaits_plan, free_message, free_read, move_from_target,
    move_to_target, needed_for_plan, open_window, payload_landed, stage_of, table_adds_up,
    total_of,
)
from ferrule._protocol.stream cimport COPIED, NEVER_POSSIBLE

cdef enum:
    WORTH_PAUSING = 16 << 10  # for the caller's next receive, lest a message be copied twice
    MAX_SEARCH = 1024  # messages; a peer could leave very many unfinished


@cython.final
@cython.no_gc
cdef class Inbox:
    def __init__(self, Link link, uint64_t max_message_size, uint64_t max_buffered):
        self.link, self.max_message_size = link, max_message_size
        self.budget = Budget(link, max_buffered)
        init_list(&self.arrivals)
        init_list(&self.receives)
        init_list(&self.any_probes)
        init_list(&self.unplanned)
        init_list(&self.wanted_reads)
        init_list(&self.other_reads)

    def __dealloc__(self):
        cdef size_t index
        if not self.ended:  # in a forked child, where its lists may be half changed
            return
        while first(&self.arrivals) != NULL:
            free_message(<Message*>pop(&self.arrivals))
        for index in range(self.mailboxes.capacity):
            free(self.mailboxes.entries[index].value)
        table_clear(&self.mailboxes)

    # Calls

    cdef void post(self, Receive* receive) noexcept nogil:
        cdef Message* message
        cdef Mailbox* box
        append(&self.receives, &receive.in_inbox, receive)
        if receive.any_tag:
            append(&self.any_probes, &receive.in_mailbox, receive)
            message = <Message*>first(&self.arrivals)
            while message != NULL and (is_reserved(message.tag) or first(&message.box.receives)):
                message = <Message*>following(&message.in_arrivals)
            if message != NULL:
                self.report(<Message*>first(&message.box.messages), &self.any_probes)
            elif self.ended:
                self.finish(receive, self.ended)
        elif (box := self.mailbox_for(receive.tag)) == NULL:
            self.finish(receive, OUT_OF_MEMORY)
        else:
            receive.box = box
            append(
                &box.probes if receive.mode == PROBE else &box.receives, &receive.in_mailbox,
                receive,
            )
            self.match(box)

    cdef void stop(self, Receive* receive, Status status) noexcept nogil:
        """For one that has not finished."""
        cdef Mailbox* box = receive.box
        if receive.message != NULL:
            self.unbind(receive.message)
        self.finish(receive, status)
        if box != NULL:
            self.match(box)

    cdef void collect(self, Receive* receive) noexcept nogil:
        """The caller of a finished receive keeps its message."""
        cdef Mailbox* box = receive.box
        if box != NULL:
            box.holder, receive.box = NULL, NULL
            self.match(box)

    cdef void requeue(self, Receive* receive) noexcept nogil:
        """The message of a finished receive goes back to its place in the queue."""
        cdef Message* message = receive.message
        cdef Mailbox* box = self.mailbox_for(receive.tag)
        cdef Message* later
        cdef Node* place
        self.link.expect_work(message.size)
        if box == NULL or not move_from_target(message):
            self.link.out_of_memory()
            self.collect(receive)
            return
        place = &box.messages
        if box.returned != NULL and box.returned.number < message.number:
            place = &box.returned.in_mailbox  # so that giving many back in order takes no search
        # A message that is partly on a device keeps its receive, as if that had finished already.
        while (later := <Message*>following(place)) != NULL and (
            later.number < message.number or (stage_of(later) != NULL and stage_of(later).drained)
        ):
            place = &later.in_mailbox
        if later != NULL and later.receive != NULL:
            self.unbind(later)
        receive.message, receive.box, message.receive = NULL, NULL, NULL
        if box.holder == receive:
            box.holder = NULL
        message.box, box.returned, box.withdrawn = box, message, False
        insert_after(place, &message.in_mailbox, message)
        prepend(&self.arrivals, &message.in_arrivals, message)
        self.count(message.tag, message.size, -1)
        self.match(box)

    cdef Message* peek_complete(self, uint64_t tag) noexcept nogil:
        """The message that a receive would get at once, if any."""
        cdef Mailbox* box = <Mailbox*>table_get(&self.mailboxes, tag)
        cdef Message* message
        if box == NULL or box.holder != NULL or first(&box.receives) != NULL:
            return NULL
        message = <Message*>first(&box.messages)
        return message if message != NULL and message.complete else NULL

    cdef bint has_unclaimed(self) noexcept nogil:
        """Whether a message that no receive has asked for is whole, or comes only if one asks."""
        cdef Message* message = <Message*>first(&self.arrivals)
        cdef Message* head
        for _ in range(MAX_SEARCH):
            if message == NULL:
                return False
            head = <Message*>first(&message.box.messages)
            if not is_reserved(head.tag) and first(&head.box.receives) == NULL:
                if head.complete or head.unpaid:
                    return True
            message = <Message*>following(&message.in_arrivals)
        return True

    cdef void take_complete(self, Message* message) noexcept nogil:
        self.count(message.tag, message.size, 1)
        self.dequeue(message)
        self.match(message.box)
        free_message(message)

    cdef void count(self, uint64_t tag, uint64_t size, int step) noexcept nogil:
        if not is_reserved(tag):
            self.messages += step
            self.bytes += step * size

    cdef Receive* begin_plan(self) noexcept nogil:
        """A receive that needs a target for its message, if any. `end_plan` must follow."""
        cdef Receive* receive = <Receive*>pop(&self.unplanned)
        if receive != NULL:
            receive.planning = True
            self.planning += 1
        return receive

    cdef bint end_plan(self, Receive* receive, uint64_t number, Segments* target,
                       bint failed) noexcept nogil:
        """Returns whether the plan, made for the message with this number, still applied."""
        cdef Message* message = receive.message if receive.ticket.status == PENDING else NULL
        cdef bint applies = message != NULL and message.number == number
        receive.planning, self.plans_are_late = False, False
        self.planning -= 1
        if applies and failed:
            self.stop(receive, PLAN_FAILED)
        elif message != NULL:
            if applies:
                receive.target = target
            self.choose_destination(message)
            self.match(message.box)
        return applies

    cdef void end(self, Status status) noexcept nogil:
        """No more will arrive. What follows an unfinished message goes too, so no tag has a gap."""
        cdef Message* message = <Message*>first(&self.arrivals)
        cdef Message* later
        cdef Receive* receive
        cdef Receive* following_receive
        if self.ended:
            return
        self.ended = status
        while message != NULL:
            later = <Message*>following(&message.in_arrivals)
            if not message.complete or message.box.cut_short:
                message.box.cut_short = True
                self.discard(message)
            message = later
        receive = <Receive*>first(&self.receives)
        while receive != NULL:
            following_receive = <Receive*>following(&receive.in_inbox)
            if receive.box == NULL or not (receive.box.holder or first(&receive.box.messages)):
                self.finish(receive, status)
            receive = following_receive

    # Matching

    cdef Mailbox* mailbox_for(self, uint64_t tag) noexcept nogil:
        """`match` frees it again once it is empty."""
        cdef Mailbox* box = <Mailbox*>table_get(&self.mailboxes, tag)
        if box == NULL:
            box = <Mailbox*>calloc(1, sizeof(Mailbox))
            if box == NULL or not table_add(&self.mailboxes, tag, box):
                free(box)
                return NULL
            box.tag = tag
            init_list(&box.messages)
            init_list(&box.receives)
            init_list(&box.probes)
        return box

    cdef void match(self, Mailbox* box) noexcept nogil:
        """Follows every change to a mailbox, and may free it."""
        cdef Message* message
        cdef Receive* receive
        while box.holder == NULL and (receive := <Receive*>first(&box.receives)) != NULL:
            message = <Message*>first(&box.messages)
            if message == NULL:
                if not box.withdrawn and not self.ended:
                    break
                self.finish(receive, WITHDRAWN if box.withdrawn else self.ended)
                box.withdrawn = False
            elif receive.mode == INTO and message.size > receive.target.size:
                receive.ticket.detail[0] = message.size
                self.finish(receive, TOO_SMALL)
            else:
                if message.receive == NULL:
                    self.bind(message, receive)
                if not message.complete or awaits_plan(message):
                    self.bind_ahead(box)
                    break
                self.deliver(message)
        message, receive = <Message*>first(&box.messages), <Receive*>first(&box.receives)
        if message != NULL:
            if receive == NULL:
                self.report(message, &box.probes)
                if not is_reserved(box.tag):
                    self.report(message, &self.any_probes)
            return
        while self.ended and box.holder == NULL and first(&box.probes) != NULL:
            self.finish(<Receive*>first(&box.probes), self.ended)
        if receive != NULL or first(&box.probes) != NULL:
            if self.sender_holds and not box.seeking and not self.ended:
                box.seeking = True
                self.seeks += 1
                self.link.frame(frames.SEEK, box.tag)
        elif box.holder == NULL and not box.withdrawn:
            table_remove(&self.mailboxes, box.tag)
            free(box)

    cdef void bind_ahead(self, Mailbox* box) noexcept nogil:
        """The bound messages stay the first of their tag, and in the order of their receives."""
        cdef Message* message = <Message*>first(&box.messages)
        cdef Receive* receive = <Receive*>first(&box.receives)
        for _ in range(self.link.memory.max_reads):
            if message == NULL or receive == NULL or receive.mode != INTO or receive.target.strided:
                return
            if message.receive == NULL:
                if message.read == NULL or message.size > receive.target.size:
                    return
                self.bind(message, receive)
            message = <Message*>following(&message.in_mailbox)
            receive = <Receive*>following(&receive.in_mailbox)

    cdef void bind(self, Message* message, Receive* receive) noexcept nogil:
        message.receive, receive.message = receive, message
        if message.read != NULL:
            append(&self.wanted_reads, &message.read.node, message)
        self.choose_destination(message)

    cdef void unbind(self, Message* message) noexcept nogil:
        cdef Receive* receive = message.receive
        cdef Message* earlier
        cdef Message* later = <Message*>following(&message.in_mailbox)
        if later != NULL and later.receive != NULL:
            self.unbind(later)
        while (earlier := <Message*>following(&message.in_mailbox)) != NULL and (
            earlier.number < message.number  # see `requeue`
        ):
            unlink(&message.in_mailbox)
            insert_after(&earlier.in_mailbox, &message.in_mailbox, message)
        self.pause_read(message)
        self.link.expect_work(payload_landed(message) if message.in_target else 0)
        if not move_from_target(message):
            message.in_target, message.incoming.landed = False, 0
            self.link.out_of_memory()
        if message.read != NULL:
            append(&self.other_reads, &message.read.node, message)
        self.set_awaited(message, False)
        if receive.mode != INTO:
            receive.target = NULL
        unlink(&receive.in_unplanned)
        message.receive, receive.message = NULL, NULL

    cdef void choose_destination(self, Message* message) noexcept nogil:
        """Has a bound message land as near its receive's target as is known."""
        cdef Receive* receive = message.receive
        cdef uint64_t limit = total_of(message)
        if awaits_plan(message):
            limit = needed_for_plan(message)
            if message.incoming.landed >= limit and not receive.planning:
                # A waiting caller, or else the service thread, runs `receives.make_plans`.
                append(&self.unplanned, &receive.in_unplanned, receive)
        elif receive.target and not (message.in_target or message.stays or message.complete):
            self.pause_read(message)
            self.link.expect_work(payload_landed(message))
            move_to_target(message)
        if message.unpaid and (limit > message.incoming.allowed or limit == total_of(message)):
            self.budget.request(message, limit)

    cdef void deliver(self, Message* message) noexcept nogil:
        cdef Receive* receive = message.receive
        cdef Mailbox* box = message.box
        if receive.mode == DISCARD:
            self.discard(message)
            self.finish(receive, SUCCEEDED)
            return
        if receive.target != NULL and not message.in_target:
            self.link.expect_work(message.size)
            move_to_target(message)
        self.count(message.tag, message.size, 1)
        self.dequeue(message)
        self.finish(receive, SUCCEEDED)
        if receive.holds:
            box.holder, receive.box = receive, box
            if message.size >= WORTH_PAUSING or first(&box.receives) or not first(&self.receives):
                self.link.end_turn = True

    cdef void dequeue(self, Message* message) noexcept nogil:
        cdef uint64_t charge = message.charge
        if message.box.returned == message:
            message.box.returned = NULL
        unlink(&message.in_mailbox)
        unlink(&message.in_arrivals)
        self.budget.forget(message)
        message.charge, message.probed = 0, False
        self.budget.refund(charge)

    cdef void finish(self, Receive* receive, Status status) noexcept nogil:
        unlink(&receive.in_mailbox)
        unlink(&receive.in_inbox)
        unlink(&receive.in_unplanned)
        receive.box = NULL
        self.link.finish(&receive.ticket, status)

    cdef void report(self, Message* message, List* probes) noexcept nogil:
        cdef Receive* probe
        while (probe := <Receive*>first(probes)) != NULL:
            probe.ticket.detail[0], probe.ticket.detail[1] = message.size, message.tag
            message.probed = self.link.end_turn = True
            self.finish(probe, SUCCEEDED)

    cdef void discard(self, Message* message) noexcept nogil:
        self.pause_read(message)
        if stage_of(message) != NULL:
            restart_stage(stage_of(message))
        message.in_target = False  # what has landed is of no use
        if message.receive != NULL:
            self.unbind(message)
        self.dequeue(message)
        free_message(message)

    # Frames

    cdef Message* on_announce(self, uint64_t serial, uint64_t tag, uint64_t size, int parts,
                              uint64_t how) noexcept nogil:
        """Also for an eager message. Returns NULL after a fault."""
        cdef Message* message
        cdef Mailbox* box
        if size > self.max_message_size:
            self.link.broken("it sent %lu bytes, and max_message_size is %lu", size,
                             self.max_message_size)
        elif parts > frames.MAX_PARTS or (parts == 0 and size) or how > frames.SOUGHT:
            self.link.broken("it announced a message that makes no sense")
        elif how == frames.PAID:
            self.budget.charge(cost_of(size, parts))
        elif how == frames.SOUGHT:
            self.on_seek_answered(tag)
        if self.link.fault.kind:
            return NULL
        message, box = <Message*>calloc(1, sizeof(Message)), self.mailbox_for(tag)
        if message == NULL or box == NULL:
            free(message)
            self.link.out_of_memory()
            return NULL
        self.last_number += 1
        message.incoming.kind, message.incoming.serial = MESSAGE, serial
        message.number, message.tag, message.size = self.last_number, tag, size
        message.parts, message.box, box.withdrawn = parts, box, False
        append(&box.messages, &message.in_mailbox, message)
        append(&self.arrivals, &message.in_arrivals, message)
        if how == frames.PAID:
            message.charge, message.incoming.allowed = cost_of(size, parts), total_of(message)
        elif not self.budget.add_unpaid(message, how == frames.UNPAID):
            return NULL
        self.match(box)
        self.budget.pay()
        return message

    cdef bint stalls(self, Message* message) noexcept nogil:
        """Whether its next bytes wait for a plan, which spares them a copy."""
        if self.plans_are_late or not awaits_plan(message):
            return False
        return message.incoming.landed >= needed_for_plan(message)

    cdef bint window(self, Message* message, Segments* own, Window* window) noexcept nogil:
        cdef uint64_t end = total_of(message)
        if awaits_plan(message) and message.incoming.landed < needed_for_plan(message):
            end = needed_for_plan(message)
        return open_window(message, end, own, window) or self.link.out_of_memory()

    cdef bint land(self, Message* message, uint64_t size) noexcept nogil:
        message.incoming.landed += size
        if size and message.incoming.landed == table_size(message.parts):
            if not table_adds_up(message):
                message.incoming.landed = 0  # so that nothing takes the table for true
                return self.link.broken("its parts do not add up to its %lu bytes", message.size)
        return True

    cdef void advance(self, Message* message, uint64_t size) noexcept nogil:
        if self.land(message, size) and awaits_plan(message):
            self.choose_destination(message)

    cdef void on_end(self, Message* message, bint committed) noexcept nogil:
        cdef Mailbox* box = message.box
        cdef bint probed = message.probed
        self.set_awaited(message, False)
        if not committed:
            self.discard(message)
            box.withdrawn = probed and first(&box.messages) == NULL
        elif message.unpaid or message.read or message.incoming.landed < total_of(message):
            self.link.broken("it committed a message that it had not sent")
        else:
            message.complete = True
        self.match(box)

    cdef void on_held(self, uint64_t tag) noexcept nogil:
        cdef Mailbox* box = <Mailbox*>table_get(&self.mailboxes, tag)
        self.sender_holds = True
        if box != NULL:
            self.match(box)

    cdef bint on_seek_answered(self, uint64_t tag) noexcept nogil:
        """After a MISS, the sender says so if it comes to hold that tag."""
        cdef Mailbox* box = <Mailbox*>table_get(&self.mailboxes, tag)
        if not self.seeks:
            return self.link.broken("it answered a search that was not made")
        self.seeks -= 1
        if box != NULL:
            box.seeking = False
        return True

    # Zero-copy reads

    cdef void on_read(self, Message* message, uint64_t key, Range* ranges,
                      size_t count) noexcept nogil:
        cdef uint64_t left = total_of(message) - message.incoming.landed
        cdef Read* read
        if message.unpaid or message.read or not 0 < count <= left // frames.MIN_MEAN_RANGE:
            self.link.broken("it offered a message to be read out of turn")
            return
        if (read := <Read*>calloc(1, sizeof(Read))) == NULL:
            self.link.out_of_memory()
            return
        message.read, read.start = read, message.incoming.landed
        read.copy.key, read.copy.owner, read.copy.for_message = key, message, True
        if self.link.take_ranges(ranges, count, &read.remote) and read.remote.size != left:
            self.link.broken("it offered %lu bytes where %lu are left", read.remote.size, left)
        append(&self.wanted_reads if message.receive else &self.other_reads, &read.node, message)
        if self.link.memory.max_reads > 1 and not self.link.fault.kind:
            self.match(message.box)

    cdef Message* next_to_read(self) noexcept nogil:
        """While a receive is being served, the others may soon have receives of their own."""
        cdef Message* message = <Message*>first(&self.wanted_reads)
        if self.reading >= self.link.memory.max_reads:
            return NULL
        if message == NULL and not self.awaited:
            message = <Message*>first(&self.other_reads)
        while message != NULL and (message.read.copying or self.stalls(message)):
            message = <Message*>following(&message.read.node)
        return message

    cdef void start_reads(self) noexcept nogil:
        cdef Message* message
        for _ in range(self.link.memory.max_reads):
            if (message := self.next_to_read()) == NULL or self.link.fault.kind:
                return
            self.start_read(message)

    cdef void start_read(self, Message* message) noexcept nogil:
        cdef Window window
        cdef Copy* copy
        if not self.window(message, &message.read.own, &window):
            return
        copy = &message.read.copy
        copy.local, copy.local_offset, copy.size = window.segments, window.offset, window.size
        copy.remote = &message.read.remote
        copy.remote_offset = message.incoming.landed - message.read.start
        if not window.segments.strided and self.link.memory.submit(copy):
            message.read.copying, self.reading = True, self.reading + 1
        else:
            self.end_read(message, False)

    cdef void on_copied(self, Copy* copy) noexcept nogil:
        cdef Message* message = <Message*>copy.owner
        message.read.copying, self.reading = False, self.reading - 1
        self.advance(message, copy.done)
        if copy.state != COPIED or message.incoming.landed == total_of(message):
            self.end_read(message, copy.state == NEVER_POSSIBLE)

    cdef void pause_read(self, Message* message) noexcept nogil:
        """Before its memory moves."""
        if message.read == NULL or not message.read.copying:
            return
        drop_gil(self.link.gil)
        self.link.memory.cancel(&message.read.copy)
        message.read.copying, self.reading = False, self.reading - 1
        self.land(message, message.read.copy.done)
        if message.incoming.landed == total_of(message):
            self.end_read(message, False)

    cdef void end_read(self, Message* message, bint never) noexcept nogil:
        cdef uint64_t[2] arguments = [message.incoming.landed, never]
        free_read(message)
        self.set_awaited(message, message.receive != NULL)
        self.link.frame(frames.READ_DONE, message.incoming.serial, arguments, 2)

    cdef void set_awaited(self, Message* message, bint awaited) noexcept nogil:
        self.awaited += awaited - message.awaited
        message.awaited = awaited
