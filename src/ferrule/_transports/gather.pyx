"""Small TCP writes that wait for company, and the thread that sends them if none comes.

That thread never takes the GIL, so a message leaves on time even if its sender goes off to
compute. Locks are taken in the order: the list's, then a gather's.
"""

from libc.errno cimport errno
from libc.stdlib cimport free, malloc
from libc.string cimport memmove
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ferrule._base.system cimport MSG_DONTWAIT, MSG_NOSIGNAL, is_passing, send


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_cond_t:
        pass
    ctypedef unsigned long pthread_t
    int pthread_mutex_init(pthread_mutex_t* mutex, void* attributes)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)
    int pthread_cond_init(pthread_cond_t* condition, void* attributes)
    int pthread_cond_signal(pthread_cond_t* condition)
    int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex)
    int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, int clock,
                               timespec* until)
    int pthread_create(pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil,
                       void* argument)
    int pthread_setname_np(pthread_t thread, const char* name)
    int pthread_sigmask(int how, sigset_t* new, sigset_t* old)
    int pthread_atfork(void* before, void* parent, void (*child)() noexcept nogil)

cdef extern from *:
    """
    #include <sys/syscall.h>
    #include <unistd.h>
    /* Since Linux 6.12 a short slice lets a waking thread go ahead of one that is computing. */
    static void ask_for_short_slice(void) {
        struct { uint32_t size, policy; uint64_t flags; int32_t nice; uint32_t priority;
                 uint64_t runtime, deadline, period; } attributes = {0};
        if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0) {
            attributes.runtime = 100000;
            syscall(SYS_sched_setattr, 0, &attributes, 0);
        }
    }
    """
    void ask_for_short_slice() nogil

cdef enum:
    CAPACITY = 63 << 10  # one packet, as the kernel passes them to a card
    TICK = 200_000  # nanoseconds; what was gathered leaves within two
    SLOWEST_TICK = 20_000_000  # while every socket on the list is full

cdef pthread_mutex_t list_lock
cdef pthread_cond_t listed
cdef Gather* first
cdef bint running
cdef long tick


cdef void reset() noexcept nogil:
    global first, running
    pthread_mutex_init(&list_lock, NULL)
    pthread_cond_init(&listed, NULL)
    first, running = NULL, False


reset()
pthread_atfork(NULL, NULL, reset)


cdef void send_locked(Gather* gather) noexcept nogil:
    cdef Py_ssize_t sent
    if gather.size == 0:
        return
    sent = send(gather.fd, gather.data, gather.size, MSG_DONTWAIT | MSG_NOSIGNAL)
    if sent < 0:
        sent = 0 if is_passing(errno) else gather.size  # a dead socket is the reader's to report
    gather.size -= sent
    memmove(gather.data, gather.data + sent, gather.size)


cdef bint visit(bint spare_fresh) noexcept nogil:
    """With the list's lock. Returns whether any socket was not stuck."""
    cdef Gather** link = &first
    cdef Gather* gather
    cdef Py_ssize_t before
    cdef bint lively = False
    while link[0] != NULL:
        gather = link[0]
        pthread_mutex_lock(&gather.lock)
        before = gather.size
        if not (spare_fresh and gather.fresh):
            send_locked(gather)
        lively |= gather.fresh or gather.size < before
        gather.fresh = False
        gather.listed = gather.size > 0
        if gather.listed:
            link = &gather.next
        else:
            link[0] = gather.next
        pthread_mutex_unlock(&gather.lock)
    return lively


cdef void* run(void* _unused) noexcept nogil:
    global tick
    cdef timespec until
    ask_for_short_slice()
    pthread_mutex_lock(&list_lock)
    while True:
        while first == NULL:
            pthread_cond_wait(&listed, &list_lock)
        clock_gettime(CLOCK_MONOTONIC, &until)
        until.tv_nsec += tick
        until.tv_sec += until.tv_nsec // 1_000_000_000
        until.tv_nsec %= 1_000_000_000
        if pthread_cond_clockwait(&listed, &list_lock, CLOCK_MONOTONIC, &until):
            tick = TICK if visit(True) else min(2 * tick, SLOWEST_TICK)


cdef bint start() noexcept:
    global running
    cdef pthread_t thread
    cdef sigset_t everything, before
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &before)
    running = pthread_create(&thread, NULL, run, NULL) == 0
    pthread_sigmask(SIG_SETMASK, &before, NULL)
    if running:
        pthread_setname_np(thread, "ferrule-gather")
    return running


cdef void open_gather(Gather* gather, int fd) noexcept:
    pthread_mutex_init(&gather.lock, NULL)
    gather.fd = fd


cdef bint add_to(Gather* gather, iovec* pieces, int count, Py_ssize_t size) noexcept:
    """Takes all of it or, if the socket is full or gathering impossible, none."""
    global first, tick
    cdef bint fits, was_listed
    if gather.data == NULL:
        if not running and not start():
            return False
        gather.data = <char*>malloc(CAPACITY)
        if gather.data == NULL:
            return False
    pthread_mutex_lock(&gather.lock)
    if gather.size + size > CAPACITY:
        send_locked(gather)
        gather.fresh = gather.size == 0
    fits = gather.size + size <= CAPACITY
    if fits:
        join(gather.data + gather.size, pieces, count)
        gather.size += size
    was_listed = gather.listed
    pthread_mutex_unlock(&gather.lock)
    if not was_listed or tick > TICK:
        pthread_mutex_lock(&list_lock)
        if first == NULL or tick > TICK:
            tick = TICK
            pthread_cond_signal(&listed)
        if not gather.listed:
            gather.listed, gather.next, first = True, first, gather
        pthread_mutex_unlock(&list_lock)
    return fits


cdef bint push(Gather* gather) noexcept:
    """Returns whether nothing is left."""
    cdef bint empty
    if gather.data == NULL:
        return True
    pthread_mutex_lock(&gather.lock)
    send_locked(gather)
    empty = gather.size == 0
    pthread_mutex_unlock(&gather.lock)
    return empty


cdef void push_all() noexcept:
    """For a caller that is about to wait, perhaps for the answer to what was gathered."""
    if first != NULL and tick == TICK:
        pthread_mutex_lock(&list_lock)
        visit(False)
        pthread_mutex_unlock(&list_lock)


cdef void close_gather(Gather* gather) noexcept:
    """Frees its memory. It may be added to again."""
    cdef Gather** link = &first
    if gather.data == NULL:
        return
    pthread_mutex_lock(&list_lock)
    while link[0] != NULL and link[0] != gather:
        link = &link[0].next
    if link[0] != NULL:
        link[0] = gather.next
    pthread_mutex_unlock(&list_lock)
    send_locked(gather)
    free(gather.data)
    gather.data, gather.size, gather.listed = NULL, 0, False
