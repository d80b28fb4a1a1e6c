cimport cython


@cython.no_gc
cdef class Waiter:
    cdef int wake(self, Operation operation) except -1


@cython.no_gc
cdef class Operation:
    cdef readonly bint finished
    cdef readonly object value
    cdef readonly object error
    cdef readonly object channel  # whoever waits drives this, if it is not None
    cdef Waiter waiter
    cdef list more_waiters

    cpdef bint succeed(self, value=*) except -1
    cpdef bint fail(self, error) except -1
    cdef int finish(self) except -1
    cpdef add_waiter(self, Waiter waiter)
    cpdef remove_waiter(self, Waiter waiter)
    cpdef result(self)
