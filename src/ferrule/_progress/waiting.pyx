"""How a thread waits for operations: it polls for a moment, and then parks."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from posix.time cimport timespec
from posix.unistd cimport getpid, read, usleep

from ferrule._base.completion cimport (
    ASLEEP, AWAKE, Subscription, subscribe, unsubscribe,
)
from ferrule._base.descriptors cimport generation
from ferrule._base.native cimport compare_and_swap, exchange, monotonic
from ferrule._base.system cimport POLLIN, pollfd, ppoll, thread_id
from ferrule._base.threads cimport Gil, drop_gil, take_gil
from ferrule._progress.channel cimport Channel, ChannelOperation
from ferrule._progress.ownership cimport (
    BACKGROUND, TO_BACKGROUND, THREAD, THREAD_PARKS, THREAD_POLLS,
)
from ferrule._progress.policy cimport note_woken
from ferrule._progress.polling cimport (
    FINISHED, IDLE, NEEDS_PYTHON, OUT_OF_TIME, Outcome, Thread, Wait, Waiting, any_finished,
    attend, end_wait, poll, regain_gil, this_thread, waiting_for, waiting_for_any,
)
from ferrule._progress.watchers cimport Watcher, new_watcher, release

import sys

from ferrule._base.errors import Error


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned pthread_key_t
    int pthread_key_create(pthread_key_t* key, void (*destructor)(void*) noexcept nogil)
    int pthread_setspecific(pthread_key_t key, void* value)

cdef enum:
    MAX_IDLE_WAITS = 16  # after which a channel that is one of many goes to the background

# A signal that comes just before the sleep, or to another thread, does not interrupt it.
cdef double MAIN_THREAD_NAP = 0.05
cdef double NAP = 3600
cdef double NAP_WITHOUT_DESCRIPTORS = 2e-3

cdef pthread_key_t watcher_key


cdef void release_at_thread_exit(void* watcher) noexcept nogil:
    release(<Watcher*>watcher)


pthread_key_create(&watcher_key, release_at_thread_exit)


cdef Watcher* watcher_of(Thread* thread) noexcept nogil:
    if thread.watcher == NULL or thread.watcher.waker.event.generation != generation:
        thread.watcher, thread.is_main = new_watcher(False), thread_id() == getpid()
        pthread_setspecific(watcher_key, thread.watcher)
    return thread.watcher


cdef pollfd park_on(Channel channel, Wait* wait, bint takes_over) noexcept nogil:
    """Only the owner polls the descriptor, so a message wakes few threads however many wait."""
    cdef pollfd entry = pollfd(-1, 0, 0)
    channel.enter(&wait.gil)
    channel.sleepers += 1
    if takes_over:
        channel.move(THREAD_PARKS, wait.thread.watcher)
    if channel.owner == THREAD and channel.watcher == wait.thread.watcher:
        channel.events = channel.session.arm()
        entry = pollfd(channel.session.stream.fd, channel.events, 0)
    channel.leave()
    return entry


cdef bint resume_on(Channel channel, Wait* wait, bint ready) noexcept nogil:
    """Returns whether this thread is still the one that drives it."""
    cdef bint owned
    channel.enter(&wait.gil)
    channel.sleepers -= 1
    if owned := channel.owner == THREAD and channel.watcher == wait.thread.watcher:
        if ready:
            channel.session.progress(True, wait.until)
            channel.idle_waits, wait.moved = 0, True
        elif wait.channel_count > 1:
            channel.idle_waits += 1
        if channel.idle_waits > MAX_IDLE_WAITS or (
            channel.sleepers and wait.until != NULL and wait.until.status
        ):
            channel.move(TO_BACKGROUND, NULL)
            channel.idle_waits = 0
        else:
            channel.move(THREAD_POLLS, wait.thread)
            channel.attended = True
    channel.leave()
    return owned


cdef Outcome park(Wait* wait, bint takes_over, bint* owned) noexcept nogil:
    """Until an operation ends, a channel has work, a signal comes or the deadline passes."""
    cdef Watcher* watcher = watcher_of(wait.thread)
    cdef Subscription* subscriptions = <Subscription*>malloc(
        wait.count * sizeof(Subscription) + (wait.channel_count + 1) * sizeof(pollfd)
    )
    cdef pollfd* fds = <pollfd*>(subscriptions + wait.count)
    cdef double nap = MAIN_THREAD_NAP if wait.thread.is_main else NAP
    cdef int ready = 1
    cdef size_t index
    cdef uint64_t wake_ups
    drop_gil(&wait.gil)
    if watcher == NULL or subscriptions == NULL:
        free(subscriptions)
        usleep(<unsigned>(1e6 * NAP_WITHOUT_DESCRIPTORS))
        return OUT_OF_TIME if monotonic() >= wait.deadline else NEEDS_PYTHON
    exchange(&watcher.waker.state, AWAKE)
    exchange(&watcher.sleeps_on_one, wait.channel_count == 1)
    for index in range(wait.count):
        subscribe(
            &subscriptions[index], &(<Operation>wait.operations[index]).completion, &watcher.waker,
            NULL,
        )
    fds[0] = pollfd(watcher.waker.event.fd, POLLIN, 0)
    for index in range(wait.channel_count):
        fds[index + 1] = park_on(<Channel>wait.channels[index], wait, takes_over)
    if compare_and_swap(&watcher.waker.state, AWAKE, ASLEEP):
        ready = sleep(fds, wait.channel_count + 1, min(nap, wait.deadline - monotonic()))
    exchange(&watcher.waker.state, AWAKE)
    if fds[0].revents:
        read(fds[0].fd, &wake_ups, sizeof(wake_ups))
    for index in range(wait.count):
        unsubscribe(&subscriptions[index])
    note_woken(&wait.thread.policy, wait.spin, monotonic())
    owned[0] = False
    for index in range(wait.channel_count):
        owned[0] |= resume_on(<Channel>wait.channels[index], wait, fds[index + 1].revents)
    free(subscriptions)
    if any_finished(wait):
        return FINISHED
    if monotonic() >= wait.deadline:
        return OUT_OF_TIME
    return IDLE if ready > 0 else NEEDS_PYTHON


cdef int sleep(pollfd* fds, size_t count, double seconds) noexcept nogil:
    cdef timespec timeout
    seconds = max(0.0, seconds)
    timeout.tv_sec = <long>seconds
    timeout.tv_nsec = <long>((seconds - <long>seconds) * 1e9)
    return ppoll(fds, count, &timeout, NULL)


cdef Outcome drive(Wait* wait) noexcept nogil:
    """A thread from which another has taken the channel leaves it with that one."""
    cdef double until = monotonic() + MAIN_THREAD_NAP
    cdef bint owned = True
    cdef Outcome outcome = IDLE
    while outcome == IDLE:
        if owned and (outcome := poll(wait)) != IDLE:
            break
        outcome = park(wait, owned, &owned)
        if outcome == IDLE and wait.thread.is_main and monotonic() > until:
            outcome = NEEDS_PYTHON
    end_wait(wait)
    return outcome


cdef Outcome poll_and_park(Wait* wait) noexcept nogil:
    cdef Outcome outcome = drive(wait)
    regain_gil(wait)
    return outcome


cdef int wait_for(Waiting waiting) except -1:
    cdef size_t index
    while poll_and_park(&waiting.wait) == NEEDS_PYTHON:
        waiting.make_plans()
        PyErr_CheckSignals()
        for index in range(waiting.wait.channel_count):  # a handler may have forked
            (<Channel>waiting.wait.channels[index]).check_not_forked()
    for index in range(waiting.wait.channel_count):
        (<Channel>waiting.wait.channels[index]).reap()
    return 0


cpdef double check_timeout(timeout) except -1:
    """Returns it in seconds, infinite for None."""
    cdef double seconds
    if timeout is None:
        return INFINITY
    try:
        seconds = timeout
    except TypeError:
        raise TypeError(f"timeout is in seconds or None, not {type(timeout).__name__}") from None
    if not seconds >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
    return seconds


cpdef bint wait(Operation operation, double limit) except -1:
    """Returns whether it finished within `limit` seconds. It is not cancelled."""
    if operation.is_finished():
        return True
    if not isinstance(operation, ChannelOperation) and sys.is_finalizing():
        raise Error(f"Python is shutting down, so there is no point in {operation.describe()}")
    wait_for(waiting_for(operation, limit))
    return operation.is_finished()


def wait_any(list operations, double limit):
    """Until one has finished or `limit` seconds have passed."""
    if operations:  # which takes a turn even if one has finished, so that the rest get on
        wait_for(waiting_for_any(operations, limit))


def pick_finished(list given, list operations, double limit):
    """The items of `given` whose operations have finished, after a wait for any of them."""
    cdef Operation operation
    picked, channels = [], {}
    for index, operation in enumerate(operations):
        if operation.is_finished() and operation.done():
            picked.append(given[index])
            if limit and isinstance(operation, ChannelOperation):
                channels[(<ChannelOperation>operation).channel] = None
    if operations and not picked:
        raise TimeoutError(f"none of {len(given)} operations ended within {limit:g} s")
    for channel in channels:
        take_over(channel)
    return picked


cdef void take_over(Channel channel) noexcept:
    """It is likely to be busy again, so the next wait should poll it."""
    cdef Gil gil = Gil(NULL, False)
    if channel.generation == generation and channel.try_enter(&gil):
        if channel.owner == BACKGROUND and not channel.session.is_busy():
            attend(channel, this_thread(), True)
            channel.attended = True
        channel.leave()
        take_gil(&gil)


cdef object conclude(Operation operation, double limit):
    """The result, after a wait that may have run out."""
    if not operation.is_finished():
        doing = operation.describe
        if operation.cancel():
            raise TimeoutError(f"timed out after {limit:g} s {doing()}{operation.hindrance()}")
    return operation.result()


cpdef finish(Operation operation, timeout):
    """Waits for its result. A timeout or an exception, such as Ctrl-C, cancels it."""
    cdef double limit
    try:
        limit = check_timeout(timeout)
        wait(operation, limit if timeout is None else operation.patience(limit))
        return conclude(operation, limit)
    except BaseException:
        operation.abandon()
        raise


def run(start, *arguments, timeout):
    """`finish(start(*arguments), timeout)`, with no moment between the two for Ctrl-C."""
    check_timeout(timeout)
    return finish(start(*arguments), timeout)


@cython.final
cdef class Performer:
    """`perform[start, arguments, timeout, wrap]` is `run`, for a result that must not be lost.

    CPython raises a pending Ctrl-C as a call into C returns, which drops the call's result. It lets
    the value of a subscript through. `wrap`, if it is not None, is applied to the result.
    """

    def __getitem__(self, tuple steps):
        start, arguments, timeout, wrap = steps
        check_timeout(timeout)
        operation = start(*arguments)
        value = finish(operation, timeout)
        try:
            return value if wrap is None else wrap(value)
        except BaseException:
            operation.give_back()
            raise


perform = Performer()
