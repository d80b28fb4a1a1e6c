cdef unsigned take_ticket() noexcept
cdef void begin_slice(unsigned ticket) noexcept
cdef void note_loop(int epoll) noexcept
cdef double slice_end() noexcept
cdef bint slice_left() noexcept
cdef bint loop_wanted(double now) noexcept nogil
