"""The sending half of a connection: what may leave, in which order, and taking a send back.

A small message with credit leaves as one frame. Any other is offered, which fixes its place in
the order, and moves once it is paid for or wanted. One moves at a time, in pieces that are
streamed or lent. It counts only when its COMMIT follows, so until then it can be withdrawn.
"""

cimport cython
from posix.uio cimport iovec

from ferrule._protocol.frames cimport (
    COMMIT, DATA, FLUSH, HEADER_SIZE, LOAN, MAX_OFFERS, MAX_SMALL, MESSAGE, OFFER, START, STARVED,
    WANT, WITHDRAW, Header, code_of, cost_of, is_reserved, receipt_mark,
)
from ferrule._protocol.sending cimport COMMITTED, MOVING, OFFERED, QUEUED

from ferrule._base.errors import ProtocolError

cdef enum:
    CHUNK = 2 << 20
    BYTES_PER_TURN = 2 << 20
    MAX_PIECES = 128
    MAX_REFUSALS = 3
    MIN_PADDED = 8 << 10
    BYTES_PER_RECEIPT = 1 << 20

cdef char zeros[MAX_SMALL]
cdef uint64_t NO_SERIAL = <uint64_t>-1


@cython.no_gc
cdef class Flush(Operation):
    def cancel(self):
        return not self.finished and self.channel.cancel_flush(self)

    def describe(self):
        return f"waiting for {self.channel.peer} to take what was sent"


@cython.final
@cython.no_gc
cdef class Outbox:
    def __init__(self, Link link, Spool spool, uint64_t window):
        self.link = link
        self.spool = spool
        self.window = self.credit = window
        self.offers, self.accesses, self.settling, self.flushes = [], [], [], []

    cdef Py_ssize_t write_at_once(self, uint64_t tag, Py_buffer* view) except -2:
        """The path of most sends. Returns -1 if nothing left, or else how much is in the spool."""
        cdef Header header = Header(MESSAGE, view.len, tag)
        cdef uint64_t cost = cost_of(view.len, -1)
        cdef iovec pieces[2]
        cdef Py_ssize_t written, skip
        if view.len > MAX_SMALL or cost > self.credit or self.first is not None or self.writing():
            return -1
        pieces[0] = iovec(&header, HEADER_SIZE)
        pieces[1] = iovec(view.buf, view.len)
        written = self.link.write(pieces, 2)
        if written == 0:
            return -1
        self.credit -= cost
        self.count(tag, view.len)
        if written < HEADER_SIZE + view.len:
            skip = min(written, HEADER_SIZE)
            self.spool.append(<char*>&header + skip, HEADER_SIZE - skip)
            self.spool.append(<char*>view.buf + written - skip, view.len - (written - skip))
        return self.spool.size

    cdef void count(self, uint64_t tag, Py_ssize_t size) noexcept:
        if not is_reserved(tag):
            self.messages += 1
            self.bytes += size

    cdef int settle(self, Send send) except -1:
        """It ends when the link has taken the spool, since nobody may be left to push it."""
        send.stage = COMMITTED
        self.settling.append(send)
        send.let_go()
        return 0

    cdef int add(self, Send send) except -1:
        self.last_serial += 1
        send.serial = self.last_serial
        if not send.is_message:
            self.accesses.append(send)
            return 0
        if self.first is None:
            self.first = send
        else:
            self.last.next = send
        self.last = send
        return 0

    cdef int add_flush(self, Flush flush) except -1:
        flush.serial = self.last_serial
        self.flushes.append(flush)
        return 0

    cdef int unqueue(self, Send send) except -1:
        cdef Send before = None, walk = self.first
        while walk is not send:
            before, walk = walk, walk.next
        if before is None:
            self.first = send.next
        else:
            before.next = send.next
        if self.last is send:
            self.last = before
        send.next = None
        return 0

    cdef bint withdraw(self, Send send) except -1:
        """Returns false if it is too late. Either way its buffers are free."""
        if send.stage == COMMITTED:
            return False
        if send.stage == QUEUED and not send.is_message:
            self.accesses.remove(send)
        elif send.stage == QUEUED:
            self.unqueue(send)
        elif send.stage == OFFERED:
            self.offers.remove(send)
        else:
            self.moving = None  # the rest of a chunk goes as zeros
            if self.loan_size:
                self.link.recall()
        if send.stage != QUEUED:
            self.spool.header(WITHDRAW, 0, send.serial)
        send.stage = COMMITTED
        send.let_go()
        return True

    cdef int stop_sending(self, error) except -1:
        """Fails every send that can still be withdrawn, and each flush that waits for one."""
        cdef Send send
        while self.flushes and (<Flush>self.flushes[-1]).serial >= self.oldest_serial():
            (<Flush>self.flushes.pop()).fail(error)
        while True:
            waiting = self.offers or self.accesses
            send = waiting[-1] if waiting else self.first
            if send is None:
                send = self.moving
            if send is None:
                return 0
            self.withdraw(send)
            send.fail(error)

    cdef int abandon(self, error, bint delivered) except -1:
        """The link is closed, so everything that is left fails."""
        cdef Flush flush
        self.spool.drop(self.spool.size)
        self.loan_size = self.chunk_left = 0
        self.stop_sending(error)
        self.spool.drop(self.spool.size)
        while self.settling:
            (<Send>self.settling.pop()).fail(error)
        while self.flushes:
            flush = self.flushes.pop()
            if delivered and flush.number:
                flush.succeed()
            else:
                flush.fail(error)
        return 0

    cdef bint writing(self) noexcept:
        return self.spool.size or self.chunk_left

    cdef bint all_sent(self) noexcept:
        return self.oldest_serial() == NO_SERIAL and not self.settling

    cdef uint64_t oldest_serial(self) noexcept:
        """Of the sends that are not yet committed; the largest number if there is none."""
        cdef uint64_t oldest = NO_SERIAL if self.first is None else self.first.serial
        if self.offers:
            oldest = (<Send>self.offers[0]).serial
        if self.accesses:
            oldest = min(oldest, (<Send>self.accesses[0]).serial)
        return oldest if self.moving is None else min(oldest, self.moving.serial)

    cdef bint pump(self) except -1:
        """Returns whether anything left. Afterwards `writing` tells whether more is ready to."""
        cdef Py_ssize_t written, total = 0
        cdef Send send
        while True:
            if not self.writing():
                if self.settling:
                    for send in self.settling:
                        send.sent()
                    del self.settling[:]
                self.compose()
            if not self.writing() or total >= BYTES_PER_TURN:
                return total > 0
            written = self.write()
            if self.returned:
                self.returned = False
                self.link.reclaim()
            if written == 0:
                return total > 0
            total += written

    cdef int compose(self) except -1:
        while self.first is not None and self.spool.size < MAX_SMALL and self.announce(self.first):
            pass
        if self.moving is None and not self.loan_size and (self.choose_again or self.accesses):
            self.choose()
            if self.start_goes_ahead():
                return 0
        if self.moving is not None and not self.loan_size:
            self.next_piece()
        if self.flushes and not (<Flush>self.flushes[-1]).number:
            self.ask_for_flushes()
        return 0

    cdef int ask_for_flushes(self) except -1:
        cdef Flush flush
        for flush in self.flushes:
            if flush.serial >= self.oldest_serial():
                break
            if not flush.number:
                self.last_flush += 1
                flush.number = self.last_flush
                self.spool.header(FLUSH, 0, flush.number)
        return 0

    cdef int ask_for_receipt(self) except -1:
        if self.link.pinned - self.last_receipt >= BYTES_PER_RECEIPT:
            self.last_receipt = self.link.pinned
            self.spool.header(WANT, 0, receipt_mark() | self.last_receipt)
        return 0

    cdef bint awaits_receipt(self) noexcept:
        return self.link.unpinned < self.last_receipt

    cdef bint announce(self, Send send) except -1:
        cdef uint64_t cost = cost_of(send.size, send.parts)
        cdef uint64_t arguments[2]
        cdef char* data
        cdef Py_ssize_t size
        if send.remaining <= MAX_SMALL and cost <= self.credit:
            self.unqueue(send)
            self.credit -= cost
            self.count(send.tag, send.size)
            self.spool.header(code_of(MESSAGE, send.parts), send.remaining, send.tag)
            while send.remaining:
                size = send.segment(&data)
                self.spool.append(data, size)
                send.advance(size)
            self.settle(send)
            return True
        if len(self.offers) >= MAX_OFFERS:
            return False
        self.unqueue(send)
        send.stage = OFFERED
        self.offers.append(send)
        self.choose_again = True
        arguments[0], arguments[1] = send.serial, send.size
        self.spool.frame(code_of(OFFER, send.parts), send.tag, arguments, 2)
        return True

    cdef int choose(self) except -1:
        cdef Send send
        cdef uint64_t paid
        cdef Py_ssize_t index
        cdef uint64_t access = (<Send>self.accesses[0]).serial if self.accesses else NO_SERIAL
        for index in range(len(self.offers) if self.choose_again else 0):
            send = self.offers[index]
            paid = cost_of(send.size, send.parts) <= self.credit
            if paid or send.wanted:
                if access < send.serial:
                    break
                self.begin(self.offers.pop(index))
                if paid:
                    self.credit -= cost_of(send.size, send.parts)
                return self.spool.frame(START, send.serial, &paid, 1)
        else:
            self.choose_again = False
            if self.offers and not self.starved:
                self.starved = True
                self.spool.header(STARVED, 0, 0)
        if self.accesses:
            self.begin(self.accesses.pop(0))
            self.moving.announce(self.spool)
        return 0

    cdef int begin(self, Send send) except -1:
        self.moving = send
        send.stage = MOVING
        return 0

    cdef bint start_goes_ahead(self) noexcept:
        """Of the first loan, so that the receiver registers its memory while we register ours."""
        return (
            self.link.registers
            and self.moving is not None
            and 0 < self.link.min_loan <= self.moving.remaining
        )

    cdef int next_piece(self) except -1:
        cdef Send send = self.moving
        cdef Py_ssize_t least = 0 if send.streams else self.link.min_loan
        cdef Py_ssize_t size
        cdef uint64_t arguments[2]
        cdef char* data
        cdef bint could_lend
        if send.remaining == 0:
            return self.commit(0)
        size = send.segment(&data)
        could_lend = 0 < least <= size
        size = self.link.size_to_lend(size, send.size, send.waited_for) if could_lend else 0
        if size:
            if self.link.lend(data, size, &arguments[1]):
                self.loan_size = size
                arguments[0] = <uint64_t>data
                return self.spool.frame(LOAN, size, arguments, 2)
            send.streams = True
        self.chunk_left = send.run_length(CHUNK, least)
        self.not_lent = self.chunk_left if could_lend and not size else 0
        self.ask_for_receipt()
        while self.chunk_left >= MIN_PADDED and self.spool.size + HEADER_SIZE < self.link.headroom:
            self.spool.header(WANT, 0, 0)  # no offer has this serial
        self.spool.header(DATA, self.chunk_left, 0)
        self.before_chunk = self.spool.size
        return 0

    cdef int commit(self, Py_ssize_t written) except -1:
        cdef Send send = self.moving
        cdef Header trailer = Header(COMMIT, 0, 0)
        self.moving = None
        if send.is_message:
            self.count(send.tag, send.size)
        self.settle(send)
        return self.spool.append(<char*>&trailer + written, HEADER_SIZE - written)

    cdef Py_ssize_t write(self) except -1:
        """One write of the spool, the chunk and, to save the link a packet, the COMMIT."""
        cdef iovec pieces[MAX_PIECES + 2]
        cdef Header trailer = Header(COMMIT, 0, 0)
        cdef Send send = self.moving
        cdef Py_ssize_t spooled = self.before_chunk if self.chunk_left else self.spool.size
        cdef Py_ssize_t body = self.chunk_left, written
        cdef int count = 0
        if spooled:
            pieces[0] = iovec(self.spool.memory + self.spool.start, spooled)
            count = 1
        if body and send is None:
            body = min(body, MAX_SMALL)
            pieces[count] = iovec(&zeros[0], body)
            count += 1
        elif body:
            count += send.gather(pieces + count, MAX_PIECES, &body)
            if body == send.remaining and spooled == self.spool.size:
                pieces[count] = iovec(&trailer, HEADER_SIZE)
                count += 1
        written = self.link.write(pieces, count)
        spooled = min(spooled, written)
        body = min(body, written - spooled)
        self.spool.drop(spooled)
        self.before_chunk -= spooled
        self.chunk_left -= body
        if body and self.not_lent and not self.chunk_left:
            self.link.note_moved(self.not_lent)
        if body and send is not None:
            send.advance(body)
            if send.remaining == 0:
                self.commit(written - spooled - body)
        return written

    cdef int on_credit(self, uint64_t amount) except -1:
        if amount > self.window - self.credit:
            raise ProtocolError(f"it returned {amount} bytes of credit that it was not owed")
        self.credit += amount
        self.starved = False
        self.choose_again = True
        return 0

    cdef int on_want(self, uint64_t serial) except -1:
        """The offer may have been started or withdrawn meanwhile."""
        cdef Send send
        for send in self.offers:
            if send.serial == serial:
                send.wanted = self.choose_again = True
                break
        return 0

    cdef int on_return(self, uint64_t fetched) except -1:
        cdef Py_ssize_t lent = self.loan_size
        if not lent or fetched > <uint64_t>lent:
            raise ProtocolError(f"it claims to have fetched {fetched} of {lent} bytes")
        self.loan_size = 0
        self.link.note_moved(fetched)
        if self.moving is None:
            return self.link.reclaim()
        self.moving.advance(fetched)
        self.returned = self.moving.remaining == 0  # COMMIT need not wait for the link to let go
        if not self.returned:
            self.link.reclaim()
        if fetched == <uint64_t>lent:
            self.refusals = 0
            return 0
        self.moving.streams = True
        self.refusals += 1
        self.link.slow_path = "the peer could not copy straight from our memory; see its stats()"
        if self.refusals == MAX_REFUSALS:
            self.link.min_loan = 0
        return 0

    cdef int on_receipt(self, uint64_t count) except -1:
        if not 0 < count <= self.last_receipt:
            raise ProtocolError("it sent a receipt that was not asked for")
        self.link.unpinned = max(self.link.unpinned, count)
        return 0

    cdef int on_flushed(self, uint64_t number) except -1:
        cdef Flush flush
        if number > self.last_flush:
            raise ProtocolError("it answered a flush that was not asked for")
        for flush in self.flushes[:]:
            if 0 < flush.number <= number:
                self.flushes.remove(flush)
                flush.succeed()
        return 0
