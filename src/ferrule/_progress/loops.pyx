"""An event loop as the owner of the connections that its tasks wait on, and how a task parks.

The loop watches one descriptor of ours: an epoll set of those connections and a waker.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.math cimport INFINITY
from libc.stdlib cimport free, malloc

from ferrule._base.completion cimport ASLEEP, AWAKE, subscribe, unsubscribe
from ferrule._base.descriptors cimport generation
from ferrule._base.epoll cimport BATCH, epoll_event, epoll_wait
from ferrule._base.lists cimport List, first, pop
from ferrule._base.native cimport add_atomically, exchange, monotonic
from ferrule._base.operation cimport Operation
from ferrule._base.threads cimport Gil, lock, take_gil, unlock
from ferrule._progress.dispatching cimport serve_all
from ferrule._progress.ownership cimport CALLER, TO_BACKGROUND, LAST_TASK_RESUMES, TASK_PARKS
from ferrule._progress.policy cimport note_woken
from ferrule._progress.polling cimport Wait, this_thread
from ferrule._progress.readiness cimport rest
from ferrule._progress.timeslice cimport expect_others, note_loop, take_ticket
from ferrule._progress.watchers cimport add_loop, new_watcher, release

import asyncio
import sys
import weakref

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

    def dispatch(self):
        """Serves each channel that is ready once, and then wakes the tasks."""
        cdef Watcher* watcher = self.watcher
        cdef epoll_event events[BATCH]
        if watcher.epoll.generation != generation:
            return
        note_loop(watcher.epoll.fd)
        add_atomically(&watcher.turns, 1)
        exchange(&watcher.waker.state, AWAKE)
        try:
            serve_all(watcher, events, epoll_wait(watcher.epoll.fd, events, BATCH, 0))
            while (task := next_ready(watcher)) is not None:
                resolve((<ParkedTask>task).future)
        finally:
            rest(watcher, True)


cdef object next_ready(Watcher* watcher):
    cdef List* ready = &watcher.waker.ready
    lock(&watcher.waker.mutex)
    task = <object>pop(ready) if first(ready) != NULL else None
    unlock(&watcher.waker.mutex)
    return task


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
        self.waiting, self.loop.latest = waiting, <void*>self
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
            if self.loop.latest == <void*>self:
                self.loop.latest = NULL
            elif self.loop.latest != NULL:
                expect_others()
            # Only now, since the way through the loop is most of what a task's wake-up costs.
            note_woken(&this_thread().policy, wait.spin, monotonic())
        if self.loop is not None and self.loop.parked is not None:
            self.loop.parked.discard(self)
        free(self.subscriptions)
        self.waiting, self.subscriptions = None, NULL
        if self.timer is not None:
            self.timer.cancel()
        return 0
