"""A byte stream through shared memory, with a Unix socket as its doorbell and its lifeline.

A write takes a slot. Its stamp and a small payload share a cache line, so a small message costs
one transfer between cores. Larger payloads lie, in the same order, in a second ring.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport errno
from libc.stdint cimport uint32_t
from posix cimport unistd
from posix.mman cimport (
    MADV_DONTFORK, MADV_REMOVE, MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap,
    munmap,
)
from posix.uio cimport iovec

from ferrule._protocol.copying cimport copy_to_peer, seems_to_overlap
from ferrule._base.native cimport full_fence, load_acquire, prefetch, store_release
from ferrule._base.system cimport MSG_DONTWAIT, POLLIN, is_passing, recv
from ferrule._transports.shm.layout cimport BULK, FOR_INPUT, FOR_ROOM, INLINE, SLOTS, Slot, wake

from ferrule._base.errors import ProtocolError

SIZE = 2 * sizeof(Side)

cdef enum:
    LINE = 64
    UNIT = 128  # of the bulk ring; above INLINE, so that any room there fits a record
    MAX_RECORD = (32 << 10) + UNIT  # so that the reader copies one while the writer copies the next
    REPORT_SLOTS = SLOTS // 8
    REPORT_BULK = BULK // 8
    LOOK_AHEAD = 4


cdef inline Py_ssize_t in_units(Py_ssize_t size) noexcept:
    return (size + UNIT - 1) & -UNIT


cdef inline void prefetch_slot(Slot* slot, bint for_write) noexcept:
    prefetch(slot, for_write)
    prefetch(<char*>slot + LINE, for_write)


cdef class RingLink(Link):
    def __init__(self, int fd, int memory, bint is_server):
        """Takes over `fd`. `memory` must be sealed, or the peer could shrink it under us."""
        self.name, self.fd, self.cheap_peek = "shm", fd, True
        cdef void* start = mmap(
            NULL, 2 * sizeof(Side), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0
        )
        if start == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        madvise(start, 2 * sizeof(Side), MADV_DONTFORK)
        self.sides = <Side*>start
        self.ours, self.theirs = &self.sides[is_server], &self.sides[not is_server]
        self.slots_free_until, self.bulk_free_until = SLOTS, BULK

    def __dealloc__(self):
        RingLink.release(self)

    cdef bint look_for_room(self) except -1:
        cdef uint64_t slots = load_acquire(&self.theirs.slots_read)
        cdef uint64_t bulk = load_acquire(&self.theirs.bulk_read)
        if self.slots_written - slots > SLOTS or self.bulk_written - bulk > BULK or bulk % UNIT:
            raise ProtocolError("it claims to have read what we never wrote to shared memory")
        self.slots_free_until, self.bulk_free_until = slots + SLOTS, bulk + BULK
        return self.slots_written - slots < SLOTS and self.bulk_written - bulk < BULK

    cdef Py_ssize_t write(self, iovec* pieces, int count) except -1:
        cdef Py_ssize_t total = 0, written = 0, offset = 0, size, filled, step
        cdef Slot* slot
        cdef char* into
        cdef int index
        for index in range(count):
            total += pieces[index].iov_len
        while written < total and written < BULK and not self.hung_up:
            size = min(total - written, MAX_RECORD)
            if offset and <Py_ssize_t>pieces.iov_len - offset > MAX_RECORD and seems_to_overlap(
                self.ours.bulk + self.bulk_written % BULK, <char*>pieces.iov_base + offset
            ):
                size = LINE  # goes in its slot, which shifts all that follows against the ring
            if (
                self.slots_written == self.slots_free_until
                or self.bulk_written + size > self.bulk_free_until
            ) and not self.look_for_room():
                break
            slot = &self.ours.slots[self.slots_written % SLOTS]
            into = slot.data
            if size > INLINE:
                size = min(size, <Py_ssize_t>(self.bulk_free_until - self.bulk_written))
                size = min(size, <Py_ssize_t>(BULK - self.bulk_written % BULK))
                into = self.ours.bulk + self.bulk_written % BULK
                self.bulk_written += in_units(size)
            filled = 0
            while filled < size:
                if offset == <Py_ssize_t>pieces.iov_len:
                    pieces, offset = pieces + 1, 0
                    continue
                step = min(<Py_ssize_t>pieces.iov_len - offset, size - filled)
                copy_to_peer(into + filled, <char*>pieces.iov_base + offset, step)
                filled += step
                offset += step
            self.slots_written += 1
            store_release(&slot.stamp, <uint32_t>self.slots_written | <uint64_t>size << 32)
            written += size
        if written:
            self.woke_reader |= wake(self.theirs, self.fd, FOR_INPUT)
            if self.slots_written + LOOK_AHEAD < self.slots_free_until:
                # The fence would otherwise wait for these lines on a later write.
                prefetch_slot(&self.ours.slots[(self.slots_written + LOOK_AHEAD) % SLOTS], True)
        return written

    cdef Py_ssize_t peek(self, char** data) except -1:
        cdef Slot* slot
        cdef uint64_t stamp
        cdef Py_ssize_t size
        if self.record_left == 0:
            slot = &self.theirs.slots[self.slots_read % SLOTS]
            stamp = load_acquire(&slot.stamp)
            if <uint32_t>stamp != <uint32_t>(self.slots_read + 1):
                self.behind = 0
                if self.hung_up:
                    self.ended = "it died or aborted"
                return 0
            self.behind += 1
            if self.behind > LOOK_AHEAD:  # any sooner would take the lines from under the writer
                prefetch_slot(&self.theirs.slots[(self.slots_read + LOOK_AHEAD) % SLOTS], False)
            size = stamp >> 32
            if size == 0 or (size > INLINE and self.bulk_read % BULK + size > BULK):
                raise ProtocolError(f"it put a record of {size} bytes in shared memory")
            self.record, self.record_left, self.record_bulk = slot.data, size, 0
            if size > INLINE:
                self.record = self.theirs.bulk + self.bulk_read % BULK
                self.record_bulk = in_units(size)
        data[0] = self.record
        return self.record_left

    cdef int consume(self, Py_ssize_t count) except -1:
        self.record += count
        self.record_left -= count
        if self.record_left:
            return 0
        self.slots_read += 1
        self.bulk_read += self.record_bulk
        # A writer that has no room is waiting for far more than goes unreported.
        if (
            self.slots_read - self.slots_reported >= REPORT_SLOTS
            or self.bulk_read - self.bulk_reported >= REPORT_BULK
        ):
            self.report()
            wake(self.theirs, self.fd, FOR_ROOM)
        return 0

    cdef void report(self) noexcept:
        self.slots_reported, self.bulk_reported = self.slots_read, self.bulk_read
        store_release(&self.ours.bulk_read, self.bulk_read)
        store_release(&self.ours.slots_read, self.slots_read)

    cdef bint has_work(self) except -1:
        cdef char* data
        return self.peek(&data) or self.hung_up

    cdef int arm(self, bint writing) except -1:
        cdef uint64_t wanted = FOR_INPUT | FOR_ROOM if writing else FOR_INPUT
        if self.has_work():
            return 0
        if load_acquire(&self.ours.asleep) != wanted:
            store_release(&self.ours.asleep, wanted)
            full_fence()
            if self.has_work():
                return 0
        return 0 if writing and self.look_for_room() else POLLIN

    cdef int drain(self) except -1:
        cdef char rings[256]
        cdef Py_ssize_t count = recv(self.fd, rings, sizeof(rings), MSG_DONTWAIT)
        if count == 0 or (count < 0 and not is_passing(errno)):
            self.hung_up = True
        return 0

    cdef int check(self, double now) except -1:
        """Gives the bulk ring's pages back when it has been idle, so that many links stay cheap."""
        if self.bulk_read != self.bulk_reported:
            self.report()
            wake(self.theirs, self.fd, FOR_ROOM)
        if self.bulk_when_trimmed != self.bulk_written == self.bulk_when_checked:
            if load_acquire(&self.theirs.bulk_read) == self.bulk_written:
                madvise(self.ours.bulk, BULK, MADV_REMOVE)
                self.bulk_when_trimmed = self.bulk_written
        self.bulk_when_checked = self.bulk_written
        return 0

    cdef void release(self) noexcept:
        if self.sides != NULL:
            munmap(self.sides, 2 * sizeof(Side))
        unistd.close(self.fd)
        self.fd, self.sides = -1, NULL

    cpdef close(self):
        self.release()

    cpdef disown(self):
        self.sides = NULL  # it was not inherited, and its address may be in use again
        self.release()
