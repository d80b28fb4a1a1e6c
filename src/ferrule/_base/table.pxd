from libc.stdint cimport uint64_t


cdef struct Entry:
    uint64_t key
    void* value  # NULL in an empty entry

cdef struct Table:  # all zeros is an empty one
    Entry* entries
    size_t capacity
    size_t count


cdef void* table_search(Table* table, uint64_t key) noexcept nogil
cdef bint table_add(Table* table, uint64_t key, void* value) noexcept nogil
cdef void table_remove(Table* table, uint64_t key) noexcept nogil
cdef void table_clear(Table* table) noexcept nogil


cdef inline void* table_get(Table* table, uint64_t key) noexcept nogil:
    return table_search(table, key) if table.count else NULL
