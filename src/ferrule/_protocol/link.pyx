"""What the parts of a session share: the transport, the send buffer, and where results go."""

cimport cython
from libc.stdio cimport snprintf
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove

from ferrule._base.lists cimport append, init_list
from ferrule._base.segments cimport add_segment, find_segment, segment_offset, segment_size
from ferrule._protocol.frames cimport HEADER_SIZE, Header
from ferrule._protocol.stream cimport BROKEN, FAILED, set_cause


@cython.final
@cython.no_gc
cdef class Link:
    def __init__(self, Stream stream not None):
        self.stream, self.memory = stream, stream.memory
        init_list(&self.finished)

    def __dealloc__(self):
        free(self.data)

    cdef void finish(self, Ticket* ticket, Status status) noexcept nogil:
        ticket.status = status
        append(&self.finished, &ticket.node, ticket)

    cdef bint broken(self, const char* format, uint64_t a=0, uint64_t b=0) noexcept nogil:
        """Says how the peer broke the protocol, which ends the session. Returns false."""
        cdef char text[128]
        snprintf(text, sizeof(text), format, a, b)
        set_cause(&self.fault, BROKEN, text)
        return False

    cdef bint out_of_memory(self) noexcept nogil:
        set_cause(&self.fault, FAILED, "out of memory")
        return False

    cdef char* extend(self, size_t size) noexcept nogil:
        """Room for so many more bytes in the send buffer, or NULL if they are not to be sent."""
        cdef char* grown
        if self.muted or self.fault.kind:
            return NULL
        if self.start + self.size + size > self.capacity:
            if 2 * (self.size + size) > self.capacity:
                grown = <char*>realloc(self.data, 2 * (self.size + size) + 256)
                if grown == NULL:
                    self.out_of_memory()
                    return NULL
                self.data, self.capacity = grown, 2 * (self.size + size) + 256
            memmove(self.data, self.data + self.start, self.size)
            self.start = 0
        self.size += size
        return self.data + self.start + self.size - size

    cdef char* begin_frame(self, uint32_t code, uint64_t word, size_t length) noexcept nogil:
        """Returns the place for its body, or NULL."""
        cdef Header header = Header(code, length, word)
        cdef char* place = self.extend(HEADER_SIZE + length)
        if place == NULL:
            return NULL
        memcpy(place, &header, HEADER_SIZE)
        return place + HEADER_SIZE

    cdef void frame(self, uint32_t code, uint64_t word, uint64_t* arguments=NULL,
                    int count=0) noexcept nogil:
        cdef char* body = self.begin_frame(code, word, 8 * count)
        if body != NULL and count:
            memcpy(body, arguments, 8 * count)

    cdef void frame_with_ranges(self, uint32_t code, uint64_t word, uint64_t* arguments, int count,
                                Segments* memory, uint64_t offset) noexcept nogil:
        """The arguments are followed by the addresses of `memory`, from `offset` on."""
        cdef size_t start = find_segment(memory, offset), index
        cdef uint64_t skip = offset - segment_offset(memory, start)
        cdef Range piece
        cdef char* body = self.begin_frame(
            code, word, 8 * count + (memory.count - start) * sizeof(Range)
        )
        if body == NULL:
            return
        memcpy(body, arguments, 8 * count)
        for index in range(start, memory.count):
            piece.start = <uint64_t>memory.items[index].start + skip
            piece.size, skip = segment_size(memory, index) - skip, 0
            memcpy(body + 8 * count + (index - start) * sizeof(Range), &piece, sizeof(Range))

    cdef bint take_ranges(self, Range* ranges, size_t count, Segments* into) noexcept nogil:
        """The addresses that the peer sent, which are never followed in this process."""
        cdef size_t index
        for index in range(count):
            if ranges[index].start >> 62 or ranges[index].size >> 46:
                return self.broken("it named %lu bytes at an impossible place", ranges[index].size)
            if not add_segment(into, <char*>ranges[index].start, ranges[index].size):
                return self.out_of_memory()
        return True

    cdef void drop(self, size_t size) noexcept nogil:
        """The stream has taken these."""
        self.size -= size
        self.start = self.start + size if self.size else 0
        self.flushed += size
        self.corked = 0

    cdef void trim(self) noexcept nogil:
        if self.size == 0:
            free(self.data)
            self.data, self.capacity = NULL, 0
