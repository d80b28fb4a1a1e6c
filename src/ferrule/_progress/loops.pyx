"""An event loop as the owner of the connections that its tasks wait on, and how a task parks.

The loop watches one descriptor of ours: an epoll set of those connections and a waker.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc

from ferrule._base.completion cimport ASLEEP, AWAKE, subscribe, unsubscribe, wake
from ferrule._base.descriptors cimport generation
from ferrule._base.epoll cimport BATCH, epoll_event, epoll_wait
from ferrule._base.lists cimport List, first, pop
from ferrule._base.native cimport add_atomically, exchange, monotonic
from ferrule._base.operation cimport Operation
from ferrule._base.threads cimport Gil, lock, take_gil, unlock
from ferrule._progress.channel cimport channels
from ferrule._progress.ownership cimport (
    CALLER, TO_BACKGROUND, LAST_TASK_RESUMES, LOOP, TASK_PARKS,
)
from ferrule._progress.policy cimport note_woken
from ferrule._progress.polling cimport Wait, this_thread
from ferrule._progress.receives cimport make_plans
from ferrule._progress.timeslice cimport note_loop, take_ticket
from ferrule._progress.watchers cimport add_loop, new_watcher, release

import asyncio
import sys
import weakref

cdef enum:
    TURNS_MIDWAY = 4  # in a slow loop, the next dispatch is far off

cdef dict watchers = {}  # by a weak reference to the loop


cdef object running_loop():
    loop = asyncio._get_running_loop()
    if loop is None:
        other = ", not on trio; there, call ferrule in a thread" if "trio" in sys.modules else ""
        raise RuntimeError(f"ferrule.aio runs on an asyncio event loop{other}")
    return loop


cdef LoopWatcher watcher_for(loop):
    cdef LoopWatcher found = watchers.get(weakref.ref(loop))
    if found is not None and found.watcher.epoll.generation == generation:
        return found
    for reference in list(watchers):  # a copy in one step, since other threads add theirs
        if (other := reference()) is not None and other.is_closed():
            watchers.pop(reference, None)
    found = LoopWatcher()
    loop.add_reader(found.watcher.epoll.fd, found.dispatch)
    watchers[weakref.ref(loop, forget_loop)] = found
    return found


def forget_loop(reference):
    watchers.pop(reference, None)


cpdef int resolve(future) except -1:
    if not future.done():
        future.set_result(take_ticket())
    return 0


@cython.final
cdef class LoopWatcher:
    def __cinit__(self):
        self.watcher = new_watcher(True)
        if self.watcher == NULL:
            PyErr_SetFromErrno(OSError)
        self.watcher.waker.state, self.parked = ASLEEP, set()

    def __dealloc__(self):
        release(self.watcher)

    cdef int serve(self, void* address, bint woken) except -1:
        cdef Channel channel = channels.get(<uint64_t>address)
        cdef Gil gil = Gil(NULL, True)
        cdef bint needs_plan = True
        while channel is not None and needs_plan:
            needs_plan, woken = serve(channel, self.watcher, woken, &gil), False
            take_gil(&gil)
            channel.reap()
            if needs_plan:
                make_plans(channel)
        return 0

    def dispatch(self):
        """Serves each channel that is ready once, and then wakes the tasks."""
        cdef Watcher* watcher = self.watcher
        cdef epoll_event events[BATCH]
        cdef void* due[BATCH]
        cdef int index, count = 0
        if watcher.epoll.generation != generation:
            return
        note_loop(watcher.epoll.fd)
        add_atomically(&watcher.turns, 1)
        exchange(&watcher.waker.state, AWAKE)
        try:
            lock(&watcher.waker.mutex)
            while count < BATCH and first(&watcher.due) != NULL:
                due[count] = pop(&watcher.due)
                count += 1
            unlock(&watcher.waker.mutex)
            for index in range(epoll_wait(watcher.epoll.fd, events, BATCH, 0)):
                if events[index].data.u64:
                    self.serve(<void*>events[index].data.u64, True)
                    count = remove(due, count, <void*>events[index].data.u64)
            for index in range(count):
                self.serve(due[index], False)
            while (task := next_ready(watcher)) is not None:
                resolve((<ParkedTask>task).future)
        finally:
            exchange(&watcher.waker.state, ASLEEP)
            lock(&watcher.waker.mutex)
            count = first(&watcher.due) != NULL or first(&watcher.waker.ready) != NULL
            unlock(&watcher.waker.mutex)
            if count:
                wake(&watcher.waker)


cdef int remove(void** items, int count, void* item) noexcept:
    """A second turn would read past a message whose task has yet to post its next buffer."""
    cdef int index
    for index in range(count):
        if items[index] == item:
            items[index] = items[count - 1]
            return count - 1
    return count


cdef object next_ready(Watcher* watcher):
    cdef List* ready = &watcher.waker.ready
    lock(&watcher.waker.mutex)
    task = <object>pop(ready) if first(ready) != NULL else None
    unlock(&watcher.waker.mutex)
    return task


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
    elif channel.poller == watcher:  # no task has come back for it
        channel.unwatch()
    needs_plan = first(&channel.session.inbox.unplanned) != NULL
    channel.leave()
    return needs_plan


cdef void park_on(Channel channel, Watcher* watcher, Gil* gil) noexcept nogil:
    channel.enter(gil)
    channel.sleepers += 1
    if not channel.session.is_serving():
        channel.move(TASK_PARKS, watcher)
    elif channel.owner == CALLER:
        channel.move(TO_BACKGROUND, NULL)
    channel.leave()


cdef void resume_on(Channel channel, bint attends, Gil* gil) noexcept nogil:
    channel.enter(gil)
    channel.sleepers -= 1
    if channel.sleepers == 0:
        channel.move(LAST_TASK_RESUMES, this_thread())
        channel.attended |= attends
    channel.leave()


cdef void park_on_all(Wait* wait, Watcher* watcher) noexcept nogil:
    cdef Gil gil = Gil(NULL, False)
    cdef size_t index
    for index in range(wait.channel_count):
        park_on(<Channel>wait.channels[index], watcher, &gil)
    take_gil(&gil)


cdef void resume_on_all(Wait* wait) noexcept nogil:
    cdef Gil gil = Gil(NULL, False)
    cdef size_t index
    for index in range(wait.channel_count):
        resume_on(<Channel>wait.channels[index], wait.channel_count == 1, &gil)
    take_gil(&gil)


@cython.final
cdef class ParkedTask:
    """Resolves a future when one of the operations ends, from `begin` until `end`."""

    cdef int begin(self, Waiting waiting, double limit) except -1:
        cdef Wait* wait = &waiting.wait
        cdef size_t index
        loop = running_loop()
        self.loop, self.future = watcher_for(loop), loop.create_future()
        if limit < INFINITY:
            self.timer = loop.call_later(limit, resolve, self.future)
        self.subscriptions = <Subscription*>malloc(wait.count * sizeof(Subscription))
        if self.subscriptions == NULL:
            raise MemoryError
        self.loop.parked.add(self)
        self.waiting = waiting
        if wait.channel_count and not self.loop.backed_up:
            self.loop.backed_up = True
            add_loop(self.loop.watcher)
        add_atomically(&self.loop.watcher.turns, 1)
        for index in range(wait.count):
            subscribe(
                &self.subscriptions[index], &(<Operation>wait.operations[index]).completion,
                &self.loop.watcher.waker, <void*>self,
            )
        park_on_all(wait, self.loop.watcher)
        return 0

    cdef int end(self) except -1:
        cdef Wait* wait
        cdef size_t index
        if self.waiting is not None and self.loop.watcher.epoll.generation == generation:
            wait = &self.waiting.wait
            for index in range(wait.count):
                unsubscribe(&self.subscriptions[index])
            resume_on_all(wait)
            # Only now, since the way through the loop is most of what a task's wake-up costs.
            note_woken(&this_thread().policy, wait.spin, monotonic())
        if self.loop is not None and self.loop.parked is not None:
            self.loop.parked.discard(self)
        free(self.subscriptions)
        self.waiting, self.subscriptions = None, NULL
        if self.timer is not None:
            self.timer.cancel()
        return 0
