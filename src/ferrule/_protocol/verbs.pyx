"""Starting and cancelling each thing that a caller can ask of a connection. Nothing here waits.

Arguments are checked before `enter`, so that a bad one raises before anything is sent.
"""

from cpython.buffer cimport PyBuffer_Release

from ferrule._protocol.access cimport Request
from ferrule._base.buffers cimport check_tag, hold_contiguous, hold_readable
from ferrule._protocol.inbox cimport Mailbox
from ferrule._protocol.outbox cimport Flush
from ferrule._protocol.receiving cimport INTO, PARTS, PROBE, WHOLE
from ferrule._protocol.regions cimport KEY_SIZE, Exposure

from ferrule._base.errors import AccessDenied, MessageTooLarge, blamed
from ferrule._base.options import check_count
from ferrule._base.operation import cancelled_error, finished

cdef uint64_t RESERVED = <uint64_t>1 << 63


cdef class Verbs(Session):
    cdef int check_size(self, Py_ssize_t size) except -1:
        if <uint64_t>size > self.peer_max_message_size:
            raise MessageTooLarge(
                f"the message has {size} bytes but {self.peer} takes at most "
                f"{self.peer_max_message_size}; split it, or raise max_message_size there"
            )
        return 0

    cdef Operation send_buffer(self, data, uint64_t tag, bint waited_for):
        """Returns None if the message has left already."""
        cdef Py_buffer view
        cdef Py_ssize_t left
        cdef Send send
        hold_readable(data, &view)
        try:
            self.check_size(view.len)
            self.enter()
            try:
                self.check_open()
                try:
                    left = self.outbox.write_at_once(tag, &view)
                except (OSError, MemoryError) as error:
                    self.on_fault(error)
                    left = -1
                if left == 0:
                    return None
                send = Send.__new__(Send)
                if left > 0:
                    send.channel = self
                    self.outbox.settle(send)
                    return send
            finally:
                self.leave()
            send.take_over(&view)
            send.waited_for = waited_for
        finally:
            PyBuffer_Release(&view)
        return self.start_send(send, tag)

    cdef Operation start_send(self, Send send, uint64_t tag):
        send.tag, send.channel = tag, self
        try:
            self.check_size(send.size)
            self.enter()
            try:
                self.check_open()
                self.outbox.add(send)
                try:
                    self.reader.read_receipts()
                except (OSError, MemoryError) as error:
                    self.on_fault(error)
                self.push()
            finally:
                self.leave()
        except BaseException:
            if not send.serial:
                send.let_go()
            raise
        return send

    def isend(self, data, tag):
        return self.send_buffer(data, check_tag(tag), False) or finished()

    def isend_parts(self, buffers, tag):
        cdef uint64_t number = check_tag(tag)
        cdef Send send = Send.__new__(Send)
        send.take_parts(buffers)
        send.waited_for = True  # callers have no form of it that returns at once
        return self.start_send(send, number)

    def isend_reserved(self, data, number):
        return self.send_buffer(data, RESERVED | check_tag(number), False) or finished()

    def cancel_send(self, Send send):
        self.enter()
        try:
            if send.finished or not self.outbox.withdraw(send):
                send.succeed()  # its last bytes leave without it
                return False
            send.fail(cancelled_error())
            self.push()
            return True
        finally:
            self.leave()

    def flush(self):
        cdef Flush flush = Flush.__new__(Flush)
        flush.channel = self
        self.enter()
        try:
            self.check_open()
            self.outbox.add_flush(flush)
            self.push()
        finally:
            self.leave()
        return flush

    def cancel_flush(self, Flush flush):
        self.enter()
        try:
            if not flush.finished:
                self.outbox.flushes.remove(flush)
            return flush.fail(cancelled_error())
        finally:
            self.leave()

    cdef object take(self, uint64_t tag, Mode mode, Py_buffer* view, double limit):
        """Returns the next message if it needs no operation, or else None."""
        cdef Mailbox box
        self.enter()
        try:
            self.reader.dry = False
            if self.aborted:
                self.check_open()
            box = self.inbox.find(tag)
            if box is None:
                if self.over or mode == PARTS or not self.reader.between_frames():
                    return None
                contents = self.take_from_link(tag, mode, view, limit)
            elif box.receiver is not None or not box.message.whole:
                return None
            elif mode == INTO and box.message.size > view.len:
                return None
            else:
                contents = self.inbox.take(box, mode, view)
            if self.spool.size:
                self.push()
            return contents
        finally:
            self.leave()

    cdef bint only_lacks_input(self) noexcept:
        """After `take` has failed: whether a turn would find nothing to do either."""
        return self.reader.dry and self.link.ended is None and not (
            self.outbox.writing() or self.outbox.moving is not None or self.access.busy
        )

    cdef object take_from_link(self, uint64_t tag, Mode mode, Py_buffer* view, double limit):
        try:
            self.await_input(limit)
            return self.reader.take_at_once(tag, mode, view)
        except (OSError, MemoryError) as error:
            self.on_fault(error)
            return None

    cdef int await_input(self, double limit) except -1:
        """A subclass with a clock may poll the link here, for a moment."""
        return 0

    cdef Receive post(self, uint64_t tag, Mode mode, buffer, bint holds):
        """Unless the mode is INTO, `buffer` is None or a function to decode the message with."""
        cdef Receive receive = Receive.__new__(Receive)
        receive.tag, receive.mode, receive.holds, receive.channel = tag, mode, holds, self
        receive.any_tag = mode == PROBE and tag == RESERVED
        if mode == INTO:
            hold_contiguous(buffer, &receive.view, True)
        else:
            receive.decode = buffer
        self.enter()
        try:
            if self.aborted:
                self.check_open()
            try:
                self.inbox.post(receive)
                self.inbox.ask()
            except (OSError, MemoryError) as error:
                self.on_fault(error)
                if not receive.posted and not receive.finished:
                    self.check_open()
            if self.spool.size:
                self.push()
        finally:
            self.leave()
        return receive

    def irecv(self, tag, bint holds=False):
        return self.post(check_tag(tag), WHOLE, None, holds)

    def irecv_into(self, buffer, tag, bint holds=False):
        return self.post(check_tag(tag), INTO, buffer, holds)

    def irecv_parts(self, tag, bint holds=False):
        return self.post(check_tag(tag), PARTS, None, holds)

    def irecv_reserved(self, number):
        return self.post(RESERVED | check_tag(number), WHOLE, None, False)

    def probe(self, tag):
        """With None, for any tag."""
        return self.post(RESERVED if tag is None else check_tag(tag), PROBE, None, False)

    def look_at(self, Receive receive):
        """What `collect` will return, while the message is still queued."""
        self.enter()
        try:
            return self.inbox.find(receive.tag).message.contents(receive.mode, NULL)
        finally:
            self.leave()

    def break_off(self, error):
        """Ends the connection over a ProtocolError in a message, and returns what to raise."""
        self.enter()
        try:
            self.aborted = True
            self.on_fault(error)
        finally:
            self.leave()
        return blamed(self.peer, error)

    def collect(self, Receive receive):
        self.enter()
        try:
            try:
                contents = self.inbox.collect(receive)
            except MemoryError:
                self.unpost(receive)
                raise
            self.inbox.ask()
            if self.spool.size:
                self.push()
            return contents
        finally:
            self.leave()

    cdef int unpost(self, Receive receive) except -1:
        try:
            if receive.posted:
                self.inbox.unpost(receive)
                self.inbox.ask()
        except (OSError, MemoryError) as error:
            self.on_fault(error)
        return self.push()

    def cancel_receive(self, Receive receive):
        self.enter()
        try:
            if receive.finished:
                return False
            self.unpost(receive)
            receive.fail(cancelled_error())
            return True
        finally:
            self.leave()

    def give_back(self, Receive receive):
        self.enter()
        try:
            self.unpost(receive)
        finally:
            self.leave()

    def expose(self, buffer, bint writable, bytes key):
        cdef Exposure exposure = Exposure.__new__(Exposure)
        hold_contiguous(buffer, &exposure.view, writable)
        exposure.key, exposure.writable, exposure.channel = key, writable, self
        self.enter()
        try:
            self.check_open()
            self.access.regions.expose(exposure)
            self.push()
        finally:
            self.leave()
        return exposure

    def revoke(self, Exposure exposure, bint at_once):
        self.enter()
        try:
            self.access.regions.revoke(exposure)
            if at_once:
                self.access.regions.release(exposure)
            self.push()
        finally:
            self.leave()

    def access_memory(self, key, buffer, offset, bint writing):
        cdef Request request = Request.__new__(Request)
        request.key = memoryview(key).tobytes()
        request.offset = check_count("offset", offset, 0)
        request.writing, request.channel = writing, self
        if len(request.key) != KEY_SIZE:
            raise AccessDenied(f"a key has {KEY_SIZE} bytes, not {len(request.key)}")
        if writing:
            hold_readable(buffer, &request.view)
        else:
            hold_contiguous(buffer, &request.view, True)
        self.enter()
        try:
            self.check_open()
            self.access.add(request)
            self.turn(request)
        finally:
            self.leave()
        return request

    def cancel_request(self, Request request):
        self.enter()
        try:
            if request.finished:
                return False
            self.access.cancel(request)
            request.conclude(cancelled_error())
            self.turn(None)
            return True
        finally:
            self.leave()
