from libc.stdint cimport uint32_t, uint64_t


cdef extern from "<sys/epoll.h>" nogil:
    enum:
        EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL, EPOLLIN, EPOLLET
    union epoll_data:
        int fd
        uint64_t u64
    struct epoll_event:
        uint32_t events
        epoll_data data
    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int action, int fd, epoll_event* event)
    int epoll_wait(int epoll, epoll_event* events, int room, int timeout)

cdef enum:
    BATCH = 64


cdef inline int control(int epoll, int action, int fd, uint32_t events,
                        uint64_t data) noexcept nogil:
    cdef epoll_event event
    event.events, event.data.u64 = events, data
    return epoll_ctl(epoll, action, fd, &event)
