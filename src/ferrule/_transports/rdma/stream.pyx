"""A stream of bytes over a reliable connected queue pair.

Each send fills one receive slot of the peer, and costs one credit. It begins with the credits that
it returns and the length of its payload, 16 bits each, little-endian. The last credit is kept for
returning credits, so the two sides cannot starve each other. The first send each way is a
hello; the client's comes first, as iWARP demands. With the top bit of its credits set, a send is
a note, which is no part of the stream.
"""

from libc.stdint cimport uint8_t, uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy, memset
from posix.uio cimport iovec

from ferrule._base.native cimport load_acquire, store_release
from ferrule._base.system cimport POLLIN
from ferrule._protocol.stream cimport BROKEN, LOST, Stream, set_cause
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport Memory, QueuePair

from ferrule._base.errors import ProtocolError

SEND_DEPTH = MAX_SENDS + 4  # and a probe, or a few nudges

cdef enum:
    HEADER = 4
    HELLO = 20  # slots (4), their size (4), and the address (8) and key (4) to probe
    MIN_SLOTS = 4
    MIN_SLOT_SIZE = 256
    MIN_SEND_SLOTS = 8
    SIGNAL_EVERY = 32  # sends, or a quarter of the send slots
    NOTE = 1 << 15
    BATCH = 16
    INLINE_ROOM = 256
    MAX_SLOT_SIZE = 48 << 10


cdef inline uint64_t load(const char* data, int size) noexcept nogil:
    cdef uint64_t value = 0
    cdef int index
    for index in range(size):
        value |= <uint64_t>(<uint8_t>data[index]) << 8 * index
    return value


cdef inline void store(char* data, int size, uint64_t value) noexcept nogil:
    cdef int index
    for index in range(size):
        data[index] = <char>(value >> 8 * index)


cdef class RdmaStream(Stream):
    """`memory` begins with the receive slots and then the send slots. The peer may read `probed`.

    `release` frees those and `pair`.
    """

    def __init__(self, QueuePair pair not None, Memory memory not None, Memory probed not None,
                 release, *, bint client, slots, double peer_timeout):
        cdef int slot
        self.slots, self.send_slots, self.slot_size = slots
        if not (MIN_SLOTS <= self.slots <= MAX_SLOTS and self.send_slots >= MIN_SEND_SLOTS
                and MIN_SLOT_SIZE <= self.slot_size <= MAX_SLOT_SIZE
                and (self.slots + self.send_slots) * self.slot_size <= memory.size):
            raise ValueError(f"{memory.size} bytes do not suit {slots}")
        self.name = "rdma"
        self.fd = pair.fd
        self.cheap_peek = True
        self.pair, self.buffers, self.release, self.client = pair, memory, release, client
        self.base = <char*>memory.view.buf
        self.probed, self.peer_timeout = probed, peer_timeout
        for slot in range(self.slots):
            self.free_slot(slot)
        self.post_slots()
        self.owed = 0

    def begin(self):
        """Starts the exchange of hellos, once the queue pair is connected."""
        if self.client:
            self.send_hello()

    def await_hello(self):
        """Returns whether to sleep on `fd` and call this again. Raises ProtocolError."""
        self.progress(True)
        self.arm(False)
        if self.fault.kind == BROKEN:
            raise ProtocolError(self.fault.text.decode())
        if self.ready and not self.client:
            self.send_hello()
        return not self.ready and not self.ending.kind

    @property
    def ended(self):
        return self.ending.text.decode()

    def nudge(self):
        """Sends an empty write, which needs neither a key nor a credit."""
        cdef libs.ibv_sge part = libs.ibv_sge(<size_t>self.base, 0, self.buffers.mr.lkey)
        cdef libs.ibv_send_wr work
        memset(&work, 0, sizeof(work))
        describe_transfer(&work, &part, libs.IBV_WR_RDMA_WRITE, 0, 0)
        work.wr_id, work.send_flags = SENT, libs.IBV_SEND_SIGNALED
        self.post(&work)

    def end(self, str reason):
        """For the service thread, which may find the stream in use, and so only takes note."""
        set_cause(&self.reported, LOST, reason.encode())
        store_release(&self.has_report, True)
        if self.on_change is not None:
            self.on_change()

    cdef void halt(self, const char* reason) noexcept nogil:
        set_cause(&self.ending, LOST, reason)
        if not self.halted:
            self.halted = True
            self.pair.break_off()

    cdef void violation(self, const char* what) noexcept nogil:
        set_cause(&self.fault, BROKEN, what)
        self.halt(what)

    # Completions

    cdef void reap(self) noexcept nogil:
        cdef libs.ibv_wc done[BATCH]
        cdef int count = BATCH, index
        if load_acquire(&self.has_report):
            set_cause(&self.ending, LOST, self.reported.text)
        while count == BATCH:
            count = libs.ibv_poll_cq(self.pair.cq, BATCH, done)
            if count < 0:
                self.halt("the RDMA completion queue failed")
            for index in range(count):
                self.complete(&done[index])
        if load_acquire(&self.has_notes):
            self.send_notes()
        self.return_credits()

    cdef void complete(self, libs.ibv_wc* done) noexcept nogil:
        cdef int kind = done.wr_id & 0xFF
        cdef uint64_t detail = done.wr_id >> 8
        cdef char text[96]
        if kind == WORKED:
            self.last_completion = detail
        if done.status == libs.IBV_WC_WR_FLUSH_ERR:
            self.halt("it disconnected")
        elif done.status != libs.IBV_WC_SUCCESS:
            snprintf(text, sizeof(text), "RDMA reported: %s", libs.ibv_wc_status_str(done.status))
            self.halt(text)
        elif kind == RECEIVED:
            self.heard = True
            self.receive(detail, done.byte_len if done.opcode == libs.IBV_WC_RECV else 0)
        elif kind == SENT:
            self.sends -= detail & 0xFF
            self.send_slots_used -= detail >> 8
        elif kind == WORKED:
            if not self.halted:  # or it could vouch for earlier ones that failed
                self.heard, self.last_success = True, detail
        else:
            self.heard, self.probing = True, False
            self.confirmed = self.written_at_probe

    cdef void receive(self, int slot, int size) noexcept nogil:
        cdef char* data = self.base + slot * self.slot_size
        cdef int flags = load(data, 2), credits = flags & ~NOTE, length = load(data + 2, 2)
        if self.fault.kind:
            return
        if size != HEADER + length:
            self.violation("it filled a slot with other than what its header claims")
        elif not self.ready:
            self.take_hello(data + HEADER, length)
            self.free_slot(slot)
            self.post_slots()
        elif self.credits + credits > self.peer_slots:
            self.violation("it returned credits that it was never owed")
        elif length and not flags & NOTE:
            self.credits += credits
            self.arrivals[(self.first_arrival + self.arrival_count) % MAX_SLOTS] = Arrival(
                slot, HEADER, size
            )
            self.arrival_count += 1
        else:
            self.credits += credits
            if length:
                self.take_note(data + HEADER, length)
            self.free_slot(slot)

    cdef void take_note(self, char* data, int length) noexcept nogil:
        self.violation("it sent a note where none belongs")

    cdef void send_notes(self) noexcept nogil:
        pass

    cdef inline void free_slot(self, int slot) noexcept nogil:
        self.spent[self.spent_count] = slot
        self.spent_count += 1

    cdef void post_slots(self) noexcept nogil:
        cdef libs.ibv_sge parts[MAX_SLOTS]
        cdef libs.ibv_recv_wr work[MAX_SLOTS]
        cdef libs.ibv_recv_wr* bad
        cdef int count = self.spent_count, index, slot
        for index in range(count):
            slot = self.spent[index]
            parts[index] = libs.ibv_sge(
                <size_t>(self.base + slot * self.slot_size), self.slot_size, self.buffers.mr.lkey
            )
            work[index] = libs.ibv_recv_wr(slot << 8 | RECEIVED, NULL, &parts[index], 1)
            if index:
                work[index - 1].next = &work[index]
        if count and not self.ending.kind and libs.ibv_post_recv(self.pair.qp, work, &bad):
            self.halt("it disconnected")
        self.owed, self.spent_count = self.owed + count, 0

    # Hellos

    cdef void send_hello(self) noexcept nogil:
        cdef char hello[HELLO]
        cdef iovec piece
        store(hello, 4, self.slots)
        store(hello + 4, 4, self.slot_size)
        store(hello + 8, 8, self.probed.address)
        store(hello + 16, 4, self.probed.key)
        piece.iov_base, piece.iov_len = hello, HELLO
        self.chunk = max(self.chunk, HELLO)
        self.send(&piece, HELLO, 1, False)

    cdef void take_hello(self, char* data, int length) noexcept nogil:
        cdef uint64_t slots = load(data, 4), slot_size = load(data + 4, 4)
        if length != HELLO or not MIN_SLOTS <= slots < NOTE or slot_size < MIN_SLOT_SIZE:
            self.violation("it sent a hello that makes no sense")
            return
        self.peer_slots = slots
        # The client's hello was paid for in advance, and the server's returns that credit.
        self.credits = slots
        # The last byte of a send slot stays free, for probes to land in.
        self.chunk = min(slot_size, <uint64_t>self.slot_size - 1) - HEADER
        self.probe_address, self.probe_key = load(data + 8, 8), load(data + 16, 4)
        self.ready = True
        if not self.client:
            self.owed -= 1

    # Sending

    cdef int data_room(self) noexcept nogil:
        """How many sends may carry payload now."""
        return min(self.credits - 1, MAX_SENDS - 1 - self.sends,
                   self.send_slots - 1 - self.send_slots_used)

    cdef void return_credits(self) noexcept nogil:
        """Once half of the slots are free."""
        if 2 * (self.owed + self.spent_count) < self.slots:
            return
        self.post_slots()
        if self.credits > 0 and self.sends < MAX_SENDS and self.send_slots_used < self.send_slots:
            self.send(NULL, 0, 1, False)

    cdef Py_ssize_t send(self, iovec* pieces, Py_ssize_t size, int most,
                         bint is_note) noexcept nogil:
        """Posts up to `most` sends at once, and returns how many of `size` bytes they carry."""
        cdef libs.ibv_send_wr work[BATCH]
        cdef libs.ibv_sge parts[BATCH]
        cdef char small[INLINE_ROOM]
        cdef Py_ssize_t taken = 0
        cdef size_t offset = 0, step
        cdef int count = 0, length, filled
        cdef char* data
        if 4 * self.spent_count >= self.slots:  # so that their credits go along
            self.post_slots()
        if self.ending.kind:
            return 0
        while count < min(most, BATCH) and (taken < size or not count):
            length = min(size - taken, self.chunk)
            memset(&work[count], 0, sizeof(work[0]))
            if HEADER + size <= min(self.pair.max_inline, INLINE_ROOM):
                data = small
                work[count].send_flags = libs.IBV_SEND_INLINE
            else:
                data = self.take_send_slot()
            store(data, 2, self.owed | (NOTE if is_note else 0))
            store(data + 2, 2, length)
            self.owed = filled = 0
            while filled < length:
                step = min(pieces.iov_len - offset, <size_t>(length - filled))
                memcpy(data + HEADER + filled, <char*>pieces.iov_base + offset, step)
                filled += step
                offset += step
                if offset == pieces.iov_len:
                    pieces += 1
                    offset = 0
            parts[count] = libs.ibv_sge(<size_t>data, HEADER + length, self.buffers.mr.lkey)
            self.prepare_send(&work[count], &parts[count])
            if count:
                work[count - 1].next = &work[count]
            count += 1
            taken += length
        self.post(work)
        return taken

    cdef inline char* take_send_slot(self) noexcept nogil:
        cdef int slot = self.next_send_slot
        self.next_send_slot = (slot + 1) % self.send_slots
        self.send_slots_used += 1
        self.unsignalled_slots += 1
        return self.base + (self.slots + slot) * self.slot_size

    cdef inline void prepare_send(self, libs.ibv_send_wr* work, libs.ibv_sge* part) noexcept nogil:
        work.opcode, work.sg_list, work.num_sge = libs.IBV_WR_SEND, part, 1
        work.wr_id = SENT
        self.credits -= 1
        self.sends += 1
        self.unsignalled_sends += 1
        if self.unsignalled_sends == SIGNAL_EVERY or 4 * self.unsignalled_slots >= self.send_slots:
            work.send_flags |= libs.IBV_SEND_SIGNALED
            work.wr_id |= self.unsignalled_sends << 8 | self.unsignalled_slots << 16
            self.unsignalled_sends = self.unsignalled_slots = 0

    cdef void post(self, libs.ibv_send_wr* work) noexcept nogil:
        cdef libs.ibv_send_wr* bad
        if libs.ibv_post_send(self.pair.qp, work, &bad):
            self.halt("it disconnected")

    # The stream

    cdef size_t write(self, iovec* pieces, int count) noexcept nogil:
        cdef Py_ssize_t size = 0
        cdef int index
        for index in range(count):
            size += pieces[index].iov_len
        if self.data_room() * <Py_ssize_t>self.chunk < size:
            self.reap()
        if not size or self.data_room() <= 0:
            return 0
        size = self.send(pieces, size, self.data_room(), False)
        self.written += size
        return size

    cdef size_t room(self) noexcept nogil:
        if self.data_room() < BATCH:
            self.reap()
        return max(0, min(self.data_room(), <int>BATCH)) * <size_t>self.chunk

    cdef size_t peek(self, char** data) noexcept nogil:
        cdef Arrival* arrival = &self.arrivals[self.first_arrival]
        if not self.arrival_count:
            self.reap()
        if not self.arrival_count:
            if self.ending.kind:
                set_cause(&self.fault, LOST, self.ending.text)
            return 0
        data[0] = self.base + arrival.slot * self.slot_size + arrival.start
        return arrival.end - arrival.start

    cdef void consume(self, size_t count) noexcept nogil:
        cdef Arrival* arrival = &self.arrivals[self.first_arrival]
        arrival.start += count
        if arrival.start == arrival.end:
            self.first_arrival = (self.first_arrival + 1) % MAX_SLOTS
            self.arrival_count -= 1
            self.free_slot(arrival.slot)
            self.return_credits()

    cdef int arm(self, bint writing) noexcept nogil:
        if not self.armed:
            self.armed = True
            libs.ibv_req_notify_cq(self.pair.cq, 0)
        self.reap()
        if self.ending.kind or self.arrival_count:
            return 0
        return 0 if writing and self.data_room() > 0 else POLLIN

    cdef void progress(self, bint woken) noexcept nogil:
        if woken and self.armed and self.pair.take_event():
            self.armed = False

    # Liveness and the end

    cdef void describe_fence(self, libs.ibv_send_wr* work, libs.ibv_sge* part) noexcept nogil:
        """A read of one byte, which the peer's adapter or kernel answers after all before it."""
        cdef char* landing = self.base + (self.slots + self.send_slots) * self.slot_size - 1
        part[0] = libs.ibv_sge(<size_t>landing, 1, self.buffers.mr.lkey)
        describe_transfer(work, part, libs.IBV_WR_RDMA_READ, self.probe_address, self.probe_key)

    cdef void probe(self) noexcept nogil:
        cdef libs.ibv_send_wr work
        cdef libs.ibv_sge part
        if not self.probing and not self.ending.kind:
            self.probing, self.written_at_probe = True, self.written
            memset(&work, 0, sizeof(work))
            self.describe_fence(&work, &part)
            work.wr_id, work.send_flags = PROBED, libs.IBV_SEND_SIGNALED
            self.post(&work)

    cdef uint64_t undelivered(self) noexcept nogil:
        # On iWARP a send completes when it is queued, but a read only after all that precedes it.
        self.reap()
        if self.confirmed != self.written:
            self.probe()
        return self.written - self.confirmed

    cdef void tick(self, double now) noexcept nogil:
        cdef char text[96]
        self.reap()
        if self.heard or not self.probing or not self.silent_since:
            self.heard, self.silent_since = False, now
            self.probe()
        elif now - self.silent_since >= self.peer_timeout:
            snprintf(text, sizeof(text), "its host has not answered for %g s (peer_timeout)",
                     self.peer_timeout)
            self.halt(text)

    cdef void disconnect(self) noexcept nogil:
        if self.fd >= 0:
            self.halt("the connection was closed")
        self.fd = -1

    def close(self):
        Stream.close(self)
        release, self.release = self.release, None
        self.pair = self.buffers = self.probed = None
        if release is not None:
            release()
