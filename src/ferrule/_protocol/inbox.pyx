"""The receiving half of a connection: matching messages to receives, and returning credit.

Only the first receive of a tag is ever bound, and only to that tag's first message. So a receive
that is given up leaves the order as it was.
"""

cimport cython

from ferrule._protocol.frames cimport (
    CREDIT, MAX_OFFERS, MAX_PARTS, WANT, cost_of, is_reserved, table_size,
)
from ferrule._protocol.receiving cimport INTO, PROBE

from ferrule._base.errors import BufferTooSmall, ProtocolError


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Mailbox:
    """The messages and receives of one tag, while there are any."""

    def __dealloc__(self):
        while self.message is not None:  # one by one, as a long chain would overflow the stack
            self.message = self.message.next


@cython.final
@cython.no_gc
cdef class Inbox:
    def __init__(self, Link link, Spool spool, peer, uint64_t max_message_size, uint64_t window):
        self.link = link
        self.spool = spool
        self.peer = peer
        self.max_message_size = max_message_size
        self.window = window
        self.mailboxes, self.offers = {}, {}
        self.unasked, self.probes = [], []

    cdef int charge(self, uint64_t cost) except -1:
        if cost > self.window - self.charged:
            raise ProtocolError(f"it sent more than the {self.window} bytes it has credit for")
        self.charged += cost
        return 0

    cdef int refund(self, uint64_t cost) except -1:
        self.owed += cost
        if self.owed and (self.peer_starved or self.owed >= self.window // 4):
            if not self.peer_done:
                self.spool.header(CREDIT, 0, self.owed)
            self.charged -= self.owed
            self.owed = 0
            self.peer_starved = False
        return 0

    cdef int count(self, uint64_t tag, Py_ssize_t size) except -1:
        if not is_reserved(tag):
            self.messages += 1
            self.bytes += size
        return 0

    cdef Message announce(self, uint64_t tag, uint64_t size, Py_ssize_t parts, bint started):
        cdef Message message
        cdef Mailbox box
        if size > self.max_message_size or size >> 62:
            raise ProtocolError(
                f"it sent a message of {size} bytes, over our limit of {self.max_message_size}"
            )
        if parts > MAX_PARTS or (parts == 0 and size):
            raise ProtocolError(f"it sent a message of {size} bytes in {parts} parts")
        message = Message.__new__(Message)
        message.tag, message.size, message.parts = tag, size, parts
        message.remaining = table_size(parts) + size
        if started:
            message.started = True
            message.paid = cost_of(size, parts)
            self.charge(message.paid)
        box = self.open_box(tag)
        if box.message is None:
            box.message = message
        else:
            box.last_message.next = message
            message.previous = <void*>box.last_message
        box.last_message = message
        message.earlier = self.newest
        if self.newest == NULL:
            self.oldest = <void*>message
        else:
            (<Message>self.newest).later = <void*>message
        self.newest = <void*>message
        self.match(tag, box)
        return message

    cdef int on_offer(self, uint64_t tag, uint64_t serial, uint64_t size,
                      Py_ssize_t parts) except -1:
        cdef Message message
        if len(self.offers) >= MAX_OFFERS or serial in self.offers:
            raise ProtocolError("it repeated an offer, or made too many")
        message = self.announce(tag, size, parts, False)
        message.serial = serial
        self.offers[serial] = message
        return 0

    cdef Message on_start(self, uint64_t serial, bint paid):
        cdef Message message = self.offers.pop(serial, None)
        if message is None or not (paid or message.wanted):
            raise ProtocolError("it began a message that was not offered, or not paid or asked for")
        if paid:
            self.charge(cost_of(message.size, message.parts))
            message.paid = cost_of(message.size, message.parts)
        message.started = True
        return message

    cdef int on_whole(self, Message message) except -1:
        message.commit()
        if message.receiver is not None:
            self.match(message.tag, self.find(message.tag))
        return 0

    cdef int drop(self, Message message) except -1:
        cdef Mailbox box = self.find(message.tag)
        self.unlink(box, message)
        return self.match(message.tag, box)

    cdef int ask(self) except -1:
        """Called when the input has run dry, as an offer that is paid for starts by itself."""
        cdef Message message
        while self.unasked:
            message = self.unasked.pop()
            if message.receiver is not None and not message.started and not message.wanted:
                message.wanted = True
                self.spool.header(WANT, 0, message.serial)
        return 0

    cdef Mailbox find(self, uint64_t tag):
        return <Mailbox>self.mailboxes.get(tag) if self.mailboxes else None

    cdef Mailbox open_box(self, uint64_t tag):
        cdef Mailbox box = self.find(tag)
        if box is None:
            box = self.mailboxes[tag] = Mailbox.__new__(Mailbox)
        return box

    cdef object take(self, Mailbox box, Mode mode, Py_buffer* view):
        """The first message of the box, which is whole."""
        cdef Message message = box.message
        contents = message.contents(mode, view)
        self.count(message.tag, message.size)
        self.unlink(box, message)
        if box.message is None and box.receiver is None:
            del self.mailboxes[message.tag]
        return contents

    cdef int unlink(self, Mailbox box, Message message) except -1:
        cdef Message before = <Message>message.previous if message.previous else None
        if not message.whole:
            message.wipe()
        if before is None:
            box.message = message.next
        else:
            before.next = message.next
        if message.next is None:
            box.last_message = before
        else:
            message.next.previous = message.previous
        if message.earlier == NULL:
            self.oldest = message.later
        else:
            (<Message>message.earlier).later = message.later
        if message.later == NULL:
            self.newest = message.earlier
        else:
            (<Message>message.later).earlier = message.earlier
        message.next = message.receiver = None
        return self.refund(message.paid)

    cdef int post(self, Receive receive) except -1:
        cdef Mailbox box
        if receive.mode == PROBE:
            self.probes.append(receive)
            receive.posted = True
            return self.answer_probes()
        box = self.open_box(receive.tag)
        receive.posted = True
        if box.receiver is None:
            box.receiver = receive
        else:
            box.last_receiver.next = receive
        box.last_receiver = receive
        return self.match(receive.tag, box)

    cdef int retire(self, Mailbox box, Receive receive) except -1:
        cdef Receive before = None, walk = box.receiver
        while walk is not receive:
            before, walk = walk, walk.next
        if before is None:
            box.receiver = receive.next
        else:
            before.next = receive.next
        if box.last_receiver is receive:
            box.last_receiver = before
        receive.next = None
        receive.posted = False
        receive.let_go()
        return 0

    cdef object collect(self, Receive receive):
        cdef Mailbox box = self.find(receive.tag)
        contents = self.take(box, receive.mode, &receive.view)
        self.retire(box, receive)
        self.match(receive.tag, box)
        return contents

    cdef int unpost(self, Receive receive) except -1:
        cdef Mailbox box
        if receive.mode == PROBE:
            receive.posted = False
            self.probes.remove(receive)
            return 0
        box = self.find(receive.tag)
        if box.message is not None and box.message.receiver is receive:
            if box.message.in_user_buffer and box.message.started and not box.message.whole:
                self.link.call_off_fetch()
            box.message.unbind()
        self.retire(box, receive)
        return self.match(receive.tag, box)

    cdef int match(self, uint64_t tag, Mailbox box) except -1:
        cdef Receive receive
        cdef Message message
        while box.receiver is not None and not box.receiver.finished:
            receive, message = box.receiver, box.message
            if message is None:
                if self.error is None:
                    break
                self.retire(box, receive)
                receive.fail(self.error)
            elif receive.mode == INTO and message.size > receive.view.len:
                error = BufferTooSmall.__new__(BufferTooSmall)  # Ctrl-C could strike in __init__
                error.args = (
                    f"message from {self.peer} has {message.size} bytes but the buffer holds "
                    f"{receive.view.len}; it is still queued, so receive it into a larger buffer",
                )
                error.size = message.size
                self.retire(box, receive)
                receive.fail(error)
            elif not message.whole:
                if message.receiver is None:
                    if receive.mode == INTO and message.started:
                        self.link.call_off_fetch()
                    message.bind(receive)
                    if not message.started:
                        self.unasked.append(message)
                break
            elif receive.holds:
                self.handed_over = True
                receive.succeed()
            else:
                contents = self.take(box, receive.mode, &receive.view)
                self.retire(box, receive)
                receive.succeed(contents)
        if box.message is None and box.receiver is None:
            del self.mailboxes[tag]
        if self.probes:
            self.answer_probes()
        return 0

    cdef Message unclaimed(self, uint64_t tag):
        """The tag's first message that no receive is in line for."""
        cdef Mailbox box = self.find(tag)
        cdef Message message
        cdef Receive receive
        if box is None:
            return None
        message, receive = box.message, box.receiver
        while message is not None and receive is not None:
            message, receive = message.next, receive.next
        return message

    cdef Message oldest_unclaimed(self):
        cdef void* walk = self.oldest
        cdef Message message
        while walk != NULL:
            message = <Message>walk
            if not is_reserved(message.tag) and self.unclaimed(message.tag) is message:
                return message
            walk = message.later
        return None

    cdef int answer_probes(self) except -1:
        cdef Receive probe
        cdef Message message
        cdef Py_ssize_t index = 0
        while index < len(self.probes):
            probe = self.probes[index]
            message = self.oldest_unclaimed() if probe.any_tag else self.unclaimed(probe.tag)
            if message is None and self.error is None:
                index += 1
                continue
            del self.probes[index]
            probe.posted = False
            if message is None:
                probe.fail(self.error)
            else:
                self.handed_over = True
                probe.succeed((message.tag, message.size))
        return 0

    cdef int refuse(self, error) except -1:
        """From now on a receive that finds no message fails."""
        if self.error is None:
            self.error = error
        for tag, box in list(self.mailboxes.items()):
            self.match(tag, box)
        return self.answer_probes()

    cdef int drop_unfinished(self, bint with_followers) except -1:
        """The link has ended. Dropping the followers keeps a gap out of a tag's sequence."""
        cdef Mailbox box
        cdef Message message, following
        cdef bint gap
        self.offers.clear()
        del self.unasked[:]
        for box in self.mailboxes.values():
            message, gap = box.message, False
            while message is not None:
                following = message.next
                if gap or not message.whole:
                    gap = with_followers
                    self.unlink(box, message)
                message = following
        return 0
