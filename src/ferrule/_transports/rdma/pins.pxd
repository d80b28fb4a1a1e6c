cimport cython
from libc.stdint cimport uint64_t

from ferrule._base.segments cimport Segments
from ferrule._base.table cimport Table
from ferrule._base.threads cimport Gil, Mutex
from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport Domain


cdef struct Span:
    uint64_t start
    uint64_t end

cdef struct Pin:  # registered memory, which is deregistered when its last user lets go
    uint64_t start
    uint64_t end
    libs.ibv_mr* mr  # NULL if that failed, or was not tried
    int error  # why it failed
    int access
    uint64_t users
    void* hold  # the `Hold` that it was made for, if any
    void* shared_in  # the `Pins` that give it to whoever has the same range, if any


@cython.final
@cython.no_gc
cdef class Pins:
    cdef Domain domain
    cdef libs.ibv_pd* pd
    cdef bint loose_windows  # one opens all of its registration
    cdef Mutex mutex
    cdef Pin** held  # by their starts
    cdef Pin** furthest  # for each of those, the one up to there that ends last
    cdef uint64_t count
    cdef Table shared  # by their ranges

    cdef inline bint opens_too_much(self, Pin* pin, Span span) noexcept nogil:
        return self.loose_windows and (pin.start < span.start or pin.end > span.end)

    cdef Pin* find(self, uint64_t address) noexcept nogil
    cdef Pin* share(self, Span span, Gil* gil) noexcept nogil
    cdef bint insert(self, Pin** pins, size_t count) noexcept nogil
    cdef void remove(self, void* hold) noexcept nogil
    cdef void index(self, size_t count) noexcept nogil


cdef Span* merged_spans(Segments* memory, uint64_t offset, size_t* count) noexcept nogil
cdef Pin* make_pin(libs.ibv_pd* pd, Span span, int access, Gil* gil) noexcept nogil
cdef void release_pin(Pin* pin, Gil* gil) noexcept nogil
