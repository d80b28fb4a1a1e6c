"""Moves the bytes of outgoing transfers: in DATA frames, or by letting the peer read them.

A transfer counts only once its last byte, the verdict, says so. Until the stream has taken that
byte, the transfer can be withdrawn.
"""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, strcpy
from posix.uio cimport iovec

from ferrule._base.lists cimport append, first, init_list, is_linked, unlink
from ferrule._base.segments cimport (
    MAX_PIECES, add_segment, clear_segments, copy_out, gather, is_mapped, unstrided_size,
)
from ferrule._base.stages cimport Stage, note_reached
from ferrule._base.threads cimport drop_gil
from ferrule._protocol cimport frames
from ferrule._protocol.frames cimport COMMIT, HEADER_SIZE, VOID, Header, reply_to
from ferrule._protocol.stream cimport FAILED, set_cause

cdef enum:
    MAX_CHUNK = 1 << 20  # other frames wait behind one, and a withdrawal copies what is left of it
    MAX_COPIED_CHUNK = 128 << 10
    MIN_DIRECT_CHUNK = 2048

cdef const char* PEER_CANNOT_READ = (
    "the peer could not copy from this process, so large messages take two copies"
)


@cython.final
@cython.no_gc
cdef class Writer:
    def __init__(self, Link link):
        self.link = link
        init_list(&self.sending)
        init_list(&self.committing)

    def __dealloc__(self):
        self.free_orphan()

    cdef void send(self, Transfer* transfer, uint64_t limit) noexcept nogil:
        """Lets it go as far as `limit`."""
        transfer.limit = limit
        if transfer.state != SENDING:
            transfer.state = SENDING
            append(&self.sending, &transfer.node, transfer)

    cdef void resume(self, Transfer* transfer) noexcept nogil:
        """Its stage has more bytes ready."""
        if transfer.state == SENDING and not is_linked(&transfer.node):
            append(&self.sending, &transfer.node, transfer)

    cdef void frame_next(self) noexcept nogil:
        """Takes the oldest transfer one frame further. No chunk may be open."""
        cdef Transfer* transfer = <Transfer*>first(&self.sending)
        cdef uint64_t size = min(transfer.limit - transfer.offset, <uint64_t>MAX_CHUNK)
        cdef uint64_t serial = reply_to(transfer.serial) if transfer.is_reply else transfer.serial
        cdef Stage* stage = transfer.source.stage
        cdef uint64_t direct
        cdef Header header
        cdef char* place
        if stage != NULL and size:
            note_reached(stage, transfer.offset)
            if (size := min(size, stage.ready - transfer.offset)) == 0:
                unlink(&transfer.node)  # until `resume`
                return
        direct = unstrided_size(transfer.source, transfer.offset, size) if size else 0
        header = Header(frames.DATA, direct, serial)
        if transfer.zero_copy and transfer.limit == transfer.source.size:
            if self.offer_read(transfer):
                return
        if direct >= MIN_DIRECT_CHUNK:
            if (place := self.link.extend(HEADER_SIZE)) != NULL:
                memcpy(place, &header, HEADER_SIZE)
                self.chunk, self.chunk_offset = transfer.source, transfer.offset
                self.chunk_left, self.ahead = direct, self.link.size
            size = direct
        elif size:
            size = min(size, <uint64_t>MAX_COPIED_CHUNK)
            self.link.expect_work(size)
            if (place := self.link.begin_frame(frames.DATA, serial, size)) != NULL:
                copy_out(transfer.source, transfer.offset, place, size)
        transfer.offset += size
        if transfer.offset == transfer.source.size:
            self.commit(transfer)
        elif transfer.offset == transfer.limit:
            transfer.state = ANNOUNCED
            unlink(&transfer.node)

    cdef bint offer_read(self, Transfer* transfer) noexcept nogil:
        cdef Segments* source = transfer.source
        cdef uint64_t left = source.size - transfer.offset, least = self.link.memory.min_message
        if not least or left < least or self.reads_refused or source.strided:
            return False
        if source.count > min(<uint64_t>frames.MAX_RANGES, left // frames.MIN_MEAN_RANGE):
            return False
        if not self.link.memory.lend(source, transfer.offset, &transfer.registration):
            return False
        transfer.zero_copy, transfer.lent = False, True
        self.link.frame_with_ranges(
            frames.READ, transfer.serial, &transfer.registration.key, 1, source, transfer.offset
        )
        transfer.state = AWAITING_READ
        self.offered += 1
        unlink(&transfer.node)
        return True

    cdef void on_read_done(self, Transfer* transfer, uint64_t offset, bint never) noexcept nogil:
        """What the receiver has not read is streamed."""
        if transfer.state != AWAITING_READ or not transfer.offset <= offset <= transfer.limit:
            self.link.broken("it claims to have read what it was not offered")
            return
        self.link.memory.deregister(&transfer.registration)
        self.offered -= 1
        if never and not self.link.stream.slow_path[0]:
            strcpy(self.link.stream.slow_path, PEER_CANNOT_READ)
        self.reads_refused |= never
        transfer.offset = offset
        if offset == transfer.limit:
            self.commit(transfer)
        elif self.can_copy(transfer.source, offset, transfer.limit - offset):
            self.send(transfer, transfer.limit)

    cdef bint can_copy(self, Segments* source, uint64_t offset, uint64_t size) noexcept nogil:
        """Where the kernel's copy fails, ours would kill the process."""
        if is_mapped(source, offset, size):
            return True
        set_cause(&self.link.fault, FAILED, "a buffer cannot be read; was its file truncated?")
        return False

    cdef void commit(self, Transfer* transfer) noexcept nogil:
        cdef uint64_t[2] outcome = [frames.GRANTED, 0]
        if transfer.ahead != NULL:
            transfer.state = AWAITING_TURN
            unlink(&transfer.node)
            return
        if transfer.is_reply:
            self.link.frame(frames.OUTCOME, transfer.serial, outcome, 2)
        else:
            self.end_frame(transfer, COMMIT)
        transfer.verdict.position = self.link.flushed + self.link.size - 1
        transfer.verdicts, transfer.verdict_count = &transfer.verdict, 1
        self.await_flush(transfer)
        if (transfer := self.leave_line(transfer)) != NULL:
            self.commit(transfer)

    cdef Transfer* leave_line(self, Transfer* transfer) noexcept nogil:
        """Returns the one behind it, if that was waiting only for this one."""
        cdef Transfer* behind = transfer.behind
        if transfer.ahead != NULL:
            transfer.ahead.behind = behind
        if behind != NULL:
            behind.ahead = transfer.ahead
        transfer.ahead = transfer.behind = NULL
        return behind if behind and not behind.ahead and behind.state == AWAITING_TURN else NULL

    cdef void await_flush(self, Transfer* transfer) noexcept nogil:
        transfer.state = COMMITTING
        if self.link.fault.kind:  # its frame may never have been made
            unlink(&transfer.node)
            transfer.verdicts[transfer.verdict_count - 1].position = <uint64_t>-1
        elif self.count_flushed(transfer) == transfer.verdict_count:
            append(transfer.done_list, &transfer.node, transfer)
        else:
            append(&self.committing, &transfer.node, transfer)

    cdef void end_frame(self, Transfer* transfer, int verdict) noexcept nogil:
        cdef char* place = self.link.begin_frame(frames.END, transfer.serial, 1)
        if place != NULL:
            place[0] = verdict

    cdef size_t count_flushed(self, Transfer* transfer) noexcept nogil:
        cdef size_t count = transfer.verdict_count
        while count and transfer.verdicts[count - 1].position >= self.link.flushed:
            count -= 1
        return count

    cdef size_t count_sealed(self, Transfer* transfer) noexcept nogil:
        """Its verdicts that the stream has taken, or has encrypted and is about to take."""
        cdef uint64_t sealed = self.link.stream.sealed
        cdef size_t count = transfer.verdict_count
        if self.chunk_left and sealed > self.ahead:
            sealed -= min(sealed - self.ahead, self.chunk_left)
        while count and transfer.verdicts[count - 1].position >= self.link.flushed + sealed:
            count -= 1
        return count

    cdef void release(self, Transfer* transfer) noexcept nogil:
        """Stops using its memory, and tells the peer nothing."""
        cdef char* rest
        unlink(&transfer.node)
        self.leave_line(transfer)
        if transfer.registration.handle != NULL:
            drop_gil(self.link.gil)
            self.link.memory.deregister(&transfer.registration)
            self.offered -= 1
        if self.chunk_left and self.chunk == transfer.source:
            # The frame must be finished, and with true bytes, since they may land in a buffer.
            self.free_orphan()
            if not self.can_copy(self.chunk, self.chunk_offset, self.chunk_left):
                self.chunk_left = self.ahead = self.link.size = self.link.corked = 0
            elif (rest := <char*>malloc(self.chunk_left)) != NULL:
                copy_out(self.chunk, self.chunk_offset, rest, self.chunk_left)
                add_segment(&self.orphan, rest, self.chunk_left)
                self.chunk, self.chunk_offset = &self.orphan, 0
            else:
                self.chunk_left = self.ahead = self.link.size = self.link.corked = 0
                self.link.out_of_memory()
        transfer.state = IDLE

    cdef size_t withdraw(self, Transfer* transfer) noexcept nogil:
        """The peer will throw it away. Returns how many of its verdicts had gone already."""
        cdef TransferState state = transfer.state
        cdef size_t gone = self.count_sealed(transfer), index
        cdef uint64_t within
        cdef Transfer* freed = self.leave_line(transfer)
        self.release(transfer)
        if state != COMMITTING:
            if state > QUEUED:
                self.end_frame(transfer, VOID)
            if freed != NULL:
                self.commit(freed)
            return 0
        for index in range(gone, transfer.verdict_count):
            within = transfer.verdicts[index].position - self.link.flushed
            if within < self.link.size:
                self.link.data[self.link.start + within] = VOID
        return gone

    cdef bint write_once(self) noexcept nogil:
        """One write. Returns whether the stream took all that it was offered."""
        cdef iovec pieces[MAX_PIECES]
        cdef char* buffered = self.link.data + self.link.start
        cdef uint64_t ahead = self.ahead if self.chunk_left else self.link.size
        cdef uint64_t direct = self.chunk_left, behind = 0, taken, step
        cdef int count = 0
        cdef Transfer* transfer
        if ahead:
            pieces[0], count = iovec(buffered, ahead), 1
        if direct:
            count += gather(self.chunk, self.chunk_offset, &direct, pieces + count, MAX_PIECES - 2)
            if direct == self.chunk_left and (behind := self.link.size - ahead):
                pieces[count] = iovec(buffered + ahead, behind)
                count += 1
        self.link.expect_work(ahead + direct + behind)
        taken = self.link.stream.write(pieces, count)
        self.written += taken
        step = min(taken - min(taken, ahead), direct)
        self.ahead = ahead - min(taken, ahead)
        self.chunk_offset, self.chunk_left = self.chunk_offset + step, self.chunk_left - step
        self.link.drop(taken - step)
        if not self.chunk_left:
            self.free_orphan()
        while (transfer := <Transfer*>first(&self.committing)) != NULL:
            if transfer.verdicts[transfer.verdict_count - 1].position >= self.link.flushed:
                break
            append(transfer.done_list, &transfer.node, transfer)
        return taken == ahead + direct + behind

    cdef size_t write_at_once(self, uint32_t code, uint64_t word, char* data,
                              size_t size) noexcept nogil:
        """Writes a committed frame past the empty send buffer. Returns the bytes left in that."""
        cdef Header header = Header(code, size + 1, word)
        cdef char verdict = COMMIT
        cdef iovec[3] pieces = [iovec(&header, HEADER_SIZE), iovec(data, size), iovec(&verdict, 1)]
        cdef size_t taken = self.link.stream.write(pieces, 3)
        cdef size_t left = HEADER_SIZE + size + 1 - taken, skip
        cdef char* place
        cdef int index
        self.written += taken
        if left and (place := self.link.extend(left)) != NULL:
            for index in range(3):
                skip = min(taken, pieces[index].iov_len)
                memcpy(place, <char*>pieces[index].iov_base + skip, pieces[index].iov_len - skip)
                place, taken = place + pieces[index].iov_len - skip, taken - skip
        return left

    cdef void free_orphan(self) noexcept nogil:
        if self.orphan.count:
            free(self.orphan.items[0].start)
            clear_segments(&self.orphan)
