cdef void let_others_run(double now) noexcept
cdef int take_breath(double now) except -1
