# The Linux calls that more than one module makes and Cython does not declare.

from libc.errno cimport EAGAIN, EINTR, ENOBUFS, ENOMEM
from posix.time cimport timespec


cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN, POLLOUT, POLLERR, POLLRDHUP
    struct pollfd:
        int fd
        short events
        short revents
    int poll(pollfd* fds, unsigned long count, int timeout)
    int ppoll(pollfd* fds, unsigned long count, timespec* timeout, void* signals)

cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_DONTWAIT, MSG_NOSIGNAL
    Py_ssize_t send(int fd, const void* data, size_t size, int flags)
    Py_ssize_t recv(int fd, void* into, size_t room, int flags)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_gettid

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)


cdef inline bint is_passing(int error) noexcept nogil:
    """Whether a socket call that failed with this errno may be tried again."""
    return error == EAGAIN or error == EINTR or error == ENOBUFS or error == ENOMEM


cdef inline bint is_ready(int fd, short events) noexcept nogil:
    cdef pollfd entry = pollfd(fd, events, 0)
    return poll(&entry, 1, 0) > 0


cdef inline int thread_id() noexcept nogil:
    """glibc has had a function for this only since 2.30."""
    return syscall(SYS_gettid)
