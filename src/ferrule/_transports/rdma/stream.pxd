from libc.stdint cimport uint32_t, uint64_t
from posix.uio cimport iovec

from ferrule._protocol.stream cimport Cause, Stream
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport Memory, QueuePair

cdef enum:
    MAX_SLOTS = 64
    MAX_SENDS = 60  # with a probe this stays under 64, since drivers lock queues in powers of two

# The low byte of a work request's id. The rest is a slot, a number, or what a send retires.
cdef enum:
    RECEIVED
    SENT
    PROBED
    WORKED  # for a WorkQueue

cdef struct Arrival:
    int slot
    int start
    int end


cdef class RdmaStream(Stream):
    cdef QueuePair pair  # None once closed
    cdef Memory buffers
    cdef object release
    cdef Cause ending  # becomes the fault when all that arrived has been handed out
    cdef Cause reported  # by the connection manager, whose thread does not have the lock
    cdef uint64_t has_report
    cdef uint64_t has_notes  # to send
    cdef uint64_t last_success, last_completion  # numbers of WORKED requests
    cdef bint halted, armed, client
    cdef readonly bint ready
    cdef char* base
    cdef int slots, slot_size, send_slots

    cdef Arrival arrivals[MAX_SLOTS]
    cdef int first_arrival, arrival_count
    cdef int spent[MAX_SLOTS]  # slots that are yet to be posted again
    cdef int spent_count
    cdef int owed  # slots posted that the peer has not been told of

    cdef int credits, peer_slots, chunk
    cdef int sends, send_slots_used, next_send_slot
    cdef int unsignalled_sends, unsignalled_slots

    cdef Memory probed  # by the peer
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
    cdef void take_note(self, char* data, int length) noexcept nogil
    cdef void send_notes(self) noexcept nogil
    cdef inline void free_slot(self, int slot) noexcept nogil
    cdef void post_slots(self) noexcept nogil
    cdef void send_hello(self) noexcept nogil
    cdef void take_hello(self, char* data, int length) noexcept nogil
    cdef int data_room(self) noexcept nogil
    cdef void return_credits(self) noexcept nogil
    cdef Py_ssize_t send(self, iovec* pieces, Py_ssize_t size, int most,
                         bint is_note) noexcept nogil
    cdef inline char* take_send_slot(self) noexcept nogil
    cdef inline void prepare_send(self, libs.ibv_send_wr* work, libs.ibv_sge* part) noexcept nogil
    cdef void post(self, libs.ibv_send_wr* work) noexcept nogil
    cdef void describe_fence(self, libs.ibv_send_wr* work, libs.ibv_sge* part) noexcept nogil
    cdef void probe(self) noexcept nogil


cdef inline void describe_transfer(libs.ibv_send_wr* work, libs.ibv_sge* part, int opcode,
                                   uint64_t address, uint32_t key) noexcept nogil:
    work.sg_list, work.num_sge, work.opcode = part, 1, opcode
    work.wr.rdma.remote_addr, work.wr.rdma.rkey = address, key
