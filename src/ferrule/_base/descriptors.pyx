"""The engine's file descriptors, which a forked child closes at once and never again.

Left open, they would hide the parent's death from its peers. Closed later, their numbers might by
then be the application's.
"""

from libc.errno cimport ENOMEM
from libc.stdlib cimport realloc
from libc.string cimport memset
from posix.unistd cimport close

from ferrule._base.native cimport set_errno
from ferrule._base.threads cimport Mutex, lock, unlock


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                       void (*in_child)() noexcept nogil)

cdef Mutex mutex
cdef char* owned = NULL  # a flag for each number
cdef int capacity = 0

generation = 1  # so that a Descriptor of zeros is nobody's


cdef Descriptor own_descriptor(int fd) noexcept nogil:
    """Takes what a system call returned. If the result has no `fd`, errno says why."""
    global owned, capacity
    cdef char* grown
    if fd < 0:
        return Descriptor(-1, generation)
    lock(&mutex)
    if fd >= capacity:
        grown = <char*>realloc(owned, 2 * <size_t>fd + 64)
        if grown != NULL:
            memset(grown + capacity, 0, 2 * <size_t>fd + 64 - capacity)
            owned, capacity = grown, 2 * fd + 64
    if fd < capacity:
        owned[fd] = True
    else:
        close(fd)
        fd = -1
        set_errno(ENOMEM)
    unlock(&mutex)
    return Descriptor(fd, generation)


cdef void close_descriptor(Descriptor* descriptor) noexcept nogil:
    if descriptor.fd >= 0 and descriptor.generation == generation:
        lock(&mutex)
        owned[descriptor.fd] = False
        close(descriptor.fd)
        unlock(&mutex)
    descriptor.fd = -1


cdef void before_fork() noexcept nogil:
    lock(&mutex)


cdef void after_fork_in_parent() noexcept nogil:
    unlock(&mutex)


cdef void after_fork_in_child() noexcept nogil:
    global generation
    cdef int fd
    generation += 1
    for fd in range(capacity):
        if owned[fd]:
            owned[fd] = False
            close(fd)
    unlock(&mutex)


pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)
