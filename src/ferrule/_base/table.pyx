"""A hash table from integers to pointers, for code that runs without the GIL."""

from libc.stdlib cimport calloc, free

import os

cdef enum:
    MIN_CAPACITY = 8

cdef uint64_t seed = int.from_bytes(os.urandom(8))  # a peer chooses keys, and must not aim them


cdef inline size_t home_of(Table* table, uint64_t key) noexcept nogil:
    key ^= seed
    key = (key ^ key >> 32) * 0x9E3779B97F4A7C15ULL
    key = (key ^ key >> 29) * 0x9E3779B97F4A7C15ULL
    return (key >> 32) & (table.capacity - 1)


cdef inline size_t find(Table* table, uint64_t key) noexcept nogil:
    """The key's entry, or the empty one where it would go."""
    cdef size_t index = home_of(table, key)
    while table.entries[index].value != NULL and table.entries[index].key != key:
        index = (index + 1) & (table.capacity - 1)
    return index


cdef bint resize(Table* table, size_t capacity) noexcept nogil:
    cdef Table resized = Table(<Entry*>calloc(capacity, sizeof(Entry)), capacity, table.count)
    cdef size_t index
    if resized.entries == NULL:
        return False
    for index in range(table.capacity):
        if table.entries[index].value != NULL:
            resized.entries[find(&resized, table.entries[index].key)] = table.entries[index]
    free(table.entries)
    table[0] = resized
    return True


cdef void* table_search(Table* table, uint64_t key) noexcept nogil:
    return table.entries[find(table, key)].value


cdef bint table_add(Table* table, uint64_t key, void* value) noexcept nogil:
    """The key must be new. Returns false if there is no memory."""
    if 2 * table.count >= table.capacity:
        if not resize(table, max(2 * table.capacity, <size_t>MIN_CAPACITY)):
            return False
    table.entries[find(table, key)] = Entry(key, value)
    table.count += 1
    return True


cdef void table_remove(Table* table, uint64_t key) noexcept nogil:
    cdef size_t mask = table.capacity - 1, hole, index
    if table_get(table, key) == NULL:
        return
    # Later entries move back, since a search stops at the first empty one.
    hole = find(table, key)
    index = (hole + 1) & mask
    while table.entries[index].value != NULL:
        if (index - home_of(table, table.entries[index].key)) & mask >= (index - hole) & mask:
            table.entries[hole] = table.entries[index]
            hole = index
        index = (index + 1) & mask
    table.entries[hole].value = NULL
    table.count -= 1
    if table.capacity > MIN_CAPACITY and 8 * table.count < table.capacity:
        resize(table, table.capacity // 2)


cdef void table_clear(Table* table) noexcept nogil:
    free(table.entries)
    table[0] = Table(NULL, 0, 0)
