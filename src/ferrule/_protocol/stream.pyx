"""The defaults of the two interfaces that stream.pxd describes."""

from libc.stdio cimport snprintf
from libc.string cimport memcpy


cdef void set_cause(Cause* cause, CauseKind kind, const char* text) noexcept nogil:
    """The first cause stands."""
    if cause.kind == NO_CAUSE:
        snprintf(cause.text, sizeof(cause.text), "%s", text)
        cause.kind = kind


cdef class RemoteMemory:
    """That of a transport which has none."""

    def __cinit__(self):
        self.max_reads = 1

    cdef bint register(self, Segments* memory, bint writable,
                       Registration* registration) noexcept nogil:
        return False

    cdef bint lend(self, Segments* memory, uint64_t offset,
                   Registration* registration) noexcept nogil:
        return self.register(memory, False, registration)

    cdef void deregister(self, Registration* registration) noexcept nogil:
        pass

    cdef void flush(self, Gil* gil) noexcept nogil:
        pass

    cdef bint submit(self, Copy* copy) noexcept nogil:
        return False

    cdef bint has_work(self) noexcept nogil:
        return False

    cdef Copy* poll(self, Gil* gil) noexcept nogil:
        return NULL

    cdef void cancel(self, Copy* copy) noexcept nogil:
        pass

    cdef void tick(self) noexcept nogil:
        pass


cdef RemoteMemory NO_MEMORY = RemoteMemory()


cdef class Stream:
    def __cinit__(self):
        self.fd = -1
        self.memory = NO_MEMORY

    cdef size_t write(self, iovec* pieces, int count) noexcept nogil:
        return 0

    cdef size_t room(self) noexcept nogil:
        return 0

    cdef size_t peek(self, char** data) noexcept nogil:
        return 0

    cdef void consume(self, size_t count) noexcept nogil:
        pass

    cdef size_t read(self, iovec* pieces, int count) noexcept nogil:
        cdef size_t total = 0, filled = 0, size
        cdef char* data
        while count and (size := min(self.peek(&data), pieces.iov_len - filled)):
            memcpy(<char*>pieces.iov_base + filled, data, size)
            self.consume(size)
            total, filled = total + size, filled + size
            if filled == pieces.iov_len:
                pieces, count, filled = pieces + 1, count - 1, 0
        return total

    cdef int arm(self, bint writing) noexcept nogil:
        return 0

    cdef void progress(self, bint woken) noexcept nogil:
        pass

    cdef void tick(self, double now) noexcept nogil:
        pass

    cdef uint64_t undelivered(self) noexcept nogil:
        return 0

    cdef bint shutdown(self) noexcept nogil:
        return self.undelivered() == 0

    cdef void disconnect(self) noexcept nogil:
        """Ends it at once. May be repeated."""

    def serve(self):
        """Its chores in Python: once a session has it, and then whenever it `needs_service`."""

    def stats(self):
        return {}

    def close(self):
        """Also frees what takes Python to free. A stream that a session has is closed last."""
        self.disconnect()
        self.memory, self.on_change = NO_MEMORY, None
