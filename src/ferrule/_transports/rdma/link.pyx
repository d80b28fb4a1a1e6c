"""The RDMA link: the stream, and reads and writes of memory that is registered where it lies."""

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint32_t, uint64_t
from posix.unistd cimport usleep

from ferrule._protocol.link cimport MAX_ACCESSES, REFUSED
from ferrule._base.native cimport monotonic
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.stream cimport (
    ACCESSED, FETCHED, MAX_SENDS, Stream, describe_transfer,
)
from ferrule._transports.rdma.verbs cimport QueuePair, registration_problem

from ferrule._base.errors import ProtocolError

cdef enum:
    MIN_LOAN = 64 << 10
    MAX_PIECES = 2  # in flight, so that one moves while the next is posted
    MAX_READS = 8  # in a piece
    MAX_ACCESS_WORK = 30

cdef double PATIENCE = 2.0  # for transfers in flight, when their memory is wanted back

# Of the whole process's windows that wait for a loan. Senders that pause must not use up the
# locked memory that other connections need.
cdef Py_ssize_t idle_bytes = 0

# With the receives this stays under 128, since drivers lock queues in powers of two.
SEND_DEPTH = MAX_SENDS + MAX_PIECES * MAX_READS + MAX_ACCESS_WORK + 1  # and a probe


cdef void deregister(libs.ibv_mr** holder) noexcept:
    cdef libs.ibv_mr* mr = holder[0]
    holder[0] = NULL
    if mr:
        with nogil:
            libs.ibv_dereg_mr(mr)


@cython.final
@cython.no_gc
cdef class Registration:
    cdef libs.ibv_mr* mr


@cython.final
@cython.no_gc
cdef class Access:
    """A get or a put. `local`, `address` and `unposted` describe what has yet to be posted."""

    cdef object owner
    cdef libs.ibv_mr* mr
    cdef char* local
    cdef uint64_t address
    cdef uint32_t key
    cdef Py_ssize_t unposted
    cdef int number, in_flight
    cdef bint writing, unfenced

    cdef inline bint done(self) noexcept:
        return not (self.unposted or self.unfenced or self.in_flight)


@cython.final
cdef class RdmaLink(Stream):
    cdef Py_ssize_t piece_size, read_size
    cdef bint iwarp
    cdef int sink_access

    cdef libs.ibv_mr* loan
    cdef libs.ibv_mr* window  # where the reads of the peer's loan land
    cdef char* window_start
    cdef char* window_end
    cdef Py_ssize_t idle_size  # its part of `idle_bytes`
    cdef int fetches  # pieces in flight
    cdef Py_ssize_t requested, landed

    cdef set shared
    cdef list accesses  # oldest first
    cdef int next_access, access_work
    cdef Py_ssize_t access_bytes

    def __init__(self, QueuePair pair not None, *arguments, Py_ssize_t piece_size,
                 Py_ssize_t read_size, Py_ssize_t max_loan, **settings):
        self.shared, self.accesses = set(), []
        self.piece_size, self.read_size = min(piece_size, MAX_READS * read_size), read_size
        self.min_loan, self.max_loan = MIN_LOAN, max(max_loan, MIN_LOAN)
        self.registers = True
        self.iwarp = pair.domain.device.iwarp
        self.sink_access = libs.IBV_ACCESS_LOCAL_WRITE
        if self.iwarp:  # where the answer to a read arrives as a write
            self.sink_access |= libs.IBV_ACCESS_REMOTE_WRITE
        Stream.__init__(self, pair, *arguments, **settings)

    cdef int complete_transfer(self, int kind, uint64_t detail) except -1:
        cdef Access access
        self.heard = True
        if kind == ACCESSED:
            self.access_work -= self.work_for(detail >> 16)
            self.access_bytes -= detail >> 16
            for access in self.accesses:
                if access.number == <int>(detail & 0xFFFF):
                    access.in_flight -= 1
            self.post_accesses()
        elif self.fetches:
            self.fetches -= 1
            self.landed += detail
        return 0

    cdef bint has_work(self) noexcept:
        cdef Access access
        for access in self.accesses:
            if access.done():
                return True
        # Input has to wait behind a fetch, whose reads are sure to wake the sleeper.
        return self.landed or (self.arrival_count and not self.fetches)

    cdef libs.ibv_mr* register(self, char* data, Py_ssize_t size, int access) except? NULL:
        cdef libs.ibv_pd* pd = self.pair.domain.pd
        cdef libs.ibv_mr* mr
        cdef int code
        with nogil:
            mr = libs.ibv_reg_mr(pd, data, size, access)
            code = errno
        if not mr:
            self.slow_path = registration_problem(size, code)
        return mr

    cdef bint linger(self, double deadline) except -1:
        """Waits a moment for completions. Returns false when there is no point."""
        if self.ending is not None or monotonic() > deadline:
            return False
        with nogil:
            usleep(50)
        try:
            self.reap()
        except ProtocolError:  # which has ended the link; the caller must still get its memory
            return False
        return True

    cdef inline int work_for(self, Py_ssize_t size) noexcept:
        """The most work requests that a piece takes."""
        return max(size - 1, 0) // self.read_size + 1

    cdef int post_reads(self, uint64_t ticket, char* into, Py_ssize_t size, uint32_t local_key,
                        uint64_t address, uint32_t key) except -1:
        """One piece. Its reads complete in order, so only the last is signalled."""
        cdef libs.ibv_send_wr work[MAX_READS]
        cdef libs.ibv_sge parts[MAX_READS]
        cdef Py_ssize_t start
        cdef int index
        for index in range(self.work_for(size)):
            start = index * self.read_size
            parts[index] = libs.ibv_sge(
                <size_t>(into + start), min(size - start, self.read_size), local_key
            )
            describe_transfer(&work[index], &parts[index], ticket, libs.IBV_WR_RDMA_READ,
                              address + start, key)
            if index:
                work[index - 1].next, work[index - 1].send_flags = &work[index], 0
        return self.post(work)

    # Loans

    cdef bint lend(self, char* data, Py_ssize_t size, uint64_t* key) except -1:
        if self.ending is not None:
            return False
        self.reclaim()
        self.loan = self.register(data, size, libs.IBV_ACCESS_REMOTE_READ)
        if self.loan:
            key[0] = self.loan.rkey
        return self.loan != NULL

    cdef int recall(self) except -1:
        # A read of memory that is no longer registered would break the queue pair. The pages
        # are pinned, so they outlive whatever their owner does with them.
        return 0

    cdef int reclaim(self) except -1:
        deregister(&self.loan)
        return 0

    cdef int prepare_fetch(self, char* into, Py_ssize_t room) except -1:
        cdef Py_ssize_t size = min(room, self.max_loan)
        cdef str slow_path = self.slow_path
        if self.in_window(into):
            size = self.window_end - self.window_start
        self.note_idle(size)
        if size < MIN_LOAN or idle_bytes > self.max_loan or self.ending is not None:
            self.close_window()
        elif not self.open_window(into, size):
            self.close_window()
            self.slow_path = slow_path  # the loan may be smaller, or find room by then
        return 0

    cdef void note_idle(self, Py_ssize_t size) noexcept:
        global idle_bytes
        idle_bytes += size - self.idle_size
        self.idle_size = size

    cdef inline bint in_window(self, char* into) noexcept:
        return self.window and self.window_start <= into < self.window_end

    cdef void close_window(self) noexcept:
        deregister(&self.window)
        self.note_idle(0)

    cdef bint open_window(self, char* into, Py_ssize_t room) except -1:
        if not self.in_window(into):
            deregister(&self.window)
            room = min(room, self.max_loan)
            self.window_start, self.window_end = into, into + room
            self.window = self.register(into, room, self.sink_access)
        return self.window != NULL

    cdef Py_ssize_t fetch(self, char* into, uint64_t address, uint64_t key,
                          Py_ssize_t size) except -1:
        cdef Py_ssize_t landed
        self.note_idle(0)
        self.reap()
        if self.ending is not None and not self.landed:
            self.stop_fetch()
            return REFUSED  # so that the caller reads on, to the end
        if self.ending is None:
            if not self.open_window(into, size):
                return REFUSED
            self.post_fetches(into, min(into + size, self.window_end), address, key)
        landed, self.landed = self.landed, 0
        self.requested -= landed
        if into + landed == self.window_end and landed < size:
            # Nothing is in flight to wake the caller for the next window.
            return landed + max(0, self.fetch(into + landed, address + landed, key, size - landed))
        return landed

    cdef int post_fetches(self, char* into, char* end, uint64_t address, uint32_t key) except -1:
        cdef Py_ssize_t start, size
        while self.fetches < MAX_PIECES and into + self.requested < end:
            start = self.requested
            size = min(end - into - start, self.piece_size)
            self.requested += size
            self.fetches += 1
            self.post_reads(<uint64_t>size << 8 | FETCHED, into + start, size, self.window.lkey,
                            address + start, key)
        return 0

    cdef int stop_fetch(self) except -1:
        cdef double deadline = monotonic() + PATIENCE
        try:
            while self.fetches and self.linger(deadline):
                pass
        finally:
            if self.fetches:
                self.halt("an RDMA read could not be stopped in any other way")
            self.fetches = self.requested = self.landed = 0
            self.close_window()
        return 0

    cdef int check(self, double now) except -1:
        if not self.requested:  # the sender has paused, or streams the rest
            self.close_window()
        return Stream.check(self, now)

    # One-sided access

    cdef object share(self, char* data, Py_ssize_t size, bint writable, uint64_t* key):
        cdef Registration registration = Registration.__new__(Registration)
        cdef int access = libs.IBV_ACCESS_REMOTE_READ
        if self.ending is not None:
            return None
        if writable:
            access |= libs.IBV_ACCESS_LOCAL_WRITE | libs.IBV_ACCESS_REMOTE_WRITE
        registration.mr = self.register(data, size, access)
        if not registration.mr:
            return None
        self.shared.add(registration)
        key[0] = registration.mr.rkey
        return registration

    cdef int unshare(self, handle) except -1:
        self.shared.discard(handle)
        deregister(&(<Registration?>handle).mr)
        return 0

    cdef bint start_access(self, owner, char* local, uint64_t address, uint64_t key,
                           Py_ssize_t size, bint writing) except -1:
        cdef Access access = Access.__new__(Access)
        if self.ending is not None or len(self.accesses) >= MAX_ACCESSES:
            return False
        access.mr = self.register(local, size, 0 if writing else self.sink_access)
        if not access.mr:
            return False
        access.owner, access.local, access.unposted = owner, local, size
        access.address, access.key, access.writing = address, key, writing
        # They complete in order, so a number is never met again while it is in flight.
        access.number = self.next_access = (self.next_access + 1) & 0xFFFF
        self.accesses.append(access)
        self.post_accesses()
        return True

    cdef inline bint needs_fence(self, bint writing) noexcept:
        """On iWARP a write completes before it arrives. Soft-RoCE can call a read a success as it
        gives up on it, and fails only what follows.
        """
        return writing if self.iwarp else self.software and not writing

    cdef int post_accesses(self) except -1:
        cdef Access access
        cdef Py_ssize_t count
        cdef uint64_t ticket
        for access in self.accesses:
            while access.unposted or access.unfenced:
                count = min(access.unposted, self.piece_size)
                if (self.ending is not None or self.access_bytes >= MAX_PIECES * self.piece_size
                        or self.access_work + self.work_for(count) > MAX_ACCESS_WORK):
                    return 0
                ticket = (<uint64_t>count << 16 | access.number) << 8 | ACCESSED
                if not count:
                    self.post_fence(ticket)
                elif access.writing:
                    self.post_transfer(ticket, libs.IBV_WR_RDMA_WRITE, access.local, count,
                                       access.mr.lkey, access.address, access.key)
                else:
                    self.post_reads(ticket, access.local, count, access.mr.lkey, access.address,
                                    access.key)
                access.unfenced = count and self.needs_fence(access.writing)
                access.local += count
                access.address += count
                access.unposted -= count
                access.in_flight += 1
                self.access_work += self.work_for(count)
                self.access_bytes += count
        return 0

    cdef object finished_access(self):
        cdef Access access
        self.reap()
        for access in self.accesses:
            if access.done():
                self.accesses.remove(access)
                deregister(&access.mr)
                return access.owner
        return None

    cdef int stop_access(self, owner) except -1:
        cdef double deadline = monotonic() + PATIENCE
        cdef Access access
        for access in self.accesses:
            if access.owner is owner:
                break
        else:
            return 0
        access.unposted = 0
        try:
            while not access.done() and self.linger(deadline):
                pass
        finally:
            if not access.done():
                self.halt("a get or put could not be stopped in any other way")
            self.accesses.remove(access)
            deregister(&access.mr)
        return 0

    cdef int forget(self, bint ours) except -1:
        cdef Registration registration
        cdef Access access
        Stream.forget(self, ours)
        self.fetches = self.landed = self.access_work = 0
        drop(&self.loan, ours)
        drop(&self.window, ours)
        self.note_idle(0)
        while self.accesses:
            access = self.accesses.pop()
            drop(&access.mr, ours)
        while self.shared:
            registration = self.shared.pop()
            drop(&registration.mr, ours)
        return 0


cdef void drop(libs.ibv_mr** holder, bint ours) noexcept:
    if ours:
        deregister(holder)
    holder[0] = NULL
