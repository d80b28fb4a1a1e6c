"""Starts gets and puts, and exposes regions."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ferrule._base.buffers cimport ANYWHERE, CONTIGUOUS, READABLE, WRITABLE, Buffers, check_tag
from ferrule._base.segments cimport Segments, add_range, clear_segments
from ferrule._base.threads cimport Gil, take_gil
from ferrule._progress.channel cimport Channel, ChannelOperation
from ferrule._progress.sends cimport check_size
from ferrule._progress.staged_regions cimport RegionStager, stage_region
from ferrule._progress.staging cimport Stager, stager_for
from ferrule._protocol cimport frames
from ferrule._protocol.access cimport Access
from ferrule._protocol.frames cimport Key, Range, fits
from ferrule._protocol.link cimport CANCELLED, DENIED, NOT_OPEN
from ferrule._protocol.outbox cimport Send
from ferrule._protocol.regions cimport Region
from ferrule._protocol.session cimport OPEN

import logging
import os

from ferrule._base import tensors
from ferrule._base.errors import AccessDenied, Closed
from ferrule._base.integers import integers, is_one_integer
from ferrule._base.options import check_count

cdef object log = logging.getLogger("ferrule")


@cython.final
@cython.no_gc
cdef class Accessing(ChannelOperation):
    cdef Access access
    cdef Range block  # if there is only one
    cdef Segments local
    cdef Send notice
    cdef Buffers buffers, notice_buffers
    cdef Stager stager
    cdef list written  # tensors, until the caller learns that it has ended
    cdef bint is_batch, dropped, seen

    def __dealloc__(self):
        clear_segments(&self.local)
        if self.access.blocks != &self.block:
            free(self.access.blocks)

    cdef int prepare(self, key, buffers, bint writing) except -1:
        cdef bytes text = memoryview(key).tobytes()
        if len(text) != sizeof(Key):
            raise AccessDenied(f"a key has {sizeof(Key)} bytes, not {len(text)}")
        memcpy(&self.access.key, <char*>text, sizeof(Key))
        self.access.writing = writing
        self.buffers = Buffers.__new__(Buffers)
        self.buffers.add_all(buffers, ANYWHERE | (READABLE if writing else WRITABLE | CONTIGUOUS))
        return 0

    cdef int lay_out(self, Channel channel, offsets, size, at) except -1:
        """Copies the indices, since the caller may change them."""
        cdef const int64_t[::1] starts = integers("offsets", offsets, frames.MAX_BLOCKS)
        cdef const int64_t[::1] sizes, places
        cdef size_t count = len(starts), index
        cdef bint uniform = is_one_integer(size), packed = at is None
        cdef int64_t each = check_count("size", size, 0) if uniform else 0, place
        cdef Segments* memory = &self.buffers.segments
        cdef uint64_t room = self.buffers.size(), total = 0
        cdef bint staged = self.buffers.on_device is not None
        cdef bytearray local_blocks = bytearray(count * sizeof(Range)) if staged else None
        if not uniform:
            sizes = same_length("size", size, count)
        if not packed:
            places = same_length("at", at, count)
        self.access.blocks = <Range*>malloc((count + 1) * sizeof(Range))
        if self.access.blocks == NULL:
            raise MemoryError
        self.access.count, self.access.local = count, &self.local
        for index in range(count):
            each = each if uniform else sizes[index]
            place = total if packed else places[index]
            if starts[index] < 0 or each < 0 or place < 0:
                raise ValueError(f"block {index} has a negative offset, size or place")
            if not fits(Range(place, each), room):
                raise ValueError(
                    f"block {index}, {each} bytes at {place}, lies outside the {room} bytes "
                    f"of {'data' if self.access.writing else 'into'}"
                )
            if total >> 61 or self.local.count > 4 * frames.MAX_BLOCKS:
                raise ValueError("the blocks are too large together; split the batch")
            self.access.blocks[index] = Range(starts[index], each)
            total += each
            if staged:
                (<Range*><char*>local_blocks)[index] = Range(place, each)
            elif not add_range(&self.local, memory, place, each):
                raise MemoryError
        if staged and total:
            self.stage(channel, local_blocks)
        return 0

    cdef int stage(self, Channel channel, blocks) except -1:
        self.stager = stager_for(channel, self.buffers, blocks, None, not self.access.writing)
        self.access.local = &self.stager.segments
        return 0

    cdef int add_notice(self, Channel channel, notify, uint64_t tag) except -1:
        self.notice_buffers = Buffers.__new__(Buffers)
        self.notice_buffers.add(notify, READABLE)
        check_size(channel, self.notice_buffers.segments.size)
        self.notice.ticket, self.notice.tag, self.notice.parts = &self.access.ticket, tag, -1
        self.notice.transfer.source = &self.notice_buffers.segments
        self.access.notice = &self.notice
        return 0

    cdef Accessing start(self, Channel channel):
        cdef Gil gil = Gil(NULL, False)
        cdef bint started
        self.written = self.buffers.tensors
        self.track(channel, &self.access.ticket)
        channel.enter(&gil)
        if started := channel.session.state == OPEN:
            channel.session.accessor.add(&self.access)
        else:
            channel.link.finish(self.ticket, NOT_OPEN)
        channel.leave()
        take_gil(&gil)
        self.check_started(started)
        if self.stager is not None and self.access.writing:
            self.stager.start_filling(self, &self.access.data)
        elif self.stager is not None:
            self.stager.start_draining(self, False)
        return self

    cdef void stop(self) noexcept nogil:
        self.channel.session.accessor.stop(&self.access, CANCELLED)

    cdef bint holds_buffers(self) noexcept:
        return True

    cdef int let_go(self) except -1:
        if self.buffers is not None:
            self.buffers.release()
        if self.notice_buffers is not None:
            self.notice_buffers.release()
        if self.dropped and self.ticket.status == DENIED and not self.seen:
            self.seen = True
            self.channel.reactor.defer(warn_of_denial, self)
        return 0

    def denial(self):
        cdef uint64_t status = self.ticket.detail[0], index = self.ticket.detail[1]
        if status == frames.CLOSING:
            return Closed(f"{self.channel.peer} is closing the connection")
        if status == frames.OUT_OF_BOUNDS:
            block = self.access.blocks[index]
            reason = f"{block.size} bytes at offset {block.start} are out of bounds"
            if self.is_batch:
                reason = f"at index {index}, {reason}"
        elif status == frames.TOO_SCATTERED:
            reason = "the blocks cross the region's buffers too often; split the batch"
        elif status == frames.READ_ONLY:
            reason = "the region was not exposed with writable=True"
        else:
            reason = "the key is wrong, closed, or from another connection"
        return AccessDenied(f"{self.channel.peer} denied the access: {reason}")

    cdef int note_written(self) except -1:
        """Again, since autograd may have saved a tensor while it was being filled."""
        written, self.written = self.written, None
        for tensor in written or ():
            tensors.note_written(tensor)
        return 0

    def done(self):
        if ended := ChannelOperation.done(self):
            self.note_written()
        return ended

    def cancel(self):
        stopped = ChannelOperation.cancel(self)
        self.note_written()
        return stopped

    cpdef result(self):
        self.seen = True
        self.note_written()
        ChannelOperation.result(self)
        if self.ticket.status == DENIED:
            raise self.denial()

    def drop(self):
        self.dropped = True
        if self.is_finished():
            self.let_go()

    def describe(self):
        verb = "writing to" if self.access.writing else "reading from"
        return f"{verb} the memory of {self.channel.peer}"


def warn_of_denial(Accessing accessing):
    verb = "put" if accessing.access.writing else "get"
    log.warning("a %s that nobody waited for failed: %s", verb, accessing.denial())


cdef object same_length(str name, values, size_t count):
    result = integers(name, values, frames.MAX_BLOCKS)
    if <size_t>len(result) != count:
        raise ValueError(f"{name} has {len(result)} items but offsets has {count}")
    return result


def start_access(Channel channel, key, buffer, offset, bint writing):
    cdef Accessing accessing = Accessing.__new__(Accessing)
    channel.check_not_forked()
    try:
        accessing.block.start = check_count("offset", offset, 0)
        accessing.prepare(key, [buffer], writing)
        accessing.access.local = &accessing.buffers.segments
        if accessing.buffers.on_device is not None:
            accessing.stage(channel, None)
        accessing.buffers.note_written()
    except BaseException:
        accessing.let_go()
        raise
    accessing.block.size = accessing.buffers.size()
    accessing.access.blocks, accessing.access.count = &accessing.block, 1
    return accessing.start(channel)


def start_batch(Channel channel, key, offsets, size, buffers, at, notify, tag, bint writing):
    cdef Accessing accessing = Accessing.__new__(Accessing)
    cdef uint64_t number = check_tag(tag)
    channel.check_not_forked()
    accessing.is_batch = True
    try:
        accessing.prepare(key, buffers, writing)
        accessing.lay_out(channel, offsets, size, at)
        if notify is not None:
            accessing.add_notice(channel, notify, number)
        accessing.buffers.note_written()
    except BaseException:
        accessing.let_go()
        raise
    return accessing.start(channel)


@cython.final
@cython.no_gc
cdef class Exposure(ChannelOperation):
    """As an operation, it ends when the memory is its owner's alone again."""

    cdef Region region
    cdef Buffers buffers
    cdef RegionStager stager
    cdef readonly bytes key
    cdef readonly uint64_t size

    cdef void stop(self) noexcept nogil:
        self.channel.session.regions.revoke(&self.region)

    cdef bint holds_buffers(self) noexcept:
        return True

    cdef int let_go(self) except -1:
        self.buffers.release()
        return 0

    @property
    def writable(self):
        return self.region.writable

    def revoke(self):
        cdef Gil gil = Gil(NULL, False)
        written = self.buffers.tensors
        self.channel.enter(&gil)
        self.channel.session.regions.revoke(&self.region)
        self.channel.leave()
        take_gil(&gil)
        if self.stager is not None:
            self.stager.halt()
        self.channel.reap()
        self.let_go()
        for tensor in written or ():
            tensors.note_written(tensor)


def expose(Channel channel, buffers, bint writable):
    cdef Exposure exposure = Exposure.__new__(Exposure)
    cdef Gil gil = Gil(NULL, False)
    cdef bint started
    channel.check_not_forked()
    exposure.key, exposure.buffers = os.urandom(sizeof(Key)), Buffers.__new__(Buffers)
    try:
        exposure.buffers.add_all(
            buffers, ANYWHERE | CONTIGUOUS | (WRITABLE if writable else READABLE)
        )
        exposure.region.memory, exposure.region.writable = &exposure.buffers.segments, writable
        if exposure.buffers.on_device is not None:
            exposure.stager = stage_region(channel, exposure.buffers, &exposure.region)
        exposure.buffers.note_written()
    except BaseException:
        exposure.let_go()
        raise
    memcpy(&exposure.region.key, <char*>exposure.key, sizeof(Key))
    exposure.size = exposure.region.memory.size
    exposure.track(channel, &exposure.region.ticket)
    channel.enter(&gil)
    if started := channel.session.state == OPEN:
        channel.session.regions.expose(&exposure.region)
    else:
        channel.link.finish(exposure.ticket, NOT_OPEN)
    channel.leave()
    take_gil(&gil)
    exposure.check_started(started)
    if exposure.stager is not None:
        exposure.stager.start(exposure)
    return exposure
