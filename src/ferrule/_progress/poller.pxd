from ferrule._progress.channel cimport Channel, Watcher
from ferrule._runtime.bell cimport Bell


cdef class Poller(Watcher):
    cdef readonly int fd
    cdef Bell bell
    cdef bint ringing
    cdef dict channels  # by descriptor, for those in the epoll set
    cdef dict ready
    cdef unsigned long dispatches
    cdef object __weakref__

    cdef int ring(self) except -1
    cdef int serve(self, Channel channel, bint woken) except -1
    cdef int serve_all(self) except -1
