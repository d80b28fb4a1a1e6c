"""The caller's side of one-sided access.

A get or put goes straight to the peer's memory if the link can do that and the peer has said
where. Every other one, mistakes included, is asked of the peer, whose refusal harms nothing.
"""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from libc.string cimport memcpy, memset

from ferrule._protocol cimport frames
from ferrule._protocol.link cimport MAX_ACCESSES
from ferrule._protocol.regions cimport (
    CLOSING, GRANTED, KEY_SIZE, MAX_ASKED, OUT_OF_BOUNDS, READ_ONLY, fits, key_at,
)

from collections import deque

from ferrule._base.errors import AccessDenied, Closed, ProtocolError

cdef enum:
    MAX_SHARED = 16384  # regions beyond this are reached by asking


@cython.no_gc
cdef class Request(Operation):
    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef int conclude(self, error) except -1:
        self.put = self.landing = None
        PyBuffer_Release(&self.view)
        return self.succeed() if error is None else self.fail(error)

    def cancel(self):
        return not self.finished and self.channel.cancel_request(self)

    def describe(self):
        verb = "writing to" if self.writing else "reading from"
        return f"{verb} the memory of {self.channel.peer}"


cdef void fill_arguments(Request request, uint64_t* arguments) noexcept:
    memcpy(arguments, <char*>request.key, KEY_SIZE)
    arguments[2], arguments[3] = request.offset, request.view.len


@cython.final
@cython.no_gc
cdef class Put(Send):
    cdef uint64_t arguments[4]

    cdef int announce(self, Spool spool) except -1:
        return spool.frame(frames.PUT, self.serial, self.arguments, 4)


@cython.final
@cython.no_gc
cdef class IncomingReply(Span):
    cdef Access access
    cdef uint64_t number

    cdef int commit(self) except -1:
        cdef Request request = self.access.asked.pop(self.number, None)
        if request is not None:
            request.conclude(None)
        self.access.busy = True
        return 0

    cdef int withdraw(self) except -1:
        cdef Request request = self.access.asked.get(self.number)
        if request is not None:
            request.landing = None
        if not self.discards:  # a loan may have been read after its region had closed
            memset(request.view.buf, 0, request.view.len - self.remaining)
        return 0


@cython.final
@cython.no_gc
cdef class Shared:
    cdef uint64_t address, key, size
    cdef bint writable


@cython.final
@cython.no_gc
cdef class Access:
    def __init__(self, Link link, Spool spool, Outbox outbox, peer):
        self.link = link
        self.spool = spool
        self.outbox = outbox
        self.regions = Regions(link, spool, outbox)
        self.peer = peer
        self.asked, self.shared = {}, {}
        self.direct, self.revoked = [], []

    cdef int add(self, Request request) except -1:
        if self.waiting is None:
            self.waiting = deque()
        self.waiting.append(request)
        self.busy = True
        return 0

    cdef bint work(self) except -1:
        """Called while `busy`, and after the input was read: it may hold a revocation."""
        cdef Request request
        cdef bint moved = False
        while self.direct:
            request = self.link.finished_access()
            if request is None:
                break
            self.direct.remove(request)
            request.conclude(None)
            moved = True
        self.confirm_revocations()
        while self.waiting and self.start(self.waiting[0]):
            self.waiting.popleft()
            moved = True
        self.busy = len(self.direct) > 0
        return moved

    cdef bint start(self, Request request) except -1:
        cdef Shared shared = self.shared.get(request.key)
        cdef Py_ssize_t size = request.view.len
        cdef uint64_t arguments[4]
        cdef Put put
        if (
            shared is not None
            and size
            and fits(request.offset, size, shared.size)
            and (shared.writable or not request.writing)
        ):
            if len(self.direct) >= MAX_ACCESSES:
                return False
            request.direct = self.link.start_access(
                request, <char*>request.view.buf, shared.address + request.offset, shared.key,
                size, request.writing,
            )
            if request.direct:
                self.direct.append(request)
                return True
            if self.direct:  # these may be holding the locked memory that it needs
                return False
        if len(self.asked) >= MAX_ASKED:
            return False
        if request.writing:
            request.put = put = Put.__new__(Put)
            fill_arguments(request, put.arguments)
            put.borrow(<char*>request.view.buf, size)
            self.outbox.add(put)
        else:
            self.outbox.last_serial += 1
            fill_arguments(request, arguments)
            self.spool.frame(frames.GET, self.outbox.last_serial, arguments, 4)
        request.number = self.outbox.last_serial
        self.asked[request.number] = request
        return True

    cdef int cancel(self, Request request) except -1:
        """One that the peer will still answer stays in `asked`, and its answer is thrown away."""
        self.busy = True
        if request.direct:
            self.link.stop_access(request)
            self.direct.remove(request)
        elif not request.number:
            self.waiting.remove(request)
        elif request.landing is not None:
            self.link.call_off_fetch()
            request.landing.discards = True
        elif request.put is not None and self.outbox.withdraw(request.put):
            del self.asked[request.number]
        return 0

    cdef int abandon(self, error) except -1:
        """Fails every request. The peer will answer no more."""
        cdef Request request
        for request in [*(self.waiting or ()), *self.direct, *self.asked.values()]:
            if not request.finished:
                self.cancel(request)
                request.conclude(error)
        return 0

    cdef int confirm_revocations(self) except -1:
        cdef Request request
        cdef bytes key
        for key in self.revoked[:] if self.revoked else ():
            for request in self.direct:
                if request.key == key:
                    break
            else:
                self.revoked.remove(key)
                self.spool.header(frames.REVOKED, KEY_SIZE, 0)
                self.spool.append(<char*>key, KEY_SIZE)
        return 0

    cdef int on_frame(self, Frame* frame) except -1:
        cdef int kind = frame.header.code
        cdef Shared shared
        if kind == frames.GET:
            self.regions.on_get(frame.header.word, frame.arguments)
        elif kind == frames.REVOKED:
            self.regions.on_revoked(key_at(frame.arguments))
        elif kind == frames.OUTCOME:
            self.on_outcome(frame.header.word, frame.arguments[0])
        elif kind == frames.REVOKE:
            self.shared.pop(key_at(frame.arguments), None)
            if key_at(frame.arguments) not in self.revoked:
                self.revoked.append(key_at(frame.arguments))
            self.confirm_revocations()
        elif len(self.shared) < MAX_SHARED:
            shared = Shared.__new__(Shared)
            shared.address, shared.key = frame.arguments[2], frame.arguments[3]
            shared.size, shared.writable = frame.arguments[4], frame.header.word != 0
            self.shared[key_at(frame.arguments)] = shared
        return 0

    cdef int on_outcome(self, uint64_t number, uint64_t status) except -1:
        cdef Request request = self.asked.get(number)
        if (
            request is None
            or request.landing is not None
            or (request.put is not None and request.put.remaining)
            or (status == GRANTED and not request.writing)
        ):
            raise ProtocolError("it answered a get or put that was not waiting for that")
        if request.put is not None:
            self.outbox.withdraw(request.put)  # in case the peer answered ahead of the COMMIT
        del self.asked[number]
        self.busy = True
        if status == GRANTED:
            return request.conclude(None)
        if status == CLOSING:
            return request.conclude(Closed(f"{self.peer} is closing the connection"))
        if status == OUT_OF_BOUNDS:
            reason = f"{request.view.len} bytes at offset {request.offset} are out of bounds"
        elif status == READ_ONLY:
            reason = "the region was not exposed with writable=True"
        else:
            reason = "the key is wrong, closed, or from another connection"
        return request.conclude(AccessDenied(f"{self.peer} denied the access: {reason}"))

    cdef Landing on_transfer(self, Frame* frame):
        cdef Request request
        cdef IncomingReply reply
        if frame.header.code == frames.PUT:
            return self.regions.on_put(frame.header.word, frame.arguments)
        request = self.asked.get(frame.arguments[0])
        if request is None or request.writing:
            raise ProtocolError("it replied to a get that was not made")
        reply = IncomingReply.__new__(IncomingReply)
        reply.access, reply.number, reply.serial = self, request.number, frame.header.word
        reply.next_byte, reply.remaining = <char*>request.view.buf, request.view.len
        reply.discards = request.finished
        if not request.finished:
            request.landing = reply
        return reply
