cdef unsigned take_ticket() noexcept
cdef void begin_share(unsigned ticket) noexcept
cdef unsigned count_shares() noexcept
cdef void note_driver(int fd) noexcept
cdef double share_end() noexcept
cdef bint share_left() noexcept
cdef bint others_ready() noexcept
cdef bint loop_wanted(double now) noexcept
