"""A link whose every move is the test's to make, and a look at whether a session would sleep."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset
from posix.uio cimport iovec

from ferrule._protocol.link cimport REFUSED, Link
from ferrule._protocol.session cimport Session


cdef class FakeLink(Link):
    cdef public bytearray outgoing
    cdef public bytearray incoming
    cdef public Py_ssize_t capacity  # of `outgoing`
    cdef public Py_ssize_t fetchable  # bytes that fetches may still move
    cdef public Py_ssize_t pins  # for each byte written
    cdef public bint refuses
    cdef public bint reads_recalled  # as a real link may, finding whatever lies there by then
    cdef public bint hung_up
    cdef public FakeLink peer
    cdef public object during_peek
    cdef readonly bint closed, armed
    cdef readonly list calls  # by name, of those that take a real link time
    cdef uint64_t loan, loan_size
    cdef uint64_t landing  # an address in the memory that is registered for fetches, or 0

    def __init__(self, capacity, min_loan=0, registers=False):
        self.name, self.registers, self.calls = "fake", registers, []
        self.outgoing, self.incoming = bytearray(), bytearray()
        self.capacity, self.min_loan, self.max_loan = capacity, min_loan, 100_000

    def holds(self, bytearray buffer):
        """Whether the peer could still read it or write to it."""
        start = <uint64_t><char*>buffer
        addresses = self.landing, self.loan if self.loan_size else 0
        return any(start <= address < start + len(buffer) for address in addresses)

    cdef Py_ssize_t write(self, iovec* pieces, int count) except -1:
        cdef Py_ssize_t before = len(self.outgoing), size
        self.calls.append("write")
        for index in range(count):
            size = min(<Py_ssize_t>pieces[index].iov_len, self.capacity - len(self.outgoing))
            self.outgoing += (<char*>pieces[index].iov_base)[:size]
        self.pinned += self.pins * (len(self.outgoing) - before)
        return len(self.outgoing) - before

    cdef Py_ssize_t peek(self, char** data) except -1:
        if self.during_peek is not None:
            self.during_peek()
        data[0] = self.incoming
        if self.hung_up and not self.incoming:
            self.ended = "it hung up"
        return len(self.incoming)

    cdef int consume(self, Py_ssize_t count) except -1:
        del self.incoming[:count]
        return 0

    cdef int arm(self, bint writing) except -1:
        self.armed = True
        if writing and len(self.outgoing) < self.capacity:
            return 0
        return not (self.fetchable if self.fetch_pending else self.incoming or self.hung_up)

    cdef bint lend(self, char* data, Py_ssize_t size, uint64_t* key) except -1:
        self.calls.append("lend")
        self.loan, self.loan_size, key[0] = <uint64_t>data, size, 7
        return True

    cdef int recall(self) except -1:
        self.loan_size = 0
        return 0

    cdef int reclaim(self) except -1:
        self.calls.append("reclaim")
        return self.recall()

    cdef int prepare_fetch(self, char* into, Py_ssize_t room) except -1:
        self.calls.append("prepare_fetch")
        self.landing = <uint64_t>into
        return 0

    cdef Py_ssize_t fetch(self, char* into, uint64_t address, uint64_t key,
                          Py_ssize_t size) except -1:
        cdef Py_ssize_t count = min(size, self.fetchable)
        if self.refuses or self.peer is None or not (self.peer.loan_size or self.reads_recalled):
            return REFUSED
        if self.registers:
            self.landing = <uint64_t>into
        if self.peer.loan_size:
            assert key == 7 and 0 <= address - self.peer.loan <= self.peer.loan_size - size
            memcpy(into, <char*>address, count)
        else:
            memset(into, 0xDD, count)
        self.fetchable -= count
        return count

    cdef int stop_fetch(self) except -1:
        self.calls.append("stop_fetch")
        self.landing = 0
        return 0

    cdef bint delivered(self) except -1:
        return not self.outgoing

    cpdef close(self):
        self.closed = True
        self.loan_size = self.landing = 0


def would_sleep(Session session):
    return session.over or session.arm() != 0
