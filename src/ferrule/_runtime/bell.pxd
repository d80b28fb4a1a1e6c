cimport cython


cdef struct Shared:
    int fd
    int users


@cython.final
@cython.no_gc
cdef class Bell:
    cdef readonly int fd
    cdef Shared* shared

    cdef void ring(self) noexcept nogil
    cdef void ring_after_turn(self) noexcept
    cdef void hush(self) noexcept
    cpdef close(self)


cdef bint on_service_thread() noexcept
cdef void ring_postponed() noexcept nogil
