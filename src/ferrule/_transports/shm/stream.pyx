"""A byte stream through shared memory, with a Unix socket to wake the peer and to notice its death.

A write takes a slot. Its stamp and a small payload share a cache line, so a small message costs
one transfer between cores. Larger payloads lie, in the same order, in a second ring.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport errno
from libc.stdint cimport uint32_t
from libc.string cimport memcpy
from posix.mman cimport (
    MADV_DONTFORK, MADV_REMOVE, MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap,
    munmap,
)
from posix.uio cimport iovec

from ferrule._base.descriptors cimport close_descriptor, generation, own_descriptor
from ferrule._base.native cimport full_fence, load_acquire, prefetch_for_write, store_release
from ferrule._base.system cimport MSG_DONTWAIT, POLLIN, is_passing, recv
from ferrule._protocol.stream cimport BROKEN, LOST, set_cause
from ferrule._transports.shm.layout cimport BULK, FOR_INPUT, FOR_ROOM, INLINE, SLOTS, Slot, wake

SIZE = 2 * sizeof(Side)

cdef enum:
    UNIT = 128  # of the bulk ring; above INLINE, so that any room there fits a record
    MAX_RECORD = (32 << 10) + UNIT  # so that the reader copies one while the writer copies the next
    REPORT_SLOTS = SLOTS // 8
    REPORT_BULK = BULK // 8
    LOOK_AHEAD = 4


cdef inline size_t in_units(size_t size) noexcept nogil:
    return (size + UNIT - 1) // UNIT * UNIT


@cython.final
cdef class ShmStream(Stream):
    def __init__(self, int fd, int memory, bint is_server):
        """Takes over `fd`. `memory` must be sealed, or the peer could shrink it under us."""
        cdef void* start = MAP_FAILED
        self.socket = own_descriptor(fd)
        self.name, self.fd, self.cheap_peek = "shm", self.socket.fd, True
        if self.fd >= 0:
            start = mmap(NULL, 2 * sizeof(Side), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0)
        if start == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        madvise(start, 2 * sizeof(Side), MADV_DONTFORK)
        self.sides = <Side*>start
        self.ours, self.theirs = &self.sides[is_server], &self.sides[not is_server]
        self.slots_free_until, self.bulk_free_until = SLOTS, BULK

    def __dealloc__(self):
        self.disconnect()

    cdef bint look_for_room(self) noexcept nogil:
        cdef uint64_t slots = load_acquire(&self.theirs.slots_read)
        cdef uint64_t bulk = load_acquire(&self.theirs.bulk_read)
        if self.slots_written - slots > SLOTS or self.bulk_written - bulk > BULK or bulk % UNIT:
            set_cause(&self.fault, BROKEN, "it claims to have read what we never wrote")
            return False
        self.slots_free_until, self.bulk_free_until = slots + SLOTS, bulk + BULK
        return self.slots_written - slots < SLOTS and self.bulk_written - bulk < BULK

    cdef size_t write(self, iovec* pieces, int count) noexcept nogil:
        cdef size_t total = 0, written = 0, offset = 0, size, filled, step
        cdef Slot* slot
        cdef char* into
        cdef int index
        for index in range(count):
            total += pieces[index].iov_len
        while written < total and written < BULK and not self.hung_up:
            size = min(total - written, <size_t>MAX_RECORD)
            if (
                self.slots_written == self.slots_free_until
                or self.bulk_written + size > self.bulk_free_until
            ) and not self.look_for_room():
                break
            slot = &self.ours.slots[self.slots_written % SLOTS]
            into = slot.data
            if size > INLINE:
                size = min(size, self.bulk_free_until - self.bulk_written)
                size = min(size, BULK - self.bulk_written % BULK)
                into = self.ours.bulk + self.bulk_written % BULK
                self.bulk_written += in_units(size)
            filled = 0
            while filled < size:
                if offset == pieces.iov_len:
                    pieces, offset = pieces + 1, 0
                    continue
                step = min(pieces.iov_len - offset, size - filled)
                memcpy(into + filled, <char*>pieces.iov_base + offset, step)
                filled += step
                offset += step
            self.slots_written += 1
            store_release(&slot.stamp, <uint32_t>self.slots_written | <uint64_t>size << 32)
            written += size
        if written:
            wake(self.theirs, self.fd, FOR_INPUT)
            if self.slots_written + LOOK_AHEAD < self.slots_free_until:
                # Or the fence in `wake` would wait for these lines on a later write.
                slot = &self.ours.slots[(self.slots_written + LOOK_AHEAD) % SLOTS]
                prefetch_for_write(slot)
                prefetch_for_write(<char*>slot + sizeof(Slot) // 2)
        return written

    cdef size_t peek(self, char** data) noexcept nogil:
        cdef Slot* slot
        cdef uint64_t stamp, size
        if self.record_left == 0:
            slot = &self.theirs.slots[self.slots_read % SLOTS]
            stamp = load_acquire(&slot.stamp)
            if <uint32_t>stamp != <uint32_t>(self.slots_read + 1):
                if self.hung_up:
                    set_cause(&self.fault, LOST, "it died or aborted")
                return 0
            size = stamp >> 32
            if size == 0 or (size > INLINE and self.bulk_read % BULK + size > BULK):
                set_cause(&self.fault, BROKEN, "it put an impossible record in shared memory")
                return 0
            self.record, self.record_left, self.record_bulk = slot.data, size, 0
            if size > INLINE:
                self.record = self.theirs.bulk + self.bulk_read % BULK
                self.record_bulk = in_units(size)
        data[0] = self.record
        return self.record_left

    cdef void consume(self, size_t count) noexcept nogil:
        self.record += count
        self.record_left -= count
        if self.record_left:
            return
        self.slots_read += 1
        self.bulk_read += self.record_bulk
        # A writer that has no room is waiting for far more than goes unreported.
        if (
            self.slots_read - self.slots_reported >= REPORT_SLOTS
            or self.bulk_read - self.bulk_reported >= REPORT_BULK
        ):
            self.report()

    cdef void report(self) noexcept nogil:
        self.slots_reported, self.bulk_reported = self.slots_read, self.bulk_read
        store_release(&self.ours.bulk_read, self.bulk_read)
        store_release(&self.ours.slots_read, self.slots_read)
        wake(self.theirs, self.fd, FOR_ROOM)

    cdef int arm(self, bint writing) noexcept nogil:
        cdef uint64_t wanted = FOR_INPUT | FOR_ROOM if writing else FOR_INPUT
        cdef char* data
        if self.peek(&data) or self.fault.kind:
            return 0
        if load_acquire(&self.ours.asleep) != wanted:
            store_release(&self.ours.asleep, wanted)
            full_fence()
            if self.peek(&data):
                return 0
        return 0 if (writing and self.look_for_room()) or self.fault.kind else POLLIN

    cdef void progress(self, bint woken) noexcept nogil:
        cdef char wake_ups[256]
        cdef Py_ssize_t count
        if woken:
            count = recv(self.fd, wake_ups, sizeof(wake_ups), MSG_DONTWAIT)
            self.hung_up |= count == 0 or (count < 0 and not is_passing(errno))

    cdef void tick(self, double now) noexcept nogil:
        """Gives the bulk ring's pages back when it has been idle, to keep many streams cheap."""
        if self.bulk_read != self.bulk_reported:
            self.report()
        if self.bulk_when_trimmed != self.bulk_written == self.bulk_when_checked:
            if load_acquire(&self.theirs.bulk_read) == self.bulk_written:
                madvise(self.ours.bulk, BULK, MADV_REMOVE)
                self.bulk_when_trimmed = self.bulk_written
        self.bulk_when_checked = self.bulk_written

    cdef void disconnect(self) noexcept nogil:
        # A forked child does not inherit the memory, and its address may be in use again.
        if self.sides != NULL and self.socket.generation == generation:
            munmap(self.sides, 2 * sizeof(Side))
        close_descriptor(&self.socket)
        self.fd, self.sides = -1, NULL
