"""Many channels behind one descriptor, for the service thread or an event loop to watch."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint32_t, uint64_t
from posix.unistd cimport close, read, write

from ferrule._protocol.system cimport EFD_CLOEXEC, EFD_NONBLOCK, eventfd


cdef extern from "<sys/epoll.h>" nogil:
    enum:
        EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL, EPOLLIN
    union epoll_data:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data data
    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int action, int fd, epoll_event* event)
    int epoll_wait(int epoll, epoll_event* events, int room, int timeout)

cdef enum:
    BATCH = 64


cdef int control(int epoll, int action, int fd, int events) noexcept:
    cdef epoll_event event
    event.events, event.data.fd = events, fd
    return epoll_ctl(epoll, action, fd, &event)


cdef class Poller(Watcher):
    def __cinit__(self):
        self.channels, self.ready = {}, {}
        self.fd = epoll_create1(EPOLL_CLOEXEC)
        self.bell = -1 if self.fd < 0 else eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if self.bell < 0 or control(self.fd, EPOLL_CTL_ADD, self.bell, EPOLLIN):
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        close(self.fd)
        close(self.bell)

    def close(self):
        close(self.fd)
        close(self.bell)
        self.fd = self.bell = -1

    cdef int ring(self) except -1:
        cdef uint64_t one = 1
        if not self.ringing:
            self.ringing = True
            write(self.bell, &one, sizeof(one))
        return 0

    cdef int update(self, Channel channel, int events) except -1:
        cdef int fd = channel.link.fd
        cdef int action = EPOLL_CTL_MOD if fd in self.channels else EPOLL_CTL_ADD
        if events and control(self.fd, action, fd, events) == 0:
            self.channels[fd] = channel
            return 0
        if events:  # the kernel had no room, so come back and try again
            channel.events = 0
        self.ready[channel] = None
        return self.ring()

    cdef int forget(self, Channel channel) except -1:
        self.ready.pop(channel, None)
        if self.channels.pop(channel.link.fd, None) is not None:
            control(self.fd, EPOLL_CTL_DEL, channel.link.fd, 0)
        return 0

    cdef int serve(self, Channel channel, bint woken) except -1:
        return channel.drive(None, woken)

    cdef int serve_all(self) except -1:
        """Gives one turn to each channel that is ready."""
        cdef epoll_event events[BATCH]
        cdef uint64_t count
        cdef int index
        self.dispatches += 1
        for index in range(epoll_wait(self.fd, events, BATCH, 0)):
            if events[index].data.fd == self.bell:
                read(self.bell, &count, sizeof(count))
                self.ringing = False
                continue
            channel = self.channels.get(events[index].data.fd)
            if channel is not None:
                self.ready.pop(channel, None)
                self.serve(channel, True)
        if self.ready:
            for channel in list(self.ready):
                if self.ready.pop(channel, self) is None:
                    self.serve(channel, False)
        return 0
