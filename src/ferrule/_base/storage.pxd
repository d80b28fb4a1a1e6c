cdef bytearray new_bytearray(Py_ssize_t size)
cdef int free_spares() except -1
cdef int forget_buffers() except -1
cdef void copy(char* into, const char* data, Py_ssize_t size) noexcept
