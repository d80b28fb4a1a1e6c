cimport cython
from libc.stdint cimport uint32_t, uint64_t

from ferrule._transports.rdma cimport libs


cdef class Device:
    cdef libs.ibv_context* context
    cdef int pid
    cdef object __weakref__
    cdef libs.ibv_cq* filler
    cdef int next_vector
    cdef Py_ssize_t probed_limit
    cdef bint waives_limit
    cdef readonly str name
    cdef readonly bint iwarp
    cdef readonly bint has_xrc
    cdef readonly int max_queue_pairs
    cdef readonly int max_queue_depth
    cdef readonly int max_shared_queues
    cdef readonly int max_responder_resources
    cdef readonly int max_initiator_depth

    cdef bint ours(self) noexcept


@cython.no_gc
cdef class Domain:
    cdef libs.ibv_pd* pd
    cdef readonly Device device

    cdef bint is_limit_waived(self, Py_ssize_t limit) noexcept


cdef class Memory:
    cdef libs.ibv_mr* mr
    cdef Py_buffer view
    cdef bint held
    cdef Domain domain
    cdef readonly uint64_t address
    cdef readonly Py_ssize_t size
    cdef readonly uint32_t key

    cdef int describe(self, libs.ibv_sge* piece, Py_ssize_t offset, Py_ssize_t size) except -1


cdef class SharedQueue:
    cdef libs.ibv_srq* srq
    cdef Domain domain


cdef class QueuePair:
    cdef libs.ibv_qp* qp
    cdef libs.ibv_cq* cq
    cdef libs.ibv_comp_channel* channel
    cdef readonly Domain domain
    cdef readonly SharedQueue shared
    cdef readonly uint32_t number
    cdef readonly int fd
    cdef readonly int max_inline

    cdef int add_completions(self, int depth) except -1
    cdef bint take_event(self) noexcept nogil
    cdef void break_off(self) noexcept nogil
    cpdef disown(self)


cpdef Py_ssize_t locked_memory_limit() noexcept nogil
cdef int fail(str call, int code=*) except -1
cdef void explain_registration(char* text, size_t room, Py_ssize_t size, int code) noexcept nogil
