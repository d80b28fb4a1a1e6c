"""A transport whose every move is the test's to make."""

from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from ferrule._base.segments cimport Segments, copy_in, copy_out
from ferrule._base.threads cimport Gil
from ferrule._protocol.stream cimport (
    COPIED, COPYING, LOST, NEVER_POSSIBLE, REFUSED, Copy, Registration, RemoteMemory, Stream,
    set_cause,
)

cdef enum:
    POLLIN = 1


cdef class FakeStream(Stream):
    cdef public bytearray outgoing, incoming
    cdef public size_t capacity  # of `outgoing`
    cdef public bint hung_up

    def __init__(self, capacity, resets=False, RemoteMemory memory=None):
        self.name, self.capacity, self.resets = "fake", capacity, resets
        self.outgoing, self.incoming = bytearray(), bytearray()
        if memory is not None:
            self.memory = memory

    cdef size_t write(self, iovec* pieces, int count) noexcept nogil:
        cdef size_t before, size
        cdef int index
        with gil:
            before = len(self.outgoing)
            for index in range(count):
                size = min(pieces[index].iov_len, self.capacity - len(self.outgoing))
                self.outgoing += (<char*>pieces[index].iov_base)[:size]
            return len(self.outgoing) - before

    cdef size_t peek(self, char** data) noexcept nogil:
        with gil:
            if self.hung_up and not self.incoming:
                set_cause(&self.fault, LOST, "it hung up")
            data[0] = self.incoming
            return len(self.incoming)

    cdef void consume(self, size_t count) noexcept nogil:
        with gil:
            del self.incoming[:count]

    cdef int arm(self, bint writing) noexcept nogil:
        with gil:
            if writing and <size_t>len(self.outgoing) < self.capacity:
                return 0
            return 0 if self.incoming or self.hung_up else POLLIN

    cdef uint64_t undelivered(self) noexcept nogil:
        with gil:
            return len(self.outgoing)


cdef class FakeMemory(RemoteMemory):
    """Copies within this process, a piece at a time. Without a peer, it refuses every copy."""

    cdef public FakeMemory peer
    cdef public uint64_t piece
    cdef public bint refuses, refuses_for_good, refuses_to_start
    cdef readonly dict grants  # whether each key is writable
    cdef readonly list copies
    cdef readonly uint64_t copied
    cdef uint64_t last_key

    def __init__(self, max_reads, min_message, piece, max_in_flight=2):
        self.max_reads, self.min_message = max_reads, min_message
        self.piece, self.max_in_flight, self.busy = piece, max_in_flight, True
        self.grants, self.copies = {}, []

    cdef bint register(self, Segments* memory, bint writable,
                       Registration* registration) noexcept nogil:
        if self.refuses_to_start:
            return False
        self.last_key += 1
        registration[0] = Registration(self.last_key, memory)
        with gil:
            self.grants[self.last_key] = writable
        return True

    cdef void deregister(self, Registration* registration) noexcept nogil:
        registration.handle = NULL
        with gil:
            del self.grants[registration.key]

    cdef bint submit(self, Copy* copy) noexcept nogil:
        if self.refuses_to_start:
            return False
        copy.state, copy.done = COPYING, 0
        with gil:
            assert copy.size and not copy.local.strided
            assert copy.local_offset + copy.size <= copy.local.size
            assert copy.remote_offset + copy.size <= copy.remote.size
            self.copies.append(<size_t>copy)
        return True

    cdef bint has_work(self) noexcept nogil:
        with gil:
            return len(self.copies) > 0

    cdef Copy* poll(self, Gil* unused) noexcept nogil:
        cdef Copy* copy
        with gil:
            if not self.copies:
                return NULL
            # Over several adapters they end in any order.
            index = self.moves % len(self.copies) if self.max_reads > 1 else 0
            copy = <Copy*><size_t>self.copies[index]
            self.advance(copy)
            return NULL if copy.state == COPYING else <Copy*><size_t>self.copies.pop(index)

    cdef advance(self, Copy* copy):
        cdef uint64_t size = min(self.piece, copy.size - copy.done)
        cdef bytearray piece = bytearray(size)
        if self.refuses or self.peer is None:
            copy.state = NEVER_POSSIBLE if self.refuses_for_good else REFUSED
            return
        if copy.key not in self.peer.grants:
            copy.state = REFUSED
            return
        if copy.writing:
            assert self.peer.grants[copy.key]
            copy_out(copy.local, copy.local_offset + copy.done, piece, size)
            copy_in(copy.remote, copy.remote_offset + copy.done, piece, size)
        else:
            copy_out(copy.remote, copy.remote_offset + copy.done, piece, size)
            copy_in(copy.local, copy.local_offset + copy.done, piece, size)
        copy.done += size
        self.copied += size
        self.moves += 1
        copy.state = COPIED if copy.done == copy.size else COPYING

    cdef void cancel(self, Copy* copy) noexcept nogil:
        with gil:
            self.copies.remove(<size_t>copy)
