from libc.stdint cimport uint64_t

from ferrule._base.completion cimport Waker
from ferrule._base.descriptors cimport Descriptor
from ferrule._base.lists cimport List, Node
from ferrule._base.threads cimport Mutex


cdef struct Watcher:  # a thread, a loop, a selector or the background, which sleeps on connections
    Waker waker
    Descriptor epoll  # a thread has none
    List due  # channels with work that their descriptors do not show; under the waker's mutex
    uint64_t references
    uint64_t sleeps_on_one  # a thread's: it waits on a single channel
    # For telling whether a loop is held up.
    Node node
    uint64_t turns, turns_seen
    bint held_up
    # A selector's.
    uint64_t is_polled  # the application has its descriptor
    Node closed  # among the ready

cdef struct Agenda:  # what other threads leave for the background thread
    Mutex mutex  # taken after a channel's
    unsigned generation
    Watcher* watcher
    Descriptor timer
    double timer_at  # 0 if it is not set
    List new, scheduled  # channels
    List loops
    List for_python  # channels that need the service thread
    Descriptor python_event


cdef Agenda* agenda

cdef Watcher* new_watcher(bint with_epoll) noexcept nogil
cdef Watcher* retain(Watcher* watcher) noexcept nogil
cdef void release(Watcher* watcher) noexcept nogil
cdef void make_due(Watcher* watcher, Node* node, void* channel) noexcept nogil
cdef void cancel_due(Watcher* watcher, Node* node) noexcept nogil
cdef int open_agenda() except -1
cdef void add_loop(Watcher* watcher) noexcept nogil
cdef void schedule(List* into, Node* node, void* channel, double delay) noexcept nogil
cdef void set_timer(double when) noexcept nogil
cdef void ask_python(Node* node, void* channel, bint* flag) noexcept nogil
