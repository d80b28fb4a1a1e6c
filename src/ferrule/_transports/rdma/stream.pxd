from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset
from posix.uio cimport iovec

from ferrule._protocol.link cimport Link
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport Memory, QueuePair

cdef enum:
    MAX_SLOTS = 64
    MAX_SENDS = 48

# The low byte of a work request's id. The rest is a slot, a size, or what a send retires.
cdef enum:
    RECEIVED
    SENT
    PROBED
    FETCHED
    ACCESSED

cdef struct Arrival:
    int slot
    int start
    int end


cdef class Stream(Link):
    cdef QueuePair pair  # None once closed
    cdef Memory memory
    cdef object release
    cdef str ending  # becomes `ended` when all that arrived has been handed out
    cdef bint halted, armed, client, software
    cdef readonly bint greeted
    cdef char* base
    cdef int slots, slot_size, send_slots

    cdef Arrival arrivals[MAX_SLOTS]
    cdef int first_arrival, arrival_count
    cdef int owed  # slots posted that the peer has not been told of

    cdef int credits, peer_slots, chunk
    cdef int sends, send_slots_used, next_send_slot
    cdef int unsignalled_sends, unsignalled_slots

    cdef uint64_t probe_address
    cdef uint32_t probe_key
    cdef bint probing, heard, newly_delivered
    cdef uint64_t written, written_at_probe, confirmed
    cdef double silent_since, peer_timeout

    cdef int halt(self, str reason) except -1
    cdef int violation(self, str what) except -1
    cdef int reap(self) except -1
    cdef int complete(self, libs.ibv_wc* done) except -1
    cdef int complete_transfer(self, int kind, uint64_t detail) except -1
    cdef int receive(self, int slot, int size) except -1
    cdef int post_slot(self, int slot) except -1
    cdef int send_greeting(self) except -1
    cdef int take_greeting(self, char* data, int length) except -1
    cdef inline int data_room(self) noexcept
    cdef int return_credits(self) except -1
    cdef Py_ssize_t send(self, iovec* pieces, Py_ssize_t size, int most) except -1
    cdef inline char* take_send_slot(self) noexcept
    cdef inline void prepare_send(self, libs.ibv_send_wr* work, libs.ibv_sge* part) noexcept
    cdef int post(self, libs.ibv_send_wr* work) except -1
    cdef int post_transfer(self, uint64_t ticket, int opcode, char* local, Py_ssize_t size,
                           uint32_t local_key, uint64_t address, uint32_t key) except -1
    cdef bint has_work(self) noexcept
    cdef int post_fence(self, uint64_t ticket) except -1
    cdef int probe(self) except -1
    cdef int forget(self, bint ours) except -1


cdef inline void describe_transfer(libs.ibv_send_wr* work, libs.ibv_sge* part, uint64_t ticket,
                                   int opcode, uint64_t address, uint32_t key) noexcept:
    memset(work, 0, sizeof(work[0]))
    work.wr_id, work.sg_list, work.num_sge = ticket, part, 1
    work.opcode, work.send_flags = opcode, libs.IBV_SEND_SIGNALED
    work.wr.rdma.remote_addr, work.wr.rdma.rkey = address, key
