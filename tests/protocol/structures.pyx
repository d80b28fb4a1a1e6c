"""Python's way to the hash table and to segments."""

from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from ferrule._base.buffers cimport WRITABLE, Buffers
from ferrule._base.segments cimport (
    Segments, add_range, clear_segments, copy_in, copy_out, gather, unstrided_size,
)
from ferrule._base.table cimport Table, table_add, table_clear, table_get, table_remove


cdef class HashTable:
    cdef Table table

    def __dealloc__(self):
        table_clear(&self.table)

    def __len__(self):
        return self.table.count

    @property
    def capacity(self):
        return self.table.capacity

    def add(self, uint64_t key, size_t value):
        return table_add(&self.table, key, <void*>value)

    def get(self, uint64_t key):
        return <size_t>table_get(&self.table, key) or None

    def remove(self, uint64_t key):
        table_remove(&self.table, key)


cdef class Slice:
    """A range of the bytes of several buffers."""

    cdef Buffers buffers
    cdef Segments segments

    def __init__(self, buffers, offset, size):
        self.buffers = Buffers.__new__(Buffers)
        for buffer in buffers:
            self.buffers.add(buffer, WRITABLE)
        if not add_range(&self.segments, &self.buffers.segments, offset, size):
            raise MemoryError

    def __dealloc__(self):
        clear_segments(&self.segments)

    def read(self, offset, size):
        cdef bytearray data = bytearray(size)
        copy_out(&self.segments, offset, data, size)
        return data

    def write(self, offset, bytes data):
        copy_in(&self.segments, offset, data, len(data))

    def unstrided(self, offset, size):
        return unstrided_size(&self.segments, offset, size)

    def gather(self, offset, uint64_t size):
        cdef iovec pieces[16]
        cdef int count = gather(&self.segments, offset, &size, pieces, 16)
        return size, [(<char*>pieces[n].iov_base)[:pieces[n].iov_len] for n in range(count)]
