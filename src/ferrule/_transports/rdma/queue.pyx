"""A rail's reads, writes, binds and invalidations: posted in chains, and retired in order.

Only the last of a chain is signalled. Memory that is not registered passes through a ring of
scratch memory, which follows the slots of the rail's stream.
"""

cimport cython
from libc.string cimport memcpy, memset
from posix.unistd cimport usleep

from ferrule._base.native cimport add_atomically, monotonic
from ferrule._base.threads cimport drop_gil
from ferrule._transports.rdma.pins cimport release_pin
from ferrule._transports.rdma.stream cimport MAX_SENDS, WORKED, describe_transfer

RAIL_DEPTH = MAX_SENDS + 4 + MAX_WORK

cdef double SPIN = 50e-6
# For the next completion, when memory is wanted back. Then the rail is broken off, which stops all.
cdef double PATIENCE = 0.5
cdef double FLUSH_PATIENCE = 0.1


@cython.final
@cython.no_gc
cdef class WorkQueue:
    def __init__(self, RdmaStream stream not None, pace):
        cdef size_t slots = (stream.slots + stream.send_slots) * stream.slot_size
        self.stream = stream
        self.work_size, self.chain_size, self.max_bytes, self.fences_reads = pace
        self.scratch, self.scratch_size = stream.base + slots, stream.buffers.size - slots

    cdef uint64_t transfer(self, Posting* posting, char* local, uint64_t size, Pin* pin,
                           uint64_t address, uint32_t key) noexcept nogil:
        """Adds the next bytes of a copy, and returns how many. With no pin it uses the scratch."""
        cdef char* scratch = self.scratch + self.scratch_head % self.scratch_size
        cdef bint writing = posting.copy.writing
        cdef libs.ibv_sge* part = &self.parts[self.chained]
        cdef Work* work = &self.work[self.added % MAX_WORK]
        cdef uint64_t used = 0
        size = min(size, self.work_size)
        if pin == NULL:
            if (used := self.take_scratch(size)) == 0:
                return 0
            size = min(size, used)
            part[0] = libs.ibv_sge(<size_t>scratch, size, self.stream.buffers.mr.lkey)
            if writing:
                memcpy(scratch, local, size)
        else:
            part[0] = libs.ibv_sge(<size_t>local, size, pin.mr.lkey)
            add_atomically(&pin.users, 1)
        describe_transfer(
            self.add(), part, libs.IBV_WR_RDMA_WRITE if writing else libs.IBV_WR_RDMA_READ,
            address, key,
        )
        work[0] = Work(posting, posting.copy.issued, size, used, scratch, NULL, pin)
        if used and not writing:
            work.landing = local
        posting.in_flight += 1
        self.unfenced |= writing or self.fences_reads
        self.bytes_in_flight += size
        self.chained_bytes += size
        self.chained_scratch += used
        if self.chained == MAX_CHAIN or self.chained_bytes >= self.chain_size:
            self.post()
        elif 4 * self.chained_scratch >= self.scratch_size:
            self.post()
        return size

    cdef uint64_t take_scratch(self, uint64_t size) noexcept nogil:
        """Returns how much it took: whole cache lines, perhaps fewer than `size` needs."""
        size = min((size + 63) & ~63ULL, self.scratch_size // 4,
                   self.scratch_size - self.scratch_head % self.scratch_size)
        if self.scratch_head + size - self.scratch_tail > self.scratch_size:
            return 0
        self.scratch_head += size
        return size

    cdef void bind(self, libs.ibv_mw* window, uint32_t key, Pin* pin, Span span,
                   int access) noexcept nogil:
        cdef libs.ibv_send_wr* request = self.add()
        request.opcode = libs.IBV_WR_BIND_MW
        request.bind_mw.mw, request.bind_mw.rkey = window, key
        request.bind_mw.bind_info = libs.ibv_mw_bind_info(
            pin.mr, span.start, span.end - span.start, access
        )
        if self.chained == MAX_CHAIN:
            self.post()

    cdef void invalidate(self, uint32_t key, Gil* gil) noexcept nogil:
        cdef libs.ibv_send_wr* request
        if self.added - self.retired >= MAX_WORK - 1:
            self.wait_for(self.added - MAX_WORK // 2, gil)
        if not self.stream.ending.kind:
            request = self.add()
            request.opcode, request.invalidate_rkey = libs.IBV_WR_LOCAL_INV, key
        if self.chained == MAX_CHAIN:
            self.post()

    cdef libs.ibv_send_wr* add(self) noexcept nogil:
        cdef libs.ibv_send_wr* request = &self.chain[self.chained]
        memset(&self.work[self.added % MAX_WORK], 0, sizeof(Work))
        memset(request, 0, sizeof(request[0]))
        if self.chained:
            self.chain[self.chained - 1].next = request
        self.added, self.chained = self.added + 1, self.chained + 1
        request.wr_id = self.added << 8 | WORKED
        return request

    cdef void post(self) noexcept nogil:
        """A write may complete before it has landed, and Soft-RoCE can call a read a success as it
        gives up on it. So those are followed by a fence, whose success is theirs.
        """
        cdef libs.ibv_sge* part = &self.parts[self.chained]
        cdef int index
        if not self.chained:
            return
        if self.unfenced:
            self.stream.describe_fence(self.add(), part)
        self.chain[self.chained - 1].send_flags = libs.IBV_SEND_SIGNALED
        if not self.stream.ending.kind:
            self.stream.post(self.chain)
        for index in range(self.chained):
            if self.chain[index].opcode == libs.IBV_WR_BIND_MW:  # the driver reads the old key
                self.chain[index].bind_mw.mw.rkey = self.chain[index].bind_mw.rkey
        self.chained = self.chained_bytes = self.chained_scratch = self.unfenced = 0

    cdef uint64_t retire(self, Gil* gil) noexcept nogil:
        """Those that the stream has seen succeed. Returns how many."""
        cdef uint64_t before = self.retired
        while self.retired < self.stream.last_success:
            self.retire_one(False, gil)
        return self.retired - before

    cdef void retire_one(self, bint failed, Gil* gil) noexcept nogil:
        cdef Work* work = &self.work[self.retired % MAX_WORK]
        self.retired += 1
        if work.posting == NULL:
            return
        if failed:
            work.posting.failed_at = min(work.posting.failed_at, work.offset)
            work.posting.stopped = True
        elif work.landing != NULL:
            memcpy(work.landing, work.scratch, work.size)
        work.posting.in_flight -= 1
        self.bytes_in_flight -= work.size
        self.scratch_tail += work.scratch_used
        if self.scratch_tail == self.scratch_head:
            self.scratch_head = self.scratch_tail = 0
        release_pin(work.pin, gil)

    cdef void wait_for(self, uint64_t number, Gil* gil) noexcept nogil:
        """Until that one has succeeded, or the stream has ended."""
        cdef double since = monotonic(), waited
        self.post()
        while self.retired < number and not self.stream.ending.kind:
            waited = monotonic() - since
            self.stream.reap()
            if self.retire(gil):
                since = monotonic()
            elif waited > PATIENCE:
                self.stream.halt("it did not answer while memory was wanted back")
            elif waited > SPIN:
                drop_gil(gil)
                usleep(50)

    cdef void abandon(self, Gil* gil) noexcept nogil:
        """Breaks the queue pair, and fails what is left. The device then touches no memory."""
        cdef double deadline = monotonic() + FLUSH_PATIENCE
        cdef uint64_t posted = self.added - self.chained
        drop_gil(gil)
        self.stream.halt("the connection was closed")
        self.stream.reap()
        while self.bytes_in_flight and self.stream.last_completion < posted:
            if monotonic() > deadline:  # a removed device reports nothing
                break
            usleep(50)
            self.stream.reap()
        self.retire(gil)
        self.chained = 0
        while self.retired < self.added:
            self.retire_one(True, gil)
