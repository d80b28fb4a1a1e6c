"""Pieces of memory, read or written as one run of bytes. Nothing here owns the memory."""

from libc.errno cimport EFAULT, errno
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy
from posix.mman cimport madvise
from posix.unistd cimport _SC_PAGESIZE, sysconf

cdef enum:
    MADV_POPULATE_READ = 22  # since Linux 5.14


cdef bint add_segment(Segments* segments, char* start, uint64_t size) noexcept nogil:
    """Joins it to the last if they are neighbours. Returns false if there is no memory."""
    cdef Segment* last
    if segments.count:
        last = &segments.items[segments.count - 1]
        if not last.layout and <uint64_t>last.start + segment_size(
            segments, segments.count - 1
        ) == <uint64_t>start:
            last.end = segments.size = segments.size + size
            return True
    return add_strided(segments, start, size, NULL, 0)


cdef bint add_strided(Segments* segments, char* start, uint64_t size, Layout* layout,
                      uint64_t skip) noexcept nogil:
    if size == 0:
        return True
    if segments.count == segments.capacity and not grow(segments):
        return False
    segments.size += size
    segments.items[segments.count] = Segment(start, segments.size, layout, skip)
    segments.count += 1
    segments.strided |= layout != NULL
    return True


cdef bint grow(Segments* segments) noexcept nogil:
    cdef Segment* old = segments.items if segments.capacity > 1 else NULL
    cdef Segment* items
    if segments.capacity == 0:
        segments.items, segments.capacity = &segments.only, 1
        return True
    items = <Segment*>realloc(old, 4 * segments.capacity * sizeof(Segment))
    if items == NULL:
        return False
    if old == NULL:
        items[0] = segments.only
    segments.items, segments.capacity = items, 4 * segments.capacity
    return True


cdef bint add_range(Segments* segments, Segments* source, uint64_t offset,
                    uint64_t size) noexcept nogil:
    """Adds a range that lies within `source`."""
    cdef size_t index = find_segment(source, offset) if size else 0
    cdef uint64_t within, step
    cdef Segment* item
    while size:
        item, within = &source.items[index], offset - segment_offset(source, index)
        step = min(size, item.end - offset)
        if item.layout:
            if not add_strided(segments, item.start, step, item.layout, item.skip + within):
                return False
        elif not add_segment(segments, item.start + within, step):
            return False
        offset, size, index = offset + step, size - step, index + 1
    return True


cdef bint add_ring(Segments* segments, Stage* stage, char* ring, uint64_t size) noexcept nogil:
    """Makes empty segments go round the ring until they have `size` bytes."""
    while segments.size < size:
        if not add_strided(segments, ring, min(stage.capacity, size - segments.size), NULL, 0):
            return False
    segments.stage, segments.strided = stage, True
    return True


cdef void clear_segments(Segments* segments) noexcept nogil:
    if segments.capacity > 1:
        free(segments.items)
    segments.items = NULL
    segments.count = segments.capacity = segments.size = 0
    segments.stage, segments.strided = NULL, False


cdef size_t find_segment(Segments* segments, uint64_t offset) noexcept nogil:
    """The index of the one that holds this byte."""
    cdef size_t low = 0, high = segments.count - 1, middle
    while low < high:
        middle = (low + high) // 2
        if segments.items[middle].end > offset:
            high = middle
        else:
            low = middle + 1
    return low


cdef uint64_t unstrided_size(Segments* segments, uint64_t offset, uint64_t most) noexcept nogil:
    """How many of the next `most` bytes come before any that are strided."""
    cdef size_t index
    cdef uint64_t reached = offset
    if not segments.strided:
        return most
    index = find_segment(segments, offset)
    while reached - offset < most and not segments.items[index].layout:
        reached, index = segments.items[index].end, index + 1
    return min(most, reached - offset)


cdef int gather(Segments* segments, uint64_t offset, uint64_t* size, iovec* pieces,
                int room) noexcept nogil:
    """Lists `size` bytes for a system call, and returns the count of pieces.

    It stops at strided memory or when out of room, and lowers `size` to what it has listed.
    """
    cdef uint64_t left = size[0], step
    cdef size_t index = find_segment(segments, offset) if left else 0
    cdef int count = 0
    cdef Segment* item
    while left and count < room and not segments.items[index].layout:
        item = &segments.items[index]
        step = min(left, item.end - offset)
        pieces[count] = iovec(item.start + (offset - segment_offset(segments, index)), step)
        offset, left, index, count = offset + step, left - step, index + 1, count + 1
    size[0] -= left
    return count


cdef bint is_in_file(char* byte) noexcept nogil:
    """False if it maps a place past the end of a file, so that touching it would kill us."""
    cdef char* page = byte - <size_t>byte % sysconf(_SC_PAGESIZE)
    return madvise(page, 1, MADV_POPULATE_READ) == 0 or errno != EFAULT


cdef bint is_mapped(Segments* segments, uint64_t offset, uint64_t size) noexcept nogil:
    """False if a piece ends past the end of a file that it maps. It stops at strided memory."""
    cdef uint64_t step = size
    cdef iovec piece
    while gather(segments, offset, &step, &piece, 1):
        if not is_in_file(<char*>piece.iov_base + step - 1):
            return False
        offset, size = offset + step, size - step
        step = size
    return True


cdef void copy_out(Segments* segments, uint64_t offset, char* into, uint64_t size) noexcept nogil:
    copy(segments, offset, into, size, False)


cdef void copy_in(Segments* segments, uint64_t offset, char* data, uint64_t size) noexcept nogil:
    copy(segments, offset, data, size, True)


cdef void copy(Segments* segments, uint64_t offset, char* flat, uint64_t size,
               bint inward) noexcept nogil:
    cdef size_t index = find_segment(segments, offset) if size else 0
    cdef uint64_t within, step
    cdef Segment* item
    while size:
        item, within = &segments.items[index], offset - segment_offset(segments, index)
        step = min(size, item.end - offset)
        if item.layout:
            copy_strided(item.start, item.layout, item.skip + within, flat, step, inward)
        else:
            copy_run(item.start + within, flat, step, inward)
        offset, flat, size, index = offset + step, flat + step, size - step, index + 1


cdef inline void copy_run(char* place, char* flat, size_t size, bint inward) noexcept nogil:
    if inward:
        memcpy(place, flat, size)
    else:
        memcpy(flat, place, size)


cdef void copy_strided(char* start, Layout* layout, uint64_t offset, char* flat, uint64_t size,
                       bint inward) noexcept nogil:
    """Takes a row of the innermost dimension at a time."""
    cdef Dimension inner = layout.dimensions[0]
    cdef uint64_t run = layout.run, number, within, count, step
    cdef char* place
    cdef int axis
    while size:
        number, within, place = offset // run, offset % run, start
        count = min(inner.length - number % inner.length, size // run)
        for axis in range(layout.count):
            place += <Py_ssize_t>(number % layout.dimensions[axis].length) * (
                layout.dimensions[axis].stride
            )
            number //= layout.dimensions[axis].length
        if within or count == 0:
            step = min(size, run - within)
            copy_run(place + within, flat, step, inward)
        else:
            step = count * run
            # With a constant size, the compiler makes each copy one instruction.
            if run == 2:
                copy_row(place, inner.stride, flat, 2, count, inward)
            elif run == 4:
                copy_row(place, inner.stride, flat, 4, count, inward)
            elif run == 8:
                copy_row(place, inner.stride, flat, 8, count, inward)
            else:
                copy_row(place, inner.stride, flat, run, count, inward)
        offset, flat, size = offset + step, flat + step, size - step


cdef inline void copy_row(char* place, Py_ssize_t stride, char* flat, size_t run,
                          Py_ssize_t count, bint inward) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        copy_run(place + index * stride, flat + index * run, run, inward)
