cimport cython
from posix.uio cimport iovec

from ferrule._protocol.link cimport Link
from ferrule._transports.race cimport Race

cdef enum:
    MIN_SPLICE = 512 << 10  # a shorter write would reach the receiver later


@cython.final
@cython.no_gc
cdef class Splicer:
    cdef Race race
    cdef char* ring
    cdef int pipe[2]
    cdef bint used  # since the last `free_if_idle`

    cdef Py_ssize_t write(self, Link link, iovec* pieces, Py_ssize_t size) noexcept
    cdef void note_plain_write(self, Py_ssize_t size, double seconds) noexcept
    cdef void free_if_idle(self) noexcept
    cdef void free(self) noexcept
    cdef bint make_ring(self, Link link) noexcept
    cdef bint open_pipe(self) noexcept
    cdef void close_pipe(self) noexcept
