cdef struct Descriptor:
    int fd  # -1 once closed
    unsigned generation


cdef unsigned generation  # of this process: one more than that of the process that forked it

cdef Descriptor own_descriptor(int fd) noexcept nogil
cdef void close_descriptor(Descriptor* descriptor) noexcept nogil
