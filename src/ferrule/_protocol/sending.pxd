cimport cython
from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from ferrule._protocol.frames cimport Spool
from ferrule._base.operation cimport Operation

cdef enum Stage:
    QUEUED  # the peer knows nothing of it
    OFFERED
    MOVING
    COMMITTED  # past withdrawing; its last bytes may still be in the spool


@cython.no_gc
cdef class Send(Operation):
    cdef uint64_t tag
    cdef uint64_t serial
    cdef Py_ssize_t size
    cdef Py_ssize_t parts  # -1 if it is not in parts
    cdef Stage stage
    cdef bint is_message  # or else a put, or the reply to a get
    cdef bint wanted
    cdef bint waited_for  # its caller stays at hand until it has gone
    cdef bint streams  # lending it has failed
    cdef Send next

    cdef Py_buffer only_view
    cdef Py_buffer* views
    cdef Py_ssize_t held
    cdef Py_ssize_t index
    cdef Py_ssize_t offset
    cdef Py_ssize_t remaining

    cdef void take_over(self, Py_buffer* view) noexcept
    cdef int take_parts(self, buffers) except -1
    cdef void borrow(self, char* data, Py_ssize_t size) noexcept
    cdef void let_go(self) noexcept
    cdef Py_ssize_t segment(self, char** data) noexcept
    cdef Py_ssize_t run_length(self, Py_ssize_t limit, Py_ssize_t stop_at) noexcept
    cdef int gather(self, iovec* pieces, int room, Py_ssize_t* count) noexcept
    cdef void advance(self, Py_ssize_t count) noexcept
    cdef int announce(self, Spool spool) except -1
    cdef int sent(self) except -1
