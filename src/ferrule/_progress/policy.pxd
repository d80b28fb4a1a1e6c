cdef struct SpinPolicy:  # all zeros is a new one
    int misses, skips
    double stretch  # what the last sleep would justify, if that is more than `spin`
    double gave_up_on  # when the wait that is asleep began, or 0
    int late_hits  # since a sleep was last timed
    double yield_after  # of polling in vain
    double crowded_until
    int since_long_yield  # counts down


cdef double spin_time(SpinPolicy* policy, double spin) noexcept nogil
cdef void note_hit(SpinPolicy* policy, double spin, double seconds) noexcept nogil
cdef void note_giving_up(SpinPolicy* policy, double spin, double idle_since,
                         double now) noexcept nogil
cdef void note_woken(SpinPolicy* policy, double spin, double now) noexcept nogil
cdef bint should_yield(SpinPolicy* policy, double idle_since, double last_yield,
                       double now) noexcept nogil
cdef void note_yield(SpinPolicy* policy, double left, double now) noexcept nogil
