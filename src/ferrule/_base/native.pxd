from libc.stdint cimport uint64_t


cdef extern from "native.h" nogil:
    uint64_t load_acquire(uint64_t* word)
    void store_release(uint64_t* word, uint64_t value)
    uint64_t exchange(uint64_t* word, uint64_t value)
    bint compare_and_swap(uint64_t* word, uint64_t old, uint64_t value)
    void full_fence()
    void prefetch(void* line, bint for_write)
    void cpu_relax()
    double monotonic()
