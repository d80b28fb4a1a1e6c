from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from ferrule._base.stages cimport Stage

cdef enum:
    MAX_DIMENSIONS = 64
    MAX_PIECES = 1024  # that one system call takes

cdef struct Dimension:
    Py_ssize_t length
    Py_ssize_t stride

cdef struct Layout:  # of strided memory
    Py_ssize_t run  # bytes that lie together
    int count
    Dimension* dimensions  # innermost first; at least one

cdef struct Segment:
    char* start
    uint64_t end  # the offset, among all the segments, that follows its last byte
    Layout* layout  # NULL if it is contiguous
    uint64_t skip  # bytes of the layout that come before it

cdef struct Segments:  # all zeros is an empty one; it may not be moved
    Segment* items
    size_t count
    size_t capacity
    uint64_t size
    bint strided  # whether any is, or it is staged: no transport may then copy it by itself
    Stage* stage  # NULL unless it is staged
    Segment only  # spares the commonest case an allocation


cdef bint add_segment(Segments* segments, char* start, uint64_t size) noexcept nogil
cdef bint add_strided(Segments* segments, char* start, uint64_t size, Layout* layout,
                      uint64_t skip) noexcept nogil
cdef bint add_range(Segments* segments, Segments* source, uint64_t offset,
                    uint64_t size) noexcept nogil
cdef bint add_ring(Segments* segments, Stage* stage, char* ring, uint64_t size) noexcept nogil
cdef void clear_segments(Segments* segments) noexcept nogil
cdef size_t find_segment(Segments* segments, uint64_t offset) noexcept nogil
cdef uint64_t unstrided_size(Segments* segments, uint64_t offset, uint64_t most) noexcept nogil
cdef int gather(Segments* segments, uint64_t offset, uint64_t* size, iovec* pieces,
                int room) noexcept nogil
cdef bint is_in_file(char* byte) noexcept nogil
cdef bint is_mapped(Segments* segments, uint64_t offset, uint64_t size) noexcept nogil
cdef void copy_out(Segments* segments, uint64_t offset, char* into, uint64_t size) noexcept nogil
cdef void copy_in(Segments* segments, uint64_t offset, char* data, uint64_t size) noexcept nogil


cdef inline uint64_t segment_offset(Segments* segments, size_t index) noexcept nogil:
    return segments.items[index - 1].end if index else 0


cdef inline uint64_t segment_size(Segments* segments, size_t index) noexcept nogil:
    return segments.items[index].end - segment_offset(segments, index)
