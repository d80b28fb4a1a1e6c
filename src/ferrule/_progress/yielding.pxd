cdef void let_others_run(double now, double idle_since) noexcept
cdef int take_breath(double now) except -1
