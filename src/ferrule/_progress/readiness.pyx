"""A selector's list of ready items, and how its descriptor is kept in step with that list."""

from libc.stdint cimport uint64_t
from posix.unistd cimport read

from ferrule._base.completion cimport ASLEEP, wake
from ferrule._base.lists cimport append, first, is_linked, unlink
from ferrule._base.native cimport exchange, load_acquire
from ferrule._base.threads cimport lock, unlock


cdef void set_ready(Interest* interest, bint ready) noexcept nogil:
    cdef Watcher* watcher = interest.watcher
    cdef bint changes
    lock(&watcher.waker.mutex)
    ready = ready and interest.item != NULL
    changes = ready != is_linked(&interest.in_ready)
    if changes and ready:
        append(&watcher.waker.ready, &interest.in_ready, interest.item)
    elif changes:
        unlink(&interest.in_ready)
    unlock(&watcher.waker.mutex)
    if changes and ready:
        wake(&watcher.waker)
    elif changes:
        clear_descriptor(watcher)


cdef bint has_news(Watcher* watcher, bint counts_ready) noexcept nogil:
    cdef bint found
    lock(&watcher.waker.mutex)
    found = first(&watcher.due) != NULL or (counts_ready and first(&watcher.waker.ready) != NULL)
    unlock(&watcher.waker.mutex)
    return found


cdef void rest(Watcher* watcher, bint counts_ready) noexcept nogil:
    """From now on news makes the descriptor readable, and so does any that has come already."""
    exchange(&watcher.waker.state, ASLEEP)
    if has_news(watcher, counts_ready):
        wake(&watcher.waker)


cdef void clear_descriptor(Watcher* watcher) noexcept nogil:
    """After an item has left the list. It costs a system call, so only if somebody can tell."""
    cdef uint64_t wake_ups
    if load_acquire(&watcher.is_polled) and not has_news(watcher, True):
        read(watcher.waker.event.fd, &wake_ups, sizeof(wake_ups))
        rest(watcher, True)
