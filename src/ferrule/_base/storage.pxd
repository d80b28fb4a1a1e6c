cdef bytearray new_bytearray(Py_ssize_t size)
cdef char* allocate(size_t size) noexcept nogil
