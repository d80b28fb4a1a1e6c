from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset
from posix.uio cimport iovec

from ferrule._protocol.stream cimport Cause, Stream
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
    ACCESSED

cdef struct Arrival:
    int slot
    int start
    int end


ctypedef void (*AccessHandler)(void* memory, uint64_t detail) noexcept nogil


cdef class RdmaStream(Stream):
    cdef QueuePair pair  # None once closed
    cdef Memory buffers
    cdef object release
    cdef Cause ending  # becomes the fault when all that arrived has been handed out
    cdef Cause reported  # by the connection manager, whose thread does not have the lock
    cdef uint64_t has_report
    cdef AccessHandler on_accessed  # called with `memory`
    cdef bint halted, armed, client, software
    cdef readonly bint ready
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
    cdef bint probing, heard
    cdef uint64_t written, written_at_probe, confirmed
    cdef double silent_since, peer_timeout

    cdef void halt(self, const char* reason) noexcept nogil
    cdef void violation(self, const char* what) noexcept nogil
    cdef void reap(self) noexcept nogil
    cdef void complete(self, libs.ibv_wc* done) noexcept nogil
    cdef void receive(self, int slot, int size) noexcept nogil
    cdef void post_slot(self, int slot) noexcept nogil
    cdef void send_hello(self) noexcept nogil
    cdef void take_hello(self, char* data, int length) noexcept nogil
    cdef inline int data_room(self) noexcept nogil
    cdef void return_credits(self) noexcept nogil
    cdef Py_ssize_t send(self, iovec* pieces, Py_ssize_t size, int most) noexcept nogil
    cdef inline char* take_send_slot(self) noexcept nogil
    cdef inline void prepare_send(self, libs.ibv_send_wr* work, libs.ibv_sge* part) noexcept nogil
    cdef void post(self, libs.ibv_send_wr* work) noexcept nogil
    cdef void post_transfer(self, uint64_t ticket, int opcode, char* local, Py_ssize_t size,
                            uint32_t local_key, uint64_t address, uint32_t key) noexcept nogil
    cdef void post_fence(self, uint64_t ticket) noexcept nogil
    cdef void probe(self) noexcept nogil


cdef inline void describe_transfer(libs.ibv_send_wr* work, libs.ibv_sge* part, uint64_t ticket,
                                   int opcode, uint64_t address, uint32_t key) noexcept nogil:
    memset(work, 0, sizeof(work[0]))
    work.wr_id, work.sg_list, work.num_sge = ticket, part, 1
    work.opcode, work.send_flags = opcode, libs.IBV_SEND_SIGNALED
    work.wr.rdma.remote_addr, work.wr.rdma.rkey = address, key
