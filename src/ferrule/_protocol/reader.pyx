"""Turns the link's bytes into frames, checks them, and hands each to the half it concerns."""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from libc.string cimport memcpy

from ferrule._protocol cimport frames
from ferrule._protocol.copying cimport copy_from_peer
from ferrule._protocol.frames cimport HEADER_SIZE, MAX_SMALL, Header, cost_of, table_size
from ferrule._protocol.link cimport REFUSED
from ferrule._protocol.receiving cimport INTO
from ferrule._base.storage cimport new_bytearray

from ferrule._base.errors import ProtocolError

cdef enum:
    MAX_RECEIPTS = 16

cdef char bin[MAX_SMALL]


cdef Py_ssize_t arguments_size(Header* header) except -1:
    """The bytes of the frame that are numbers, not payload."""
    cdef int kind = header.code & 0xff
    cdef Py_ssize_t count = 0
    if not frames.MESSAGE <= kind <= frames.RECEIPT:
        raise ProtocolError(f"it sent a frame of the unknown kind {kind}")
    if header.code >> 8 and kind != frames.MESSAGE and kind != frames.OFFER:
        raise ProtocolError(f"it sent a frame of kind {kind} in parts")
    if kind == frames.MESSAGE or kind == frames.DATA:
        return 0
    if kind in (frames.START, frames.REPLY, frames.OUTCOME):
        count = 1
    elif kind in (frames.OFFER, frames.LOAN, frames.REVOKE, frames.REVOKED):
        count = 2
    elif kind in (frames.GET, frames.PUT):
        count = 4
    elif kind == frames.EXPOSE:
        count = 5
    if header.length != 8 * count:
        raise ProtocolError(f"it sent a frame of kind {kind} with {header.length} bytes")
    return 8 * count


@cython.final
@cython.no_gc
cdef class Reader:
    def __init__(self, Link link, Spool spool, Inbox inbox, Outbox outbox, Access access):
        self.link = link
        self.spool = spool
        self.inbox = inbox
        self.outbox = outbox
        self.access = access

    cdef bint between_frames(self) noexcept:
        return not (self.frame_filled or self.body_left or self.loan_size or self.peer_closed)

    cdef object take_at_once(self, uint64_t tag, Mode mode, Py_buffer* view):
        """The path of most receives: the message lies whole at the front of the link."""
        cdef Header header
        cdef char* data
        cdef Py_ssize_t size, available = self.link.peek(&data)
        self.dry = available == 0
        if available < HEADER_SIZE:
            return None
        memcpy(&header, data, HEADER_SIZE)  # the peer may be able to change the original
        size = header.length
        if (
            header.code != frames.MESSAGE
            or header.word != tag
            or size > min(available - HEADER_SIZE, MAX_SMALL)
            or <uint64_t>size > self.inbox.max_message_size
            or (mode == INTO and size > view.len)
        ):
            return None
        self.inbox.charge(cost_of(size, -1))
        if mode == INTO:
            contents = size
            copy_from_peer(<char*>view.buf, data + HEADER_SIZE, size)
        else:
            contents = new_bytearray(size)
            copy_from_peer(PyByteArray_AS_STRING(contents), data + HEADER_SIZE, size)
        self.link.consume(HEADER_SIZE + size)
        self.inbox.count(tag, size)
        self.inbox.refund(cost_of(size, -1))
        return contents

    cdef int read_receipts(self) except -1:
        """For a sender. It stops at a message, which would miss the buffer of its receive."""
        cdef char* data
        for _ in range(MAX_RECEIPTS):
            if not (self.outbox.awaits_receipt() and self.between_frames()):
                break
            if self.link.peek(&data) == 0 or data[0] not in (frames.RECEIPT, frames.CREDIT):
                break
            self.read_frame()
        return 0

    cdef int send_receipt(self) except -1:
        """Only when the link has run dry. The kernel of a sender that has exited answers with a
        reset, and drops what it had still to deliver.
        """
        if self.receipt_owed and not (self.peer_closed or self.link.lagged()):
            self.spool.header(frames.RECEIPT, 0, self.receipt_owed)
            self.receipt_owed = 0
        return 0

    cdef Py_ssize_t step(self) except -1:
        """Returns how many bytes it dealt with, which is 0 if it has to wait."""
        if self.body_left:
            return self.read_body()
        if self.loan_size:
            return self.read_loan()
        return self.read_frame()

    cdef Py_ssize_t read_frame(self) except -1:
        cdef char* data
        cdef Py_ssize_t size = HEADER_SIZE, count
        if self.frame_filled >= HEADER_SIZE:
            size += arguments_size(&self.frame.header)
        count = min(self.link.peek(&data), size - self.frame_filled)
        if count == 0:
            return 0
        memcpy(<char*>&self.frame + self.frame_filled, data, count)
        self.link.consume(count)
        self.frame_filled += count
        if self.frame_filled == HEADER_SIZE:
            size += arguments_size(&self.frame.header)
        if self.frame_filled == size:
            self.frame_filled = 0
            self.on_frame()
        return count

    cdef Py_ssize_t read_body(self) except -1:
        cdef Message small = self.small
        cdef Landing landing = self.transfer if small is None else <Landing>small
        cdef char* into = bin
        cdef Py_ssize_t room = MAX_SMALL if landing.discards else landing.window(&into)
        cdef Py_ssize_t total = self.transfer_size if small is None else 0
        cdef Py_ssize_t count = self.link.read(into, min(room, self.body_left), total)
        self.body_left -= count
        landing.advance(count)
        if small is not None and not self.body_left:
            self.small = None
            self.inbox.on_whole(small)
        return count

    cdef Py_ssize_t read_loan(self) except -1:
        cdef char* into
        cdef Py_ssize_t count = self.loan_size - self.loan_fetched
        if not self.transfer.discards:
            count = min(self.transfer.window(&into), count)
            count = self.link.fetch(
                into, self.frame.arguments[0] + self.loan_fetched, self.frame.arguments[1], count
            )
        self.link.fetch_pending = count == 0
        if count != REFUSED:
            self.loan_fetched += count
            self.transfer.advance(count)
        if count == REFUSED or self.loan_fetched == self.loan_size:
            self.loan_size, self.loan_likely = 0, count != REFUSED
            self.spool.header(frames.RETURN, 0, self.loan_fetched)
        return 1 if count == REFUSED else count

    cdef int prepare_for_loan(self) except -1:
        """Called once RETURN is written, so that the two sides register at the same time."""
        cdef char* into
        cdef Py_ssize_t room
        if not self.loan_likely or self.body_left:
            return 0
        self.loan_likely = False
        if self.transfer.discards or not self.transfer.remaining:
            return self.link.stop_fetch()
        room = self.transfer.window(&into)
        return self.link.prepare_fetch(into, room)

    cdef int on_frame(self) except -1:
        cdef int kind = self.frame.header.code & 0xff
        cdef Py_ssize_t parts = <Py_ssize_t>(self.frame.header.code >> 8) - 1
        cdef Py_ssize_t length = self.frame.header.length
        cdef uint64_t word = self.frame.header.word
        cdef Message message
        if self.peer_closed and kind in (frames.MESSAGE, frames.OFFER, frames.START, frames.PUT):
            raise ProtocolError("it sent a message after it had closed")
        if kind == frames.MESSAGE:
            if not table_size(parts) <= length <= MAX_SMALL:
                raise ProtocolError(f"it sent a small message of {length} bytes")
            message = self.inbox.announce(word, length - table_size(parts), parts, True)
            if length:
                self.small, self.body_left = message, length
            else:
                self.inbox.on_whole(message)
        elif kind == frames.OFFER:
            self.inbox.on_offer(word, self.frame.arguments[0], self.frame.arguments[1], parts)
        elif kind == frames.WANT and word & frames.receipt_mark():
            self.receipt_owed = word - frames.receipt_mark()
        elif kind == frames.RECEIPT:
            self.outbox.on_receipt(word)
        elif kind == frames.WANT:
            self.outbox.on_want(word)
        elif kind == frames.RETURN:
            self.outbox.on_return(word)
        elif kind == frames.CREDIT:
            self.outbox.on_credit(word)
        elif kind == frames.STARVED:
            self.inbox.peer_starved = True
            self.inbox.refund(0)
        elif kind == frames.FLUSH:
            self.spool.header(frames.FLUSHED, 0, word)
        elif kind == frames.FLUSHED:
            self.outbox.on_flushed(word)
        elif kind == frames.CLOSE:
            if self.transfer is not None or self.inbox.offers:
                raise ProtocolError("it closed in the middle of a message")
            self.peer_closed = True
            self.peer_saw_close = word != 0
        elif kind in (frames.GET, frames.OUTCOME, frames.EXPOSE, frames.REVOKE, frames.REVOKED):
            self.access.on_frame(&self.frame)
        else:
            self.on_transfer_frame(kind, word)
        return 0

    cdef int on_transfer_frame(self, int kind, uint64_t word) except -1:
        cdef Landing transfer = self.transfer
        cdef uint64_t size
        if kind in (frames.START, frames.PUT, frames.REPLY):
            if transfer is not None:
                raise ProtocolError("it began a transfer in the middle of another")
            if kind == frames.START:
                self.transfer = self.inbox.on_start(word, self.frame.arguments[0] != 0)
            else:
                self.transfer = self.access.on_transfer(&self.frame)
            self.transfer_size, self.loan_likely = self.transfer.remaining, True
        elif kind == frames.WITHDRAW and word in self.inbox.offers:
            self.inbox.drop(self.inbox.offers.pop(word))
        elif transfer is None:
            raise ProtocolError(f"it sent a frame of kind {kind} outside a transfer")
        elif kind == frames.DATA or kind == frames.LOAN:
            size = self.frame.header.length if kind == frames.DATA else word
            if not 0 < size <= <uint64_t>transfer.remaining:
                raise ProtocolError(f"it sent {size} bytes where {transfer.remaining} were due")
            # Short parts are streamed between the long ones.
            self.loan_likely = kind == frames.DATA and size < <uint64_t>self.link.min_loan
            if kind == frames.DATA:
                self.body_left = size
            else:
                self.loan_size, self.loan_fetched = size, 0
        elif kind == frames.COMMIT:
            if transfer.remaining:
                raise ProtocolError(f"it ended a transfer {transfer.remaining} bytes early")
            self.end_transfer()
            if type(transfer) is Message:
                self.inbox.on_whole(<Message>transfer)
            else:
                transfer.commit()
        else:
            if word != transfer.serial:
                raise ProtocolError("it withdrew a message that it had not offered")
            self.end_transfer()
            if type(transfer) is Message:
                self.inbox.drop(<Message>transfer)
            else:
                transfer.withdraw()
        return 0

    cdef int end_transfer(self) except -1:
        if self.link.registers:
            self.link.stop_fetch()
        self.transfer, self.loan_likely = None, False
        return 0
