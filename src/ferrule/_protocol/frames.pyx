"""The bytes of frames that are made but not yet written. The layouts are in frames.pxd."""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ferrule._base.errors import ProtocolError

cdef enum:
    KEPT_WHEN_IDLE = 4096
    # We add to a backlog only to answer the peer, and an honest one reads its answers.
    MAX_BACKLOG = 4 << 20


@cython.final
@cython.no_gc
cdef class Spool:
    def __dealloc__(self):
        free(self.memory)

    cdef int append(self, const void* data, Py_ssize_t count) except -1:
        cdef Py_ssize_t capacity
        cdef char* larger
        if self.start + self.size + count > self.capacity:
            if self.size > MAX_BACKLOG:
                raise ProtocolError("it keeps asking for answers that it does not read")
            capacity = max(256, 2 * self.size + count + HEADER_SIZE)
            larger = <char*>malloc(capacity)
            if larger == NULL:
                raise MemoryError
            if self.size:
                memcpy(larger, self.memory + self.start, self.size)
            free(self.memory)
            self.memory, self.capacity, self.start = larger, capacity, 0
        if count:
            memcpy(self.memory + self.start + self.size, data, count)
        self.size += count
        return 0

    cdef int header(self, uint32_t code, uint32_t length, uint64_t word) except -1:
        cdef Header header = Header(code, length, word)
        return self.append(&header, HEADER_SIZE)

    cdef int frame(self, uint32_t code, uint64_t word, uint64_t* arguments, int count) except -1:
        self.header(code, 8 * count, word)
        return self.append(arguments, 8 * count)

    cdef void drop(self, Py_ssize_t count) noexcept:
        self.start += count
        self.size -= count
        if self.size == 0:
            self.start = 0
            if self.capacity > KEPT_WHEN_IDLE:
                free(self.memory)
                self.memory, self.capacity = NULL, 0
