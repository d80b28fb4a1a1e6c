"""How an event loop or a selector drives the connections in its epoll set."""

from libc.stdint cimport uint64_t

from ferrule._base.epoll cimport BATCH
from ferrule._base.lists cimport first, pop
from ferrule._base.threads cimport Gil, lock, take_gil, unlock
from ferrule._progress.channel cimport Channel, channels
from ferrule._progress.ownership cimport LOOP, TO_BACKGROUND
from ferrule._progress.receives cimport make_plans

cdef enum:
    TURNS_MIDWAY = 4  # in a slow loop, the next dispatch is far off


cdef int serve_all(Watcher* watcher, epoll_event* events, int count) except -1:
    """Serves once each channel that has an event or is due."""
    cdef void* due[BATCH]
    cdef int index, due_count = 0
    lock(&watcher.waker.mutex)
    while due_count < BATCH and first(&watcher.due) != NULL:
        due[due_count] = pop(&watcher.due)
        due_count += 1
    unlock(&watcher.waker.mutex)
    for index in range(count):
        if events[index].data.u64:
            serve_one(watcher, <void*>events[index].data.u64, True)
            due_count = remove(due, due_count, <void*>events[index].data.u64)
    for index in range(due_count):
        serve_one(watcher, due[index], False)
    return 0


cdef int remove(void** items, int count, void* item) noexcept:
    """A second turn would read past a message whose task has yet to post its next buffer."""
    cdef int index
    for index in range(count):
        if items[index] == item:
            items[index] = items[count - 1]
            return count - 1
    return count


cdef int serve_one(Watcher* watcher, void* address, bint woken) except -1:
    cdef Channel channel = channels.get(<uint64_t>address)
    cdef Gil gil = Gil(NULL, True)
    cdef bint needs_plan = True
    while channel is not None and needs_plan:
        needs_plan, woken = serve(channel, watcher, woken, &gil), False
        take_gil(&gil)
        channel.reap()
        if needs_plan:
            make_plans(channel)
    return 0


cdef bint serve(Channel channel, Watcher* watcher, bint woken, Gil* gil) noexcept nogil:
    """Returns whether a receive needs a plan."""
    cdef uint64_t moves
    cdef bint needs_plan
    channel.enter(gil)
    if channel.owner == LOOP and channel.watcher == watcher:
        for _ in range(TURNS_MIDWAY):
            moves = channel.session.moves
            channel.session.progress(woken, NULL)
            woken = False
            if channel.session.moves == moves or channel.link.end_turn:
                break
            if not channel.session.is_midway():
                break
        if channel.session.is_serving():
            channel.move(TO_BACKGROUND, NULL)
    elif channel.poller == watcher:  # nobody has come back for it
        channel.unwatch()
    needs_plan = first(&channel.session.inbox.unplanned) != NULL
    channel.leave()
    return needs_plan
