"""The target's side of one-sided access: exposed memory, and serving the peer's gets and puts."""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from libc.string cimport memcpy, memset

from ferrule._protocol.frames cimport EXPOSE, OUTCOME, REPLY, REVOKE
from ferrule._protocol.sending cimport Send

import os

from ferrule._base.errors import ProtocolError


def new_key():
    return os.urandom(KEY_SIZE)


@cython.no_gc
cdef class Span(Landing):
    """Lands in one piece of memory that someone else holds."""

    cdef Py_ssize_t window(self, char** into) except -1:
        into[0] = self.next_byte
        return self.remaining

    cdef int advance(self, Py_ssize_t count) except -1:
        self.next_byte += count
        self.remaining -= count
        return 0


@cython.final
@cython.no_gc
cdef class IncomingPut(Span):
    cdef Regions regions
    cdef Exposure exposure
    cdef uint64_t status
    cdef char* first_byte

    cdef int commit(self) except -1:
        self.regions.incoming = None
        return self.regions.spool.frame(OUTCOME, self.serial, &self.status, 1)

    cdef int withdraw(self) except -1:
        self.regions.incoming = None
        if not self.discards:  # a loan may have been read after its buffer was reused
            memset(self.first_byte, 0, self.next_byte - self.first_byte)
        return 0


@cython.final
@cython.no_gc
cdef class Reply(Send):
    cdef Regions regions
    cdef Exposure exposure
    cdef uint64_t number

    cdef int announce(self, Spool spool) except -1:
        return spool.frame(REPLY, self.serial, &self.number, 1)

    cdef int sent(self) except -1:
        if self in self.regions.replies:
            self.regions.replies.remove(self)
        return 0


@cython.final
@cython.no_gc
cdef class Exposure(Operation):
    """As an operation, it ends when the memory is its owner's alone again."""

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    def cancel(self):
        """Stops waiting for the peer to agree."""
        if not self.finished:
            self.channel.revoke(self, True)
        return False


@cython.final
@cython.no_gc
cdef class Regions:
    def __init__(self, Link link, Spool spool, Outbox outbox):
        self.link = link
        self.spool = spool
        self.outbox = outbox
        self.exposures = {}
        self.replies = []
        self.serving = True

    cdef int expose(self, Exposure exposure) except -1:
        cdef uint64_t arguments[5]
        cdef char* data = <char*>exposure.view.buf
        self.exposures[exposure.key] = exposure
        exposure.open = True
        if exposure.view.len:
            exposure.handle = self.link.share(
                data, exposure.view.len, exposure.writable, &arguments[3]
            )
        if exposure.handle is not None:
            memcpy(arguments, <char*>exposure.key, KEY_SIZE)
            arguments[2], arguments[4] = <uint64_t>data, exposure.view.len
            self.spool.frame(EXPOSE, exposure.writable, arguments, 5)
        return 0

    cdef int revoke(self, Exposure exposure) except -1:
        """The peer is told before memory is unshared, since a refused access breaks the link."""
        cdef uint64_t arguments[2]
        if not exposure.open:
            return 0
        exposure.open = False
        self.interrupt(exposure)
        if exposure.handle is None:
            return self.release(exposure)
        memcpy(arguments, <char*>exposure.key, KEY_SIZE)
        return self.spool.frame(REVOKE, 0, arguments, 2)

    cdef int release(self, Exposure exposure) except -1:
        handle, exposure.handle = exposure.handle, None
        if handle is not None:
            self.link.unshare(handle)
        exposure.open = False
        self.exposures.pop(exposure.key, None)
        PyBuffer_Release(&exposure.view)
        return exposure.succeed()

    cdef int interrupt(self, Exposure exposure) except -1:
        """Denies what is under way in this region, or with None in any."""
        cdef Reply reply
        cdef IncomingPut put = self.incoming
        cdef uint64_t status = CLOSING if exposure is None else UNKNOWN_KEY
        for reply in self.replies[:]:
            if exposure is None or reply.exposure is exposure:
                self.replies.remove(reply)
                if self.outbox.withdraw(reply):
                    self.spool.frame(OUTCOME, reply.number, &status, 1)
        if put is not None and exposure is not None and put.exposure is exposure:
            self.link.call_off_fetch()
            put.discards, put.status = True, UNKNOWN_KEY
        return 0

    cdef int stop_serving(self) except -1:
        self.serving = False
        return self.interrupt(None)

    cdef int abandon(self) except -1:
        """Releases every region without waiting for the peer."""
        del self.replies[:]
        for exposure in list(self.exposures.values()):
            self.interrupt(exposure)
            self.release(exposure)
        self.incoming = None
        return 0

    cdef int on_get(self, uint64_t number, uint64_t* arguments) except -1:
        cdef Exposure exposure = self.exposures.get(key_at(arguments))
        cdef uint64_t status = judge(exposure, arguments, False) if self.serving else CLOSING
        cdef Reply reply
        if len(self.replies) > 2 * MAX_ASKED:
            raise ProtocolError(f"it has more than {MAX_ASKED} gets waiting")
        if status != GRANTED:
            return self.spool.frame(OUTCOME, number, &status, 1)
        reply = Reply.__new__(Reply)
        reply.regions, reply.exposure, reply.number = self, exposure, number
        reply.borrow(<char*>exposure.view.buf + arguments[2], arguments[3])
        self.replies.append(reply)
        return self.outbox.add(reply)

    cdef Landing on_put(self, uint64_t serial, uint64_t* arguments):
        cdef IncomingPut put = IncomingPut.__new__(IncomingPut)
        if arguments[3] >> 62:
            raise ProtocolError(f"it began a put of {arguments[3]} bytes")
        put.regions, put.serial, put.remaining = self, serial, arguments[3]
        put.exposure = self.exposures.get(key_at(arguments))
        put.status = judge(put.exposure, arguments, True)
        put.discards = put.status != GRANTED
        if not put.discards:
            put.first_byte = put.next_byte = <char*>put.exposure.view.buf + arguments[2]
        self.incoming = put
        return put

    cdef int on_revoked(self, bytes key) except -1:
        cdef Exposure exposure = self.exposures.get(key)
        if exposure is not None and not exposure.open:
            self.release(exposure)
        return 0


cdef uint64_t judge(Exposure exposure, uint64_t* arguments, bint writing) noexcept:
    if exposure is None or not exposure.open:
        return UNKNOWN_KEY
    if writing and not exposure.writable:
        return READ_ONLY
    return GRANTED if fits(arguments[2], arguments[3], exposure.view.len) else OUT_OF_BOUNDS
