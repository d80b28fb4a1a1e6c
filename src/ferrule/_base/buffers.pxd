from libc.stdint cimport uint64_t


cdef uint64_t check_tag(tag) except? 0
cdef int hold_readable(data, Py_buffer* view) except -1
cdef int hold_contiguous(data, Py_buffer* view, bint writable) except -1
