cdef unsigned take_ticket() noexcept
cdef void begin_slice(unsigned ticket) noexcept
cdef void note_loop(int epoll) noexcept
cdef double slice_end() noexcept
cdef bint slice_left() noexcept
cdef void expect_others() noexcept
cdef bint leave_to_loop(void* channel) noexcept
cdef bint is_left_to_loop(void* channel) noexcept
cdef bint loop_wanted(double now) noexcept nogil
