cdef extern from "copying.h" nogil:
    void copy_to_peer(char* into, const char* data, size_t size)
    void copy_from_peer(char* into, const char* data, size_t size)
    void copy_past_cache(char* into, const char* data, size_t size)
    bint seems_to_overlap(const char* into, const char* data)
