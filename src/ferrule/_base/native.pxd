from libc.stdint cimport int64_t, uint64_t


cdef extern from "native.h" nogil:
    uint64_t load_acquire(uint64_t* word)
    void store_release(uint64_t* word, uint64_t value)
    uint64_t exchange(uint64_t* word, uint64_t value)
    bint compare_and_swap(uint64_t* word, uint64_t old, uint64_t value)
    uint64_t add_atomically(uint64_t* word, int64_t step)  # returns the sum
    void full_fence()
    void prefetch_for_write(void* line)
    void cpu_relax()
    void set_errno(int error)
    double monotonic()
