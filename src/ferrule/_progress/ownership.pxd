cdef enum Owner:  # who drives a connection
    BACKGROUND
    CALLER  # a thread or task that polls it, or that did a moment ago; nobody sleeps on it
    THREAD  # which is parked on its descriptor
    LOOP  # an event loop or a selector, which has it in its epoll set
    UNCHANGED

cdef enum Move:
    THREAD_POLLS
    TASK_POLLS
    THREAD_PARKS
    TASK_PARKS
    LAST_TASK_RESUMES
    TO_BACKGROUND


cdef Owner owner_after(Move move, Owner owner) noexcept nogil
