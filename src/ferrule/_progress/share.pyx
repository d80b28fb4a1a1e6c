"""How long a task may keep its event loop. The tasks that are ready divide each turn among them.

A task takes a ticket as it joins the loop's queue. When it resumes, the later tickets are those of
the tasks behind it. Nothing is handed back, so a task that never resumes upsets no count.
"""

from ferrule._base.native cimport monotonic
from ferrule._base.system cimport POLLIN, is_ready


cdef extern from *:
    """
    static __thread struct Share {
        double end, next_look;
        unsigned calls_until_look, tickets, behind;
        int driver;
    } share = {.driver = -1};
    """
    struct Share:
        double end
        double next_look  # at the driver
        unsigned calls_until_look  # at the clock
        unsigned tickets
        unsigned behind
        int driver
    Share share  # of the task that is running on this thread

cdef double TURN = 500e-6
cdef double LEAST_SHARE = 10e-6  # or switching between tasks would take most of the time
cdef double LOOK_INTERVAL = 10e-6
cdef unsigned CALLS_BETWEEN_LOOKS = 8

cdef unsigned shares_begun = 0  # on any loop


cdef unsigned take_ticket() noexcept:
    share.tickets += 1
    return share.tickets


cdef void begin_share(unsigned ticket) noexcept:
    global shares_begun
    shares_begun += 1
    share.behind = share.tickets - ticket
    share.end = monotonic() + max(TURN / (1.0 + share.behind), LEAST_SHARE)


cdef unsigned count_shares() noexcept:
    return shares_begun


cdef void note_driver(int fd) noexcept:
    """It is only ever polled, so one that has closed since does no harm."""
    share.driver = fd


cdef double share_end() noexcept:
    return share.end


cdef bint share_left() noexcept:
    if share.calls_until_look:
        share.calls_until_look -= 1
        return True
    if monotonic() >= share.end:
        return False
    share.calls_until_look = CALLS_BETWEEN_LOOKS
    return True


cdef bint others_ready() noexcept:
    return share.behind


cdef bint loop_wanted(double now) noexcept:
    """Whether polling would hold up another task, or input that one is waiting for."""
    if now >= share.next_look and not share.behind:
        share.next_look = now + LOOK_INTERVAL
        share.behind = is_ready(share.driver, POLLIN)
    return share.behind
