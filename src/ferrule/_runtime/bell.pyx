"""A descriptor by which one thread wakes another.

A thread that is woken by the holder of the GIL can only go back to sleep on the GIL. So the service
thread may postpone a ring until its turn is over and it has let go of the GIL.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from posix cimport unistd


cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned value, int flags)

cdef extern from * nogil:
    """
    enum { MAX_POSTPONED = 16 };
    static __thread void *postponed[MAX_POSTPONED];
    static __thread int postponed_count, is_service_thread;
    #define add_atomically(word, step) __atomic_add_fetch(word, step, __ATOMIC_ACQ_REL)
    """
    enum: MAX_POSTPONED
    void* postponed[MAX_POSTPONED]
    int postponed_count
    bint is_service_thread
    int add_atomically(int* word, int step)


@cython.final
@cython.no_gc
cdef class Bell:
    """Its `fd` is -1, and errno says why, if no descriptor could be had."""

    def __cinit__(self):
        self.fd = -1
        self.shared = <Shared*>malloc(sizeof(Shared))
        if self.shared == NULL:
            raise MemoryError
        self.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        self.shared[0] = Shared(self.fd, 1)

    def __dealloc__(self):
        if self.shared != NULL:
            let_go(self.shared)

    cdef void ring(self) noexcept nogil:
        sound(self.fd)

    cdef void ring_after_turn(self) noexcept:
        """Any other thread than the service thread rings at once."""
        global postponed_count
        if not is_service_thread or postponed_count == MAX_POSTPONED or self.shared == NULL:
            sound(self.fd)
            return
        add_atomically(&self.shared.users, 1)  # its owner may have gone by then
        postponed[postponed_count] = self.shared
        postponed_count += 1

    cdef void hush(self) noexcept:
        cdef uint64_t rings
        unistd.read(self.fd, &rings, sizeof(rings))

    cpdef close(self):
        if self.shared != NULL:
            let_go(self.shared)
        self.shared, self.fd = NULL, -1


cdef void sound(int fd) noexcept nogil:
    cdef uint64_t one = 1
    unistd.write(fd, &one, sizeof(one))


cdef void let_go(Shared* shared) noexcept nogil:
    if add_atomically(&shared.users, -1) == 0:
        unistd.close(shared.fd)
        free(shared)


cdef bint on_service_thread() noexcept:
    return is_service_thread


cdef void ring_postponed() noexcept nogil:
    """For the service thread alone, before each of its sleeps."""
    global postponed_count, is_service_thread
    cdef Shared* shared
    is_service_thread = True
    while postponed_count:
        postponed_count -= 1
        shared = <Shared*>postponed[postponed_count]
        sound(shared.fd)
        let_go(shared)
