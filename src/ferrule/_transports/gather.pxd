cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass

from libc.string cimport memcpy
from posix.uio cimport iovec


cdef struct Gather:
    pthread_mutex_t lock
    int fd
    char* data
    Py_ssize_t size
    bint fresh  # its owner has sent from it since the last tick
    bint listed
    Gather* next


cdef void open_gather(Gather* gather, int fd) noexcept
cdef bint add_to(Gather* gather, iovec* pieces, int count, Py_ssize_t size) noexcept
cdef bint push(Gather* gather) noexcept
cdef void push_all() noexcept
cdef void close_gather(Gather* gather) noexcept


cdef inline void join(char* into, iovec* pieces, int count) noexcept nogil:
    cdef int index
    for index in range(count):
        if pieces[index].iov_len:  # an empty buffer may have no address
            memcpy(into, pieces[index].iov_base, pieces[index].iov_len)
            into += pieces[index].iov_len
