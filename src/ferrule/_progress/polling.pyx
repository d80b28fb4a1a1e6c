"""The one loop in which callers drive connections while they wait, threads and tasks alike.

It starts with the GIL, and drops that when it yields the core or has long work to do. It does not
take the GIL back until the wait is over, unless Python is needed.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdlib cimport free, malloc

from ferrule._base.lists cimport first
from ferrule._base.native cimport cpu_relax, load_acquire, monotonic
from ferrule._base.system cimport sched_yield
from ferrule._base.threads cimport drop_gil, take_gil
from ferrule._progress cimport receives
from ferrule._progress.channel cimport ChannelOperation
from ferrule._progress.ownership cimport CALLER, TO_BACKGROUND, LOOP, TASK_POLLS, THREAD_POLLS
from ferrule._progress.policy cimport note_giving_up, note_hit, note_yield, should_yield, spin_time
from ferrule._progress.timeslice cimport loop_wanted
from ferrule._protocol.session cimport OPEN


cdef extern from * nogil:
    """
    static __thread double thread_memory[16];
    """
    double thread_memory[16]

assert sizeof(Thread) <= sizeof(thread_memory)

cdef enum:
    # What one look at a channel found.
    MOVED = 1
    MIDWAY = 2
    OWNED = 4
    NEEDS_PLAN = 8
    HAS_INPUT = 16

cdef enum:
    FEW = 8
    QUICK_PEEKS = 8
    SPINS_MIDWAY = 4

cdef double LOOK_INTERVAL = 50e-6  # at many operations, which another thread may have finished
cdef double MAX_GIL_TIME = 1e-3
cdef double SIGNAL_INTERVAL = 0.05


cdef Thread* this_thread() noexcept nogil:
    return <Thread*>thread_memory


@cython.final
@cython.no_gc
cdef class Waiting:
    """Keeps alive what its `wait` points at."""

    def __dealloc__(self):
        if self.wait.operations != &self.only_operation:
            free(self.wait.operations)

    cdef int make_plans(self) except -1:
        cdef size_t index
        for index in range(self.wait.channel_count):
            receives.make_plans(<Channel>self.wait.channels[index])
        return 0


cdef Waiting new_waiting(operations, double limit):
    cdef Waiting waiting = Waiting.__new__(Waiting)
    waiting.operations = operations
    waiting.wait.deadline = monotonic() + limit if limit < INFINITY else limit
    waiting.wait.only_looks, waiting.wait.gil.plans = limit == 0, True
    waiting.wait.thread = this_thread()
    return waiting


cdef Waiting waiting_for(Operation operation, double limit):
    cdef Waiting waiting = new_waiting(operation, limit)
    cdef Wait* wait = &waiting.wait
    cdef Channel channel
    waiting.only_operation = <void*>operation
    wait.operations, wait.count, wait.channels = &waiting.only_operation, 1, &waiting.only_channel
    if isinstance(operation, ChannelOperation):
        channel = (<ChannelOperation>operation).channel
        channel.check_not_forked()
        waiting.only_channel, wait.channel_count, wait.spin = <void*>channel, 1, channel.spin
        wait.until = (<ChannelOperation>operation).ticket
    elif not operation.is_finished():
        operation.check_not_forked()
    return waiting


cdef Waiting waiting_for_any(list operations, double limit):
    """Among many, the quiet channels are left to the background, so that they cost nothing here."""
    cdef Waiting waiting = new_waiting(operations, limit)
    cdef Wait* wait = &waiting.wait
    cdef Channel channel
    cdef dict channels = {}
    cdef size_t count = len(operations)
    wait.operations = <void**>malloc(2 * count * sizeof(void*))
    if wait.operations == NULL:
        raise MemoryError
    wait.channels = wait.operations + count
    for operation in operations:
        wait.operations[wait.count] = <void*><Operation?>operation
        wait.count += 1
        if isinstance(operation, ChannelOperation):
            channel = (<ChannelOperation>operation).channel
            channel.check_not_forked()
            if count <= FEW or not load_acquire(&channel.in_background):
                channels[channel] = None
        elif not (<Operation>operation).is_finished():
            operation.check_not_forked()
    for channel in channels:
        wait.channels[wait.channel_count] = <void*>channel
        wait.channel_count += 1
        wait.spin = max(wait.spin, channel.spin)
    return waiting


cdef bint any_finished(Wait* wait) noexcept nogil:
    cdef size_t index
    for index in range(wait.count):
        if load_acquire(&(<Operation>wait.operations[index]).completion.finished):
            return True
    return False


cdef void attend(Channel channel, Thread* thread, bint is_task) noexcept nogil:
    """Under the lock. A task leaves the peer's gets to the background: its loop has other work."""
    if channel.owner != CALLER or channel.caller != thread:
        if not is_task:
            channel.move(THREAD_POLLS, thread)
        elif not channel.session.is_serving():
            channel.move(TASK_POLLS, thread)


cdef int look_at(Channel channel, Wait* wait, bint is_first) noexcept nogil:
    cdef int found = 0
    if is_first:
        channel.enter(&wait.gil)
        if not wait.only_looks:
            attend(channel, wait.thread, wait.is_task)
        if not wait.resumed:
            channel.latest_wait = wait
    elif not channel.try_enter(&wait.gil):
        return OWNED
    if wait.is_task and channel.latest_wait != wait:
        pass
    elif channel.owner == CALLER and channel.caller == wait.thread:
        found, channel.attended = OWNED, channel.attended or wait.count <= FEW
    elif channel.owner == LOOP and wait.is_task:
        found = OWNED
    if wait.count == 0:
        found |= HAS_INPUT if has_input(channel) else 0
    elif found or is_first:
        found |= take_turn(channel, wait)
    channel.leave()
    return found


cdef inline bint has_input(Channel channel) noexcept nogil:
    cdef char* data
    if channel.session.state != OPEN or channel.link.stream.peek(&data):
        return True
    for _ in range(QUICK_PEEKS if channel.link.stream.cheap_peek else 0):
        cpu_relax()
        if channel.link.stream.peek(&data):
            return True
    # Another thread may have read the message.
    return channel.link.stream.fault.kind or channel.session.inbox.last_number != channel.arrivals


cdef inline int take_turn(Channel channel, Wait* wait) noexcept nogil:
    cdef unsigned long long moves = channel.session.moves
    cdef int found = 0
    channel.session.progress(False, wait.until)
    if channel.session.moves != moves:
        found, channel.attended, channel.idle_waits = MOVED, True, 0
    if channel.session.is_midway():
        found |= MIDWAY
    if first(&channel.session.inbox.unplanned) != NULL:
        found |= NEEDS_PLAN
    return found


cdef Outcome poll(Wait* wait) noexcept nogil:
    """Drives the channels until the wait is over, or nothing has moved for as long as it may."""
    cdef SpinPolicy* policy = &wait.thread.policy
    cdef double now = 0, started = 0, idle_since = 0, allowance = 0, last_yield = 0, next_look = 0
    cdef int found
    cdef size_t index
    wait.moved = False
    while True:
        found = 0
        for index in range(wait.channel_count):
            found |= look_at(<Channel>wait.channels[index], wait, started == 0)
        if idle_since and found & (MOVED | HAS_INPUT):
            note_hit(policy, wait.spin, now - idle_since)
        if found & HAS_INPUT:
            return FINISHED
        if found & MOVED or wait.count <= FEW or now >= next_look:
            if any_finished(wait):
                return FINISHED
            next_look = now + LOOK_INTERVAL
        if found & NEEDS_PLAN:
            return NEEDS_PYTHON
        now = monotonic()
        started = started or now
        wait.moved |= found & MOVED != 0
        if not found & OWNED and not wait.only_looks:
            return IDLE
        if now >= wait.deadline:
            return OUT_OF_TIME
        if now - started > MAX_GIL_TIME:
            drop_gil(&wait.gil)
            if now - started > SIGNAL_INTERVAL:
                return NEEDS_PYTHON
        if found & MOVED:
            idle_since = 0
            continue
        if not idle_since:
            idle_since, allowance = now, spin_time(policy, wait.spin)
            if found & MIDWAY:  # more is on its way, and a sleep would stall both sides
                allowance = max(allowance, SPINS_MIDWAY * wait.spin)
        if now - idle_since >= allowance or (wait.is_task and loop_wanted(now)):
            note_giving_up(policy, wait.spin, idle_since, now)
            return IDLE
        if should_yield(policy, idle_since, last_yield, now):
            drop_gil(&wait.gil)
            sched_yield()
            last_yield = monotonic()
            note_yield(policy, now, last_yield)
            now = last_yield


cdef void regain_gil(Wait* wait) noexcept nogil:
    """A long wait for it counts as one for the core."""
    cdef double left
    if wait.gil.saved != NULL:
        left = monotonic()
        take_gil(&wait.gil)
        if monotonic() - left > MAX_GIL_TIME:
            note_yield(&wait.thread.policy, left, monotonic())


cdef void end_wait(Wait* wait) noexcept nogil:
    """The peer's gets and puts should not wait for a tick."""
    cdef size_t index
    for index in range(wait.channel_count if wait.moved else 0):
        if (<Channel>wait.channels[index]).try_enter(&wait.gil):
            hand_over_if_serving(<Channel>wait.channels[index])


cdef inline void hand_over_if_serving(Channel channel) noexcept nogil:
    if channel.owner == CALLER and channel.session.is_serving():
        channel.move(TO_BACKGROUND, NULL)
    channel.leave()


cdef bint await_input(Channel channel, double deadline, bint is_task) noexcept:
    """Polls for a receive that has no operation yet, and may need none."""
    cdef void* only = <void*>channel
    cdef Wait wait = Wait(
        NULL, 0, &only, 1, NULL, deadline, channel.spin, is_task, False, False, False,
        this_thread(), Gil(NULL, False),
    )
    cdef Outcome outcome = poll(&wait)
    regain_gil(&wait)
    if outcome == IDLE:
        wait.thread.policy.skips += 1  # for the wait that follows
    return outcome == FINISHED
