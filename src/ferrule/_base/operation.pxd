cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.completion cimport Completion
from ferrule._base.native cimport load_acquire


@cython.no_gc
cdef class Operation:
    cdef Completion completion
    cdef uint64_t claimed  # by whoever ends it
    cdef readonly object value
    cdef readonly object error
    cdef list callbacks

    cdef inline bint is_finished(self) noexcept nogil:
        return load_acquire(&self.completion.finished)

    cpdef bint succeed(self, value=*) except -1
    cpdef bint fail(self, error) except -1
    cdef int run_callbacks(self) except -1
    cpdef result(self)
