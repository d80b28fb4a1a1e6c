"""Many channels behind one descriptor, for the service thread or an event loop to watch."""

from cpython.exc cimport PyErr_SetFromErrno
from posix.unistd cimport close

from ferrule._runtime.epoll cimport (
    BATCH, EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLIN, control,
    epoll_create1, epoll_event, epoll_wait,
)


cdef class Poller(Watcher):
    def __cinit__(self):
        self.fd = -1
        self.channels, self.ready = {}, {}
        self.bell = Bell()
        if self.bell.fd >= 0:
            self.fd = epoll_create1(EPOLL_CLOEXEC)
        if self.fd < 0 or control(self.fd, EPOLL_CTL_ADD, self.bell.fd, EPOLLIN):
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        close(self.fd)

    def close(self):
        close(self.fd)
        self.fd = -1
        self.bell.close()

    cdef int ring(self) except -1:
        if not self.ringing:
            self.ringing = True
            self.bell.ring()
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
        """Gives one turn to each channel that is ready. A second would read past a message whose
        task has yet to resume, and so into memory of ours instead of the task's next buffer.
        """
        cdef epoll_event events[BATCH]
        cdef int index
        cdef dict due = {}  # with whether its descriptor is ready
        self.dispatches += 1
        for index in range(epoll_wait(self.fd, events, BATCH, 0)):
            if events[index].data.fd == self.bell.fd:
                self.bell.hush()
                self.ringing = False
            elif (channel := self.channels.get(events[index].data.fd)) is not None:
                due[channel] = True
        for channel in self.ready:
            due.setdefault(channel, False)
        for channel, woken in due.items():
            if self.ready.pop(channel, self) is None or (<Channel>channel).link.fd in self.channels:
                self.serve(channel, woken)
        return 0
