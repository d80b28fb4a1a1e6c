from libc.stdint cimport uint64_t


cdef struct Exit:
    uint64_t requested, done
    bint failed, clean, interrupted
    char reason[128]


cdef Exit leaving

cdef int start_background() except -1
