"""RDMA reads and writes of memory that is registered where it lies, for gets and puts.

Messages are not read this way. Their keys could not be taken back from a peer that is stopped
without breaking the queue pair, and a cancelled send must leave nothing readable.
"""

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from posix.unistd cimport usleep

from ferrule._base.lists cimport List, append, first, following, init_list, unlink
from ferrule._base.native cimport monotonic
from ferrule._base.segments cimport Segments
from ferrule._base.threads cimport Gil
from ferrule._protocol.stream cimport COPIED, COPYING, Copy, Registration, RemoteMemory
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.stream cimport ACCESSED, MAX_SENDS, RdmaStream, describe_transfer
from ferrule._transports.rdma.verbs cimport explain_registration

cdef enum:
    MAX_IN_FLIGHT = 16
    MAX_PIECES = 2  # in flight, so that one moves while the next is posted
    MAX_READS = 8  # in a piece
    MAX_WORK = 30

cdef double CANCEL_TIMEOUT = 2.0  # for transfers in flight, when their memory is wanted back

# With the receives this stays under 128, since drivers lock queues in powers of two.
SEND_DEPTH = MAX_SENDS + MAX_WORK + 1  # and a probe

cdef struct Posting:  # of one copy
    libs.ibv_mr* mr
    int number, in_flight
    bint unfenced


def attach(RdmaStream stream, uint64_t piece_size, uint64_t read_size):
    stream.memory, stream.on_accessed = RdmaMemory(stream, piece_size, read_size), on_accessed


cdef void on_accessed(void* memory, uint64_t detail) noexcept nogil:
    (<RdmaMemory>memory).complete(detail & 0xFFFF, detail >> 16)


cdef inline bint is_done(Copy* copy) noexcept nogil:
    cdef Posting* posting = <Posting*>copy.handle
    return copy.issued == copy.size and not posting.unfenced and not posting.in_flight


@cython.final
cdef class RdmaMemory(RemoteMemory):
    cdef RdmaStream stream
    cdef libs.ibv_pd* domain
    cdef uint64_t piece_size, read_size
    cdef bint iwarp
    cdef List copies  # oldest first
    cdef int last_number, work
    cdef uint64_t bytes_in_flight

    def __init__(self, RdmaStream stream, uint64_t piece_size, uint64_t read_size):
        self.stream, self.domain = stream, stream.pair.domain.pd
        self.piece_size, self.read_size = min(piece_size, MAX_READS * read_size), read_size
        self.iwarp, self.max_in_flight = stream.pair.domain.device.iwarp, MAX_IN_FLIGHT
        init_list(&self.copies)

    cdef libs.ibv_mr* pin(self, Segments* memory, int access) noexcept nogil:
        cdef libs.ibv_mr* mr
        if self.stream.ending.kind or memory.count != 1:
            return NULL
        if (mr := libs.ibv_reg_mr(self.domain, memory.items.start, memory.size, access)) == NULL:
            explain_registration(
                self.stream.slow_path, sizeof(self.stream.slow_path), memory.size, errno
            )
        return mr

    cdef bint register(self, Segments* memory, bint writable,
                       Registration* registration) noexcept nogil:
        cdef int access = libs.IBV_ACCESS_REMOTE_READ
        cdef libs.ibv_mr* mr
        if writable:
            access |= libs.IBV_ACCESS_LOCAL_WRITE | libs.IBV_ACCESS_REMOTE_WRITE
        if (mr := self.pin(memory, access)) != NULL:
            registration[0] = Registration(mr.rkey, mr)
        return mr != NULL

    cdef void deregister(self, Registration* registration) noexcept nogil:
        libs.ibv_dereg_mr(<libs.ibv_mr*>registration.handle)
        registration.handle = NULL

    cdef bint submit(self, Copy* copy) noexcept nogil:
        cdef int access = 0 if copy.writing else libs.IBV_ACCESS_LOCAL_WRITE
        cdef Posting* posting
        if self.iwarp and not copy.writing:  # where the answer to a read arrives as a write
            access |= libs.IBV_ACCESS_REMOTE_WRITE
        if copy.for_message or copy.remote.count != 1:
            return False
        if (posting := <Posting*>calloc(1, sizeof(Posting))) == NULL:
            return False
        posting.mr = self.pin(copy.local, access)
        if posting.mr == NULL:
            free(posting)
            return False
        # They complete in order, so a number is never met again while it is in flight.
        posting.number = self.last_number = (self.last_number + 1) & 0xFFFF
        copy.handle, copy.state, copy.issued, copy.done = posting, COPYING, 0, 0
        append(&self.copies, &copy.node, copy)
        self.busy = True
        self.post_more()
        return True

    cdef inline int work_for(self, uint64_t size) noexcept nogil:
        """The most work requests that a piece takes."""
        return (max(size, <uint64_t>1) - 1) // self.read_size + 1

    cdef inline bint needs_fence(self, bint writing) noexcept nogil:
        """On iWARP a write completes before it arrives. Soft-RoCE can call a read a success as it
        gives up on it, and fails only what follows.
        """
        return writing if self.iwarp else self.stream.software and not writing

    cdef void post_more(self) noexcept nogil:
        cdef Copy* copy = <Copy*>first(&self.copies)
        cdef Posting* posting
        cdef uint64_t size
        while copy != NULL and not self.stream.ending.kind:
            posting, size = <Posting*>copy.handle, min(copy.size - copy.issued, self.piece_size)
            if not size and not posting.unfenced:
                copy = <Copy*>following(&copy.node)
                continue
            if self.bytes_in_flight >= MAX_PIECES * self.piece_size:
                return
            if self.work + self.work_for(size) > MAX_WORK:
                return
            self.post_piece(copy, size)
            posting.unfenced = size and self.needs_fence(copy.writing)
            posting.in_flight += 1
            copy.issued += size
            self.work += self.work_for(size)
            self.bytes_in_flight += size

    cdef void post_piece(self, Copy* copy, uint64_t size) noexcept nogil:
        """Its reads complete in order, so only the last is signalled."""
        cdef Posting* posting = <Posting*>copy.handle
        cdef uint64_t ticket = (size << 16 | posting.number) << 8 | ACCESSED, start
        cdef char* local = copy.local.items.start + copy.local_offset + copy.issued
        cdef uint64_t address = <uint64_t>copy.remote.items.start + copy.remote_offset + copy.issued
        cdef uint32_t key = copy.key
        cdef libs.ibv_send_wr work[MAX_READS]
        cdef libs.ibv_sge parts[MAX_READS]
        cdef int index
        if not size:
            self.stream.post_fence(ticket)
            return
        if copy.writing:
            self.stream.post_transfer(
                ticket, libs.IBV_WR_RDMA_WRITE, local, size, posting.mr.lkey, address, key
            )
            return
        for index in range(self.work_for(size)):
            start = index * self.read_size
            parts[index] = libs.ibv_sge(
                <size_t>(local + start), min(size - start, self.read_size), posting.mr.lkey
            )
            describe_transfer(&work[index], &parts[index], ticket, libs.IBV_WR_RDMA_READ,
                              address + start, key)
            if index:
                work[index - 1].next, work[index - 1].send_flags = &work[index], 0
        self.stream.post(work)

    cdef void complete(self, int number, uint64_t size) noexcept nogil:
        cdef Copy* copy = <Copy*>first(&self.copies)
        self.work -= self.work_for(size)
        self.bytes_in_flight -= size
        self.moves += 1
        while copy != NULL:
            if (<Posting*>copy.handle).number == number:
                (<Posting*>copy.handle).in_flight -= 1
            copy = <Copy*>following(&copy.node)
        self.post_more()

    cdef Copy* first_done(self) noexcept nogil:
        cdef Copy* copy = <Copy*>first(&self.copies)
        while copy != NULL and not is_done(copy):
            copy = <Copy*>following(&copy.node)
        return copy

    cdef bint has_work(self) noexcept nogil:
        """The stream reaps completions whenever it is read or armed."""
        return self.first_done() != NULL

    cdef Copy* poll(self, Gil* gil) noexcept nogil:
        cdef Copy* copy = self.first_done()
        if copy != NULL:
            copy.state, copy.done = COPIED, copy.size
            self.forget(copy)
        return copy

    cdef void cancel(self, Copy* copy) noexcept nogil:
        cdef double deadline = monotonic() + CANCEL_TIMEOUT
        copy.issued = copy.size
        while not is_done(copy) and not self.stream.ending.kind and monotonic() < deadline:
            usleep(50)
            self.stream.reap()
        if not is_done(copy):
            self.stream.halt("a get or put could not be stopped in any other way")
        self.forget(copy)

    cdef void forget(self, Copy* copy) noexcept nogil:
        libs.ibv_dereg_mr((<Posting*>copy.handle).mr)
        free(copy.handle)
        unlink(&copy.node)
        self.busy = first(&self.copies) != NULL
