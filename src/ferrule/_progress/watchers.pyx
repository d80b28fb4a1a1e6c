"""Those who sleep on connections, and how to get the attention of each."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport errno
from libc.stdlib cimport calloc, free
from posix.time cimport CLOCK_MONOTONIC, TIMER_ABSTIME, itimerspec
from posix.unistd cimport write

from ferrule._base.completion cimport open_waker, wake
from ferrule._base.descriptors cimport close_descriptor, generation, own_descriptor
from ferrule._base.epoll cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLLET, EPOLLIN, control, epoll_create1,
)
from ferrule._base.lists cimport append, first, init_list, is_linked, unlink
from ferrule._base.native cimport add_atomically, monotonic, set_errno
from ferrule._base.threads cimport lock, unlock


cdef extern from "<sys/timerfd.h>" nogil:
    enum:
        TFD_CLOEXEC, TFD_NONBLOCK
    int timerfd_create(int clock, int flags)
    int timerfd_settime(int fd, int flags, itimerspec* new, itimerspec* old)

agenda = NULL


cdef Watcher* new_watcher(bint with_epoll) noexcept nogil:
    """Returns NULL, with errno, if there are no descriptors. In its epoll set, 0 is no channel."""
    cdef Watcher* watcher = <Watcher*>calloc(1, sizeof(Watcher))
    cdef bint ready
    cdef int error
    if watcher == NULL:
        return NULL
    watcher.references, watcher.epoll.fd = 1, -1
    init_list(&watcher.due)
    open_waker(&watcher.waker)
    ready = watcher.waker.event.fd >= 0
    if ready and with_epoll:
        watcher.epoll = own_descriptor(epoll_create1(EPOLL_CLOEXEC))
        # By its edges, so that it never has to be read.
        ready = watcher.epoll.fd >= 0 and not control(
            watcher.epoll.fd, EPOLL_CTL_ADD, watcher.waker.event.fd, EPOLLIN | EPOLLET, 0
        )
    if ready:
        return watcher
    error = errno
    release(watcher)
    set_errno(error)
    return NULL


cdef Watcher* retain(Watcher* watcher) noexcept nogil:
    add_atomically(&watcher.references, 1)
    return watcher


cdef void release(Watcher* watcher) noexcept nogil:
    if watcher == NULL or add_atomically(&watcher.references, -1):
        return
    if watcher.node.item != NULL and watcher.epoll.generation == generation:
        lock(&agenda.mutex)
        unlink(&watcher.node)
        unlock(&agenda.mutex)
    close_descriptor(&watcher.waker.event)
    close_descriptor(&watcher.epoll)
    free(watcher)


cdef void make_due(Watcher* watcher, Node* node, void* channel) noexcept nogil:
    lock(&watcher.waker.mutex)
    if not is_linked(node):
        append(&watcher.due, node, channel)
    unlock(&watcher.waker.mutex)
    wake(&watcher.waker)


cdef void cancel_due(Watcher* watcher, Node* node) noexcept nogil:
    lock(&watcher.waker.mutex)
    unlink(node)
    unlock(&watcher.waker.mutex)


cdef int open_agenda() except -1:
    """Once in each process. That of a parent is left as the fork found it."""
    global agenda
    cdef Agenda* made = <Agenda*>calloc(1, sizeof(Agenda))
    cdef Waker for_python
    if made == NULL:
        raise MemoryError
    made.generation, made.watcher = generation, new_watcher(True)
    made.timer = own_descriptor(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK))
    open_waker(&for_python)
    made.python_event = for_python.event
    try:
        if made.watcher == NULL or made.python_event.fd < 0 or made.timer.fd < 0 or control(
            made.watcher.epoll.fd, EPOLL_CTL_ADD, made.timer.fd, EPOLLIN | EPOLLET, 0
        ):
            PyErr_SetFromErrno(OSError)
    except OSError:
        release(made.watcher)
        close_descriptor(&made.timer)
        close_descriptor(&made.python_event)
        free(made)
        raise
    init_list(&made.new)
    init_list(&made.scheduled)
    init_list(&made.loops)
    init_list(&made.for_python)
    agenda = made
    return 0


cdef void add_loop(Watcher* watcher) noexcept nogil:
    lock(&agenda.mutex)
    append(&agenda.loops, &watcher.node, watcher)
    unlock(&agenda.mutex)


cdef void schedule(List* into, Node* node, void* channel, double delay) noexcept nogil:
    """A timer of the kernel's, so that setting it does not wake the background thread."""
    lock(&agenda.mutex)
    if not is_linked(node):
        append(into, node, channel)
    set_timer(monotonic() + delay)
    unlock(&agenda.mutex)


cdef void set_timer(double when) noexcept nogil:
    """Under the agenda's mutex. It only ever brings the timer forward."""
    cdef itimerspec setting
    if agenda.timer_at and agenda.timer_at <= when:
        return
    agenda.timer_at = when
    setting.it_interval.tv_sec = setting.it_interval.tv_nsec = 0
    setting.it_value.tv_sec = <long>when
    setting.it_value.tv_nsec = <long>((when - <long>when) * 1e9)
    timerfd_settime(agenda.timer.fd, TIMER_ABSTIME, &setting, NULL)


cdef void ask_python(Node* node, void* channel, bint* flag) noexcept nogil:
    """Sets the flag, if there is one, in the same step."""
    cdef uint64_t one = 1
    lock(&agenda.mutex)
    if flag != NULL:
        flag[0] = True
    if first(&agenda.for_python) == NULL:
        write(agenda.python_event.fd, &one, sizeof(one))
    if not is_linked(node):
        append(&agenda.for_python, node, channel)
    unlock(&agenda.mutex)
