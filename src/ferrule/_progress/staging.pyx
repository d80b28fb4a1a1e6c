"""Copies between a device and the ring of pinned memory that the engine sends from or lands in.

Each transfer has a thread for that, since a device may make it wait. The thread copies one chunk
at a time while the engine moves the others. A copier's mutex comes before the channel's lock.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.exc cimport PyErr_SetInterrupt
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport free

from ferrule._base.buffers cimport ANYWHERE, READABLE, WRITABLE
from ferrule._base.descriptors cimport generation
from ferrule._base.native cimport load_acquire, store_release
from ferrule._base.segments cimport add_ring, clear_segments, copy_in, copy_out
from ferrule._base.stages cimport sem_init, sem_post, sem_wait
from ferrule._base.storage cimport allocate
from ferrule._base.threads cimport Gil, lock, take_gil, try_lock, unlock

import _thread
import sys

from ferrule._base.operation import cancelled_error

cdef enum:
    CHUNKS = 4  # in a ring
    SMALL_CHUNK = 1 << 20  # a smaller ring is one chunk
    SAVE_ATTEMPTS = 3

cdef object is_finalizing = sys.is_finalizing


cdef object spaces():
    from ferrule._base.gpu import spaces  # which imports NumPy
    return spaces


cdef char* address_of(ring) except NULL:
    return <char*><size_t>ring.ctypes.data


cdef object ring_for(Buffers buffers, uint64_t size):
    return buffers.on_device[0][1].ring_for(size)


cdef inline uint64_t chunk_of(Stage* stage) noexcept nogil:
    return stage.capacity if stage.capacity <= SMALL_CHUNK else stage.capacity // CHUNKS


cdef Span next_to_fill(Stage* stage, uint64_t size) noexcept nogil:
    """If it is empty, the engine will wake Python when there is room."""
    cdef uint64_t end = min(size, stage.ready + chunk_of(stage))
    if end - stage.reached <= stage.capacity:
        return Span(stage.ready, end)
    stage.wanted = end - stage.capacity
    return Span(0, 0)


cdef Span next_to_drain(Stage* stage, uint64_t size) noexcept nogil:
    """If it is empty, the engine will wake Python when a chunk has landed."""
    cdef uint64_t end = min(size, stage.drained + chunk_of(stage))
    if stage.reached >= end:
        return Span(stage.drained, end)
    stage.wanted = end
    return Span(0, 0)


cdef void note_drained(Stage* stage, uint64_t end, uint64_t size) noexcept nogil:
    """The reader waits at the end of a get or a put until all of it is on the device."""
    stage.drained = end
    stage.ready = UINT64_MAX if end == size else min(size, end + stage.capacity)


@cython.no_gc
cdef class Copier:
    """Reads and writes buffers of which some are on a device."""

    cdef int open(self, Channel channel, Buffers buffers) except -1:
        sem_init(&self.wakeup, 0, 0)
        self.channel, self.generation = channel, generation
        self.space = spaces().Space(buffers.on_device or [], buffers.segments.size)
        self.host, buffers.stager = &buffers.segments, self
        return 0

    cdef bint acquire(self) except -1:
        """Not if a finalizer has come into a copy, or a fork or an exit has lost the holder."""
        cdef uint64_t thread = PyThread_get_thread_ident()
        if load_acquire(&self.holder) == thread or self.generation != generation:
            return False
        if not try_lock(&self.mutex):
            if is_finalizing():
                return False
            with nogil:
                lock(&self.mutex)
        store_release(&self.holder, thread)
        return True

    cdef void release(self, bint acquired) noexcept:
        if acquired:
            store_release(&self.holder, 0)
            unlock(&self.mutex)

    def copy_host(self, uint64_t offset, unsigned char[::1] flat, bint inward):
        """For the buffers that are in host memory."""
        cdef uint64_t size = len(flat)
        cdef char* data = <char*>&flat[0]
        if self.host == NULL or offset + size > self.host.size:
            raise cancelled_error()
        with nogil:
            if inward:
                copy_in(self.host, offset, data, size)
            else:
                copy_out(self.host, offset, data, size)

    cdef int copy(self, blocks, ring, Span span, bint inward) except -1:
        if self.host == NULL:
            raise cancelled_error()
        self.space.copy(blocks, ring, span.start, span.end, inward, self.copy_host)
        return 0

    cdef void sleep(self) noexcept:
        with nogil:
            sem_wait(&self.wakeup)

    cdef int start(self, ChannelOperation operation) except -1:
        """Runs no Python code, in which Ctrl-C could leave the operation without its thread."""
        try:
            _thread.start_new_thread(self.run, (operation, self.space))
        except BaseException:
            operation.abandon()
            raise
        return 0

    def run(self, ChannelOperation operation, space):
        cdef bint acquired, moved
        try:
            if not self.halted:
                space.wait()  # with no copy queued, so that a timeout need not wait for the stream
            while not self.halted:
                acquired = self.acquire()
                try:
                    moved = self.halted or self.step()
                finally:
                    self.release(acquired)
                if not moved:
                    self.sleep()
        except Exception as error:
            if not self.halted:
                self.give_up(operation, error.with_traceback(None))

    cdef bint step(self) except -1:
        """Returns false if it has to wait for the engine."""
        return False

    cdef int give_up(self, ChannelOperation operation, error) except -1:
        if not operation.is_finished():
            operation.error = error
            operation.cancel()
        return 0

    cpdef halt(self):
        """Ends the thread's work, and waits for its copy."""
        self.halted = True
        sem_post(&self.wakeup)
        self.release(self.acquire())

    def close(self):
        """The engine has finished with the ring."""
        self.halt()
        cdef bint acquired = self.acquire()
        self.host, held = NULL, (self.space, self.ring)
        self.space = self.ring = None
        self.release(acquired)
        del held


@cython.final
@cython.no_gc
cdef class Stager(Copier):
    """For one send, receive, get or put."""

    def __dealloc__(self):
        clear_segments(&self.segments)
        free(self.stage.saved)

    cdef int start_filling(self, ChannelOperation operation, Transfer* transfer) except -1:
        self.outgoing = transfer
        return self.start(operation)

    cdef int start_draining(self, ChannelOperation operation, bint is_message) except -1:
        """A message needs no thread for its last chunk, which `finish` copies."""
        self.is_message = is_message
        if is_message and self.segments.size <= chunk_of(&self.stage):
            return 0
        return self.start(operation)

    cdef bint step(self) except -1:
        return self.fill() if self.outgoing != NULL else self.drain()

    cdef bint fill(self) except -1:
        cdef Gil gil = Gil(NULL, False)
        self.channel.enter(&gil)
        cdef Span span = next_to_fill(&self.stage, self.segments.size)
        self.channel.leave()
        take_gil(&gil)
        if span.start == span.end:
            return False
        self.copy(self.blocks, self.ring, span, False)
        self.channel.enter(&gil)
        self.stage.ready = span.end
        self.channel.session.writer.resume(self.outgoing)
        self.channel.leave()
        take_gil(&gil)
        self.halted |= span.end == self.segments.size
        return True

    cdef bint drain(self) except -1:
        cdef Gil gil = Gil(NULL, False)
        cdef uint64_t size = UINT64_MAX if self.is_message else self.segments.size
        cdef bint copied = False
        self.channel.enter(&gil)
        cdef Span span = next_to_drain(&self.stage, size)
        self.stage.draining, self.stage.restarted = span.start < span.end, False
        self.channel.leave()
        take_gil(&gil)
        if span.start == span.end:
            return False
        try:
            self.copy(self.blocks, self.ring, span, True)
            copied = True
        finally:
            self.channel.enter(&gil)
            self.stage.draining = False
            note_drained(
                &self.stage, span.end if copied and not self.stage.restarted else
                self.stage.drained, size,
            )
            self.channel.leave()
            take_gil(&gil)
        self.halted |= span.end == size
        return True

    cdef int finish(self, char* whole, uint64_t size) except -1:
        """Copies the rest of a message that has all come: from the ring, unless it is `whole`."""
        cdef bint acquired
        self.halt()
        if size:
            self.space.wait()
            acquired = self.acquire()
            try:
                if whole != NULL:
                    memory = PyMemoryView_FromMemory(whole, size, PyBUF_WRITE)
                    self.copy(self.blocks, memory, Span(0, size), True)
                else:
                    self.copy(self.blocks, self.ring, Span(self.stage.drained, size), True)
            finally:
                self.release(acquired)
        return 0

    cdef int save(self) except -1:
        """Reads back what has left the ring. If it cannot, giving the message back fails the
        connection. Ctrl-C is put off, since the message has to be given back first.
        """
        cdef Gil gil = Gil(NULL, False)
        cdef char* saved = NULL
        cdef bint interrupted = False
        cdef uint64_t drained, size
        if self.generation != generation:
            return 0
        self.halt()
        cdef bint acquired = self.acquire()
        self.channel.enter(&gil)
        drained, size = self.stage.drained, self.stage.message_size
        if drained and self.stage.saved == NULL:
            saved = allocate(size)
        self.channel.leave()
        take_gil(&gil)
        for _ in range(SAVE_ATTEMPTS if saved != NULL else 0):
            try:
                memory = PyMemoryView_FromMemory(saved, size, PyBUF_WRITE)
                self.copy(self.blocks, memory, Span(0, drained), False)
            except BaseException as error:
                interrupted |= isinstance(error, KeyboardInterrupt)
                continue
            self.channel.enter(&gil)
            self.stage.saved, saved = saved, NULL
            self.channel.leave()
            take_gil(&gil)
            break
        free(saved)
        self.release(acquired)
        if interrupted:
            PyErr_SetInterrupt()
        return 0


cdef Stager stager_for(Channel channel, Buffers buffers, blocks, ring, bint inward):
    """`blocks` is None for all of the buffers, or else a buffer of 64-bit places and sizes."""
    cdef Stager stager = Stager.__new__(Stager)
    cdef uint64_t size = buffers.size()
    stager.open(channel, buffers)
    stager.blocks = spaces().Blocks.whole(size) if blocks is None else spaces().Blocks(blocks)
    size = stager.blocks.size
    stager.ring = ring = ring_for(buffers, size) if ring is None else ring
    stager.stage.capacity, stager.stage.wakeup = len(ring), &stager.wakeup
    stager.stage.ready = min(stager.stage.capacity, size) if inward else 0
    if not add_ring(&stager.segments, &stager.stage, address_of(ring), size):
        raise MemoryError
    return stager


def copy_between(source, target):
    """Arrays of one size, in C order, of which at least one is on a device."""
    cdef Buffers read = Buffers.__new__(Buffers), written = Buffers.__new__(Buffers)
    cdef Copier reader = Copier.__new__(Copier), writer = Copier.__new__(Copier)
    cdef uint64_t start = 0, size, end
    read.add(source, READABLE | ANYWHERE)
    written.add(target, WRITABLE | ANYWHERE)
    reader.open(None, read)
    writer.open(None, written)
    writer.space.wait()
    size = read.size()
    blocks = spaces().Blocks.whole(size)
    # The receive's own ring has the end of its message, which may yet be given back.
    ring = (source if read.on_device else target).new_ring(size)
    while start < size:
        end = min(size, start + <uint64_t>len(ring))
        reader.copy(blocks, ring, Span(start, end), False)
        writer.copy(blocks, ring, Span(start, end), True)
        start = end
