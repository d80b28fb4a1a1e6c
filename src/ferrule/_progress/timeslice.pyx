"""How long a task may keep its event loop. The tasks that are ready divide each turn among them.

A task takes a ticket as it joins the loop's queue. When it resumes, the later tickets are those of
the tasks behind it. Nothing is handed back, so a task that never resumes upsets no count.
"""

from ferrule._base.native cimport monotonic
from ferrule._base.system cimport POLLIN, is_ready


cdef extern from * nogil:
    """
    static __thread struct Slice {
        double end, next_look;
        unsigned calls_until_look, tickets, behind;
        int epoll;
        void *found_empty;
    } slice = {.epoll = -1};
    """
    struct Slice:
        double end
        double next_look  # at the loop's connections
        unsigned calls_until_look  # at the clock
        unsigned tickets
        unsigned behind
        int epoll
        void* found_empty  # a channel; it is only compared
    Slice current "slice"  # of the task that is running on this thread

cdef double TURN = 500e-6
cdef double MIN_SLICE = 10e-6  # or switching between tasks would take most of the time
cdef double LOOK_INTERVAL = 10e-6
cdef unsigned CALLS_BETWEEN_LOOKS = 8


cdef unsigned take_ticket() noexcept:
    current.tickets += 1
    return current.tickets


cdef void begin_slice(unsigned ticket) noexcept:
    current.behind, current.found_empty = current.tickets - ticket, NULL
    current.end = monotonic() + max(TURN / (1.0 + current.behind), MIN_SLICE)


cdef void note_loop(int epoll) noexcept:
    """It is only ever polled, so one that has closed since does no harm."""
    current.epoll = epoll


cdef double slice_end() noexcept:
    return current.end


cdef bint slice_left() noexcept:
    if current.calls_until_look:
        current.calls_until_look -= 1
        return True
    if monotonic() >= current.end:
        return False
    current.calls_until_look = CALLS_BETWEEN_LOOKS
    return True


cdef void expect_others() noexcept:
    """Tasks are taking turns, so a poll in this slice would only be cut short."""
    current.behind = max(current.behind, 1)


cdef bint leave_to_loop(void* channel) noexcept:
    """After a look has found nothing. If other tasks wait, this one parks without another."""
    current.found_empty = channel if current.behind else NULL
    return current.behind


cdef bint is_left_to_loop(void* channel) noexcept:
    """True once, for the wait that follows."""
    cdef bint left = current.found_empty == channel
    current.found_empty = NULL
    return left


cdef bint loop_wanted(double now) noexcept nogil:
    """Whether polling would hold up another task, or input that one is waiting for."""
    if now >= current.next_look and not current.behind:
        current.next_look = now + LOOK_INTERVAL
        current.behind = is_ready(current.epoll, POLLIN)
    return current.behind
