"""A stream of bytes over a reliable connected queue pair.

Each send fills one receive slot of the peer, and costs one credit. It begins with the credits that
it returns and the length of its payload, 16 bits each, little-endian. The last credit is kept for
returning credits, so the two sides cannot starve each other. The first send each way is a
greeting; the client's comes first, as iWARP demands.
"""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.uio cimport iovec

from ferrule._protocol.link cimport Link
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport Memory, QueuePair

from ferrule._base.errors import ProtocolError


cdef extern from "<poll.h>":
    enum:
        POLLIN

cdef enum:
    HEADER = 4
    GREETING = 20  # slots (4), their size (4), and the address (8) and key (4) to probe
    MIN_SLOTS = 4
    MIN_SLOT_SIZE = 256
    SIGNAL_EVERY = 8
    BATCH = 16
    INLINE_ROOM = 256
    # Soft-iWARP hands an unsignalled send of a whole page to TCP uncopied, and completes it.
    MAX_SLOT_SIZE = 4096


cdef inline uint64_t load(const char* data, int size) noexcept:
    cdef uint64_t value = 0
    cdef int index
    for index in range(size):
        value |= <uint64_t>(<uint8_t>data[index]) << 8 * index
    return value


cdef inline void store(char* data, int size, uint64_t value) noexcept:
    cdef int index
    for index in range(size):
        data[index] = <char>(value >> 8 * index)


cdef class Stream(Link):
    """`memory` holds the receive slots and then the send slots. `release` frees it and `pair`."""

    def __init__(self, QueuePair pair not None, Memory memory not None, release, *, bint client,
                 bint software, int slots, int slot_size, double peer_timeout):
        cdef int slot
        self.send_slots = memory.size // slot_size - slots
        if not (MIN_SLOTS <= slots <= MAX_SLOTS and MIN_SLOT_SIZE <= slot_size <= MAX_SLOT_SIZE
                and self.send_slots >= SIGNAL_EVERY):
            raise ValueError(f"{memory.size} bytes do not suit {slots} slots of {slot_size}")
        self.name = "rdma"
        self.fd = pair.fd
        self.cheap_peek = True
        self.pair, self.memory, self.release, self.client = pair, memory, release, client
        self.base = <char*>memory.view.buf
        self.slots, self.slot_size = slots, slot_size
        self.software, self.peer_timeout = software, peer_timeout
        for slot in range(slots):
            self.post_slot(slot)
        self.owed = 0

    def greet(self):
        """Starts the exchange of greetings, once the queue pair is connected."""
        if self.client:
            self.send_greeting()

    def await_greeting(self):
        """Returns whether to sleep on `fd` and call this again."""
        self.drain()
        self.arm(False)
        if self.greeted and not self.client:
            self.send_greeting()
        elif not self.greeted:
            self.ended = self.ending
        return not self.greeted and self.ending is None

    def nudge(self):
        """Sends an empty write, which needs neither a key nor a credit."""
        self.post_transfer(SENT, libs.IBV_WR_RDMA_WRITE, self.base, 0, self.memory.mr.lkey, 0, 0)

    def end(self, str reason):
        """For the service thread, which may find the link in use, and so only takes note."""
        if self.ending is None:
            self.ending = reason
        if self.on_change is not None:
            self.on_change()

    cdef int halt(self, str reason) except -1:
        if self.ending is None:
            self.ending = reason
        if not self.halted:
            self.halted = True
            self.pair.halt()
        return 0

    cdef int violation(self, str what) except -1:
        self.halt(f"it {what}")
        raise ProtocolError(f"the peer {what}")

    # Completions

    cdef int reap(self) except -1:
        cdef libs.ibv_wc done[BATCH]
        cdef int count = BATCH, index
        while count == BATCH and self.pair is not None:
            count = libs.ibv_poll_cq(self.pair.cq, BATCH, done)
            if count < 0:
                self.halt("the RDMA completion queue failed")
            for index in range(count):
                self.complete(&done[index])
        if self.owed * 2 >= self.slots:
            self.return_credits()
        return 0

    cdef int complete(self, libs.ibv_wc* done) except -1:
        cdef int kind = done.wr_id & 0xFF
        cdef uint64_t detail = done.wr_id >> 8
        if done.status == libs.IBV_WC_WR_FLUSH_ERR:
            self.halt("it disconnected")
        elif done.status != libs.IBV_WC_SUCCESS:
            self.halt(f"RDMA reported: {libs.ibv_wc_status_str(done.status).decode()}")
        elif kind == RECEIVED:
            self.heard = True
            self.receive(detail, done.byte_len if done.opcode == libs.IBV_WC_RECV else 0)
        elif kind == SENT:
            self.sends -= detail & 0xFF
            self.send_slots_used -= detail >> 8
        elif kind != PROBED:
            self.complete_transfer(kind, detail)
        else:
            self.heard, self.probing = True, False
            self.newly_delivered |= self.confirmed != self.written_at_probe
            self.confirmed = self.written_at_probe
        return 0

    cdef int complete_transfer(self, int kind, uint64_t detail) except -1:
        """For a subclass's own kinds of work."""
        return 0

    cdef int receive(self, int slot, int size) except -1:
        cdef char* data = self.base + slot * self.slot_size
        cdef int credits = load(data, 2), length = load(data + 2, 2)
        if size != HEADER + length:
            self.violation(f"sent {size} bytes in a slot whose header claims {HEADER + length}")
        if not self.greeted:
            self.take_greeting(data + HEADER, length)
            return self.post_slot(slot)
        if self.credits + credits > self.peer_slots:
            self.violation("returned credits that it was never owed")
        self.credits += credits
        if not length:
            return self.post_slot(slot)
        self.arrivals[(self.first_arrival + self.arrival_count) % MAX_SLOTS] = Arrival(
            slot, HEADER, size
        )
        self.arrival_count += 1
        return 0

    cdef int post_slot(self, int slot) except -1:
        cdef libs.ibv_sge piece = libs.ibv_sge(
            <size_t>(self.base + slot * self.slot_size), self.slot_size, self.memory.mr.lkey
        )
        cdef libs.ibv_recv_wr work = libs.ibv_recv_wr(slot << 8 | RECEIVED, NULL, &piece, 1)
        cdef libs.ibv_recv_wr* bad
        if self.ending is None and libs.ibv_post_recv(self.pair.qp, &work, &bad):
            self.halt("it disconnected")
        self.owed += 1
        return 0

    # Greetings

    cdef int send_greeting(self) except -1:
        cdef char greeting[GREETING]
        cdef iovec piece
        store(greeting, 4, self.slots)
        store(greeting + 4, 4, self.slot_size)
        store(greeting + 8, 8, self.memory.address)
        store(greeting + 16, 4, self.memory.key)
        piece.iov_base, piece.iov_len = greeting, GREETING
        self.chunk = max(self.chunk, GREETING)
        self.send(&piece, GREETING, 1)
        return 0

    cdef int take_greeting(self, char* data, int length) except -1:
        cdef uint64_t slots = load(data, 4), slot_size = load(data + 4, 4)
        if length != GREETING or not MIN_SLOTS <= slots < 1 << 16 or slot_size < MIN_SLOT_SIZE:
            self.violation("sent a greeting that makes no sense")
        self.peer_slots = slots
        # The client's greeting was paid for in advance, and the server's returns that credit.
        self.credits = slots
        # The last byte of a send slot stays free, for probes to land in.
        self.chunk = min(slot_size, <uint64_t>self.slot_size - 1) - HEADER
        self.probe_address, self.probe_key = load(data + 8, 8), load(data + 16, 4)
        self.greeted = True
        if not self.client:
            self.owed -= 1
        return 0

    # Sending

    cdef inline int data_room(self) noexcept:
        """How many sends may carry payload now."""
        return min(self.credits - 1, MAX_SENDS - 1 - self.sends,
                   self.send_slots - 1 - self.send_slots_used)

    cdef int return_credits(self) except -1:
        if self.credits > 0 and self.sends < MAX_SENDS and self.send_slots_used < self.send_slots:
            self.send(NULL, 0, 1)
        return 0

    cdef Py_ssize_t send(self, iovec* pieces, Py_ssize_t size, int most) except -1:
        """Posts up to `most` sends at once, and returns how many of `size` bytes they carry."""
        cdef libs.ibv_send_wr work[BATCH]
        cdef libs.ibv_sge parts[BATCH]
        cdef char small[INLINE_ROOM]
        cdef Py_ssize_t taken = 0
        cdef size_t offset = 0, step
        cdef int count = 0, length, filled
        cdef char* data
        if self.ending is not None:
            return 0
        while count < min(most, BATCH) and (taken < size or not count):
            length = min(size - taken, self.chunk)
            memset(&work[count], 0, sizeof(work[0]))
            if HEADER + size <= min(self.pair.max_inline, INLINE_ROOM):
                data = small
                work[count].send_flags = libs.IBV_SEND_INLINE
            else:
                data = self.take_send_slot()
            store(data, 2, self.owed)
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
            parts[count] = libs.ibv_sge(<size_t>data, HEADER + length, self.memory.mr.lkey)
            self.prepare_send(&work[count], &parts[count])
            if count:
                work[count - 1].next = &work[count]
            count += 1
            taken += length
        self.post(work)
        return taken

    cdef inline char* take_send_slot(self) noexcept:
        cdef int slot = self.next_send_slot
        self.next_send_slot = (slot + 1) % self.send_slots
        self.send_slots_used += 1
        self.unsignalled_slots += 1
        return self.base + (self.slots + slot) * self.slot_size

    cdef inline void prepare_send(self, libs.ibv_send_wr* work, libs.ibv_sge* part) noexcept:
        work.opcode, work.sg_list, work.num_sge = libs.IBV_WR_SEND, part, 1
        work.wr_id = SENT
        self.credits -= 1
        self.sends += 1
        self.unsignalled_sends += 1
        if self.unsignalled_sends == SIGNAL_EVERY or self.unsignalled_slots == SIGNAL_EVERY // 2:
            work.send_flags |= libs.IBV_SEND_SIGNALED
            work.wr_id |= self.unsignalled_sends << 8 | self.unsignalled_slots << 16
            self.unsignalled_sends = self.unsignalled_slots = 0

    cdef int post(self, libs.ibv_send_wr* work) except -1:
        cdef libs.ibv_qp* qp = self.pair.qp
        cdef libs.ibv_send_wr* bad
        cdef int failed
        if self.software and work.sg_list.length > MAX_SLOT_SIZE:  # the call moves the bytes
            with nogil:
                failed = libs.ibv_post_send(qp, work, &bad)
        else:
            failed = libs.ibv_post_send(qp, work, &bad)
        if failed:
            self.halt("it disconnected")
        return 0

    cdef int post_transfer(self, uint64_t ticket, int opcode, char* local, Py_ssize_t size,
                           uint32_t local_key, uint64_t address, uint32_t key) except -1:
        cdef libs.ibv_sge part = libs.ibv_sge(<size_t>local, size, local_key)
        cdef libs.ibv_send_wr work
        describe_transfer(&work, &part, ticket, opcode, address, key)
        return self.post(&work)

    # The stream

    cdef Py_ssize_t write(self, iovec* pieces, int count) except -1:
        cdef Py_ssize_t size = 0
        cdef int index
        for index in range(count):
            size += pieces[index].iov_len
        if self.data_room() * <Py_ssize_t>self.chunk < size:
            self.reap()
        if not size or self.data_room() <= 0:
            return 0
        size = self.send(pieces, size, self.data_room())
        self.written += size
        return size

    cdef Py_ssize_t peek(self, char** data) except -1:
        cdef Arrival* arrival = &self.arrivals[self.first_arrival]
        if not self.arrival_count:
            self.reap()
        if not self.arrival_count:
            if self.ending is not None:
                self.ended = self.ending
            return 0
        data[0] = self.base + arrival.slot * self.slot_size + arrival.start
        return arrival.end - arrival.start

    cdef int consume(self, Py_ssize_t count) except -1:
        cdef Arrival* arrival = &self.arrivals[self.first_arrival]
        if not self.arrival_count:
            return 0
        arrival.start += count
        if arrival.start == arrival.end:
            self.first_arrival = (self.first_arrival + 1) % MAX_SLOTS
            self.arrival_count -= 1
            self.post_slot(arrival.slot)
            if self.owed * 2 >= self.slots:
                self.return_credits()
        return 0

    cdef int arm(self, bint writing) except -1:
        if self.pair is None:
            return 0
        if not self.armed:
            self.armed = True
            libs.ibv_req_notify_cq(self.pair.cq, 0)
        self.reap()
        if self.newly_delivered:
            self.newly_delivered = False
            return 0
        if self.ending is not None or self.has_work():
            return 0
        return 0 if writing and self.data_room() > 0 else POLLIN

    cdef bint has_work(self) noexcept:
        return self.arrival_count > 0

    cdef int drain(self) except -1:
        if self.pair is not None and self.pair.drain():
            self.armed = False
        return 0

    # Liveness and the end

    cdef int post_fence(self, uint64_t ticket) except -1:
        """Reads a byte of the peer's slots, which its adapter or kernel answers for it."""
        return self.post_transfer(
            ticket, libs.IBV_WR_RDMA_READ, self.base + self.memory.size - 1, 1,
            self.memory.mr.lkey, self.probe_address, self.probe_key,
        )

    cdef int probe(self) except -1:
        if not self.probing and self.ending is None:
            self.probing, self.written_at_probe = True, self.written
            self.post_fence(PROBED)
        return 0

    cdef bint delivered(self) except -1:
        # On iWARP a send completes when it is queued, but a read only after all that precedes it.
        self.reap()
        if self.confirmed != self.written:
            self.probe()
        return self.confirmed == self.written

    cdef int check(self, double now) except -1:
        self.reap()
        if self.heard or not self.probing or not self.silent_since:
            self.heard, self.silent_since = False, now
            self.probe()
        elif now - self.silent_since >= self.peer_timeout / 2:
            self.halt(f"its host has not answered for {now - self.silent_since:.1f} s")
        return 0

    cpdef close(self):
        if self.pair is None:
            return
        self.halt("the connection was closed")
        self.forget(True)
        self.release()

    cpdef disown(self):
        if self.pair is not None:
            self.pair.disown()
            self.ending = "the connection belongs to the parent process"
            self.forget(False)

    cdef int forget(self, bint ours) except -1:
        self.pair = self.memory = self.on_change = None
        self.fd = -1
        self.halted = True
        self.arrival_count = 0
        return 0
