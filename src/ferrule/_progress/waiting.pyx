"""How a thread waits for operations: it drives their channels, polls for a moment, then sleeps."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from ferrule._progress.patience cimport Patience
from ferrule._progress.share cimport loop_wanted
from ferrule._progress.sleeper cimport this_thread
from ferrule._progress.yielding cimport let_others_run, take_breath
from ferrule._base.native cimport monotonic
from ferrule._transports.gather cimport push_all

cdef Py_ssize_t FEW = 8
cdef int SPIN_MIDWAY = 4
cdef double LOOK_INTERVAL = 50e-6  # at operations that another thread may have finished
cdef double MAX_POLL = 100e-6  # without an operation, and so without a look at signals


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


cdef object poll_for(Channel channel, uint64_t tag, Mode mode, Py_buffer* view, double limit,
                     bint task):
    """After `take` has failed: the message, if it comes soon and needs no operation, or None."""
    cdef Patience patience = channel.patience
    cdef double start, now
    limit = min(limit, patience.spin, MAX_POLL)
    if limit <= 0 or patience.backoff.skips or patience.stretch or not channel.only_lacks_input():
        return None
    push_all()
    start = now = monotonic()
    while now - start <= limit:
        if task and loop_wanted(now):
            return None
        let_others_run(now, start)
        contents = channel.take(tag, mode, view, 0)
        now = monotonic()
        if contents is not None or not channel.only_lacks_input():
            patience.note_hit(now - start)
            return contents
    if limit == patience.spin:
        patience.note_giving_up(start, now)
        patience.backoff.skips += 1  # for the wait that follows
    return None


cdef bint spin_for(Operation operation, double deadline, bint task) except -1:
    """Drives the channel until nothing has moved for as long as it may poll, or what moves is left
    to another waiter. Returns whether it finished.
    """
    cdef Channel channel = operation.channel
    cdef Patience patience = channel.patience
    cdef uint64_t moves = channel.moves
    cdef double now, idle_since = 0, allowance = 0
    while True:
        channel.attend()
        channel.drive(operation, False)
        now = monotonic()
        if operation.finished or channel.moves != moves:
            if idle_since:
                patience.note_hit(now - idle_since)
            if operation.finished or now >= deadline or not channel.favours(operation):
                return operation.finished
            moves, idle_since = channel.moves, 0
            take_breath(now)
            continue
        if not idle_since:
            if now >= deadline:
                return False
            push_all()
            idle_since, allowance = now, patience.allowance()
            if channel.midway():  # more is known to be on its way, and a sleep would stall both
                allowance = max(allowance, SPIN_MIDWAY * patience.spin)
        if now >= min(deadline, idle_since + allowance) or (task and loop_wanted(now)):
            patience.note_giving_up(idle_since, now)
            return False
        let_others_run(now, idle_since)
        PyErr_CheckSignals()


cdef list finished_among(list operations):
    cdef Operation operation
    return [operation for operation in operations if operation.finished]


cdef list channels_to_drive(list operations):
    """Among many, the quiet ones are left to the steward, so that they cost the rest nothing."""
    cdef Operation operation
    cdef Channel channel
    cdef bint few = len(operations) <= FEW
    channels = {}
    for operation in operations:
        if operation.channel is not None:
            channel = <Channel?>operation.channel
            if few or channel.hot or channel.keepers or channel.inherited:
                channels[channel] = None
    return list(channels)


cdef list spin_for_any(list operations, list channels, double deadline, bint task):
    """Returns the operations that have finished."""
    cdef Channel channel
    cdef double now, idle_since = 0, allowance = 0, next_look = monotonic() + LOOK_INTERVAL
    cdef bint moved
    push_all()
    while True:
        moved = False
        now = monotonic()
        for channel in channels:
            if channel.try_drive():
                channel.attend()
                moved = True
        if moved and idle_since:
            for channel in channels:
                channel.patience.note_hit(now - idle_since)
        if moved or now >= next_look:
            finished = finished_among(operations)
            if finished or now >= deadline:
                return finished
            next_look = monotonic() + LOOK_INTERVAL
        if moved:
            idle_since = 0
            take_breath(now)
            continue
        if not idle_since:
            idle_since, allowance = now, 0
            for channel in channels:
                allowance = max(allowance, channel.patience.allowance())
        if now >= min(deadline, idle_since + allowance) or (task and loop_wanted(now)):
            for channel in channels:
                channel.patience.note_giving_up(idle_since, now)
            return finished_among(operations)
        let_others_run(now, idle_since)
        PyErr_CheckSignals()


cpdef bint wait(Operation operation, double limit) except -1:
    """Returns whether it finished within `limit` seconds. It is not cancelled."""
    cdef Channel channel = operation.channel
    cdef double deadline
    if operation.finished:
        return True
    deadline = monotonic() + limit if limit < INFINITY else limit
    if channel is not None:
        channel.latest = <void*>operation
        if spin_for(operation, deadline, False):
            return True
    while not operation.finished:
        PyErr_CheckSignals()
        if channel is None:
            this_thread().sleep([operation], [], deadline)
        else:
            sleep_on(channel, operation, deadline)
        if monotonic() >= deadline:
            break
    return operation.finished


cdef int sleep_on(Channel channel, Operation operation, double deadline) except -1:
    cdef uint64_t moves = channel.moves
    channel.keepers += 1
    try:
        this_thread().sleep([operation], [channel], deadline)
    finally:
        channel.keepers -= 1
        channel.attend()
    if not operation.finished and channel.moves != moves and channel.favours(operation):
        spin_for(operation, deadline, False)
    return 0


def wait_any(list operations, double limit):
    """Until one has finished or `limit` seconds have passed."""
    cdef double deadline = monotonic() + limit
    finished = finished_among(operations)
    while operations and not finished:
        channels = channels_to_drive(operations)
        finished = spin_for_any(operations, channels, deadline, False)
        if not finished:
            PyErr_CheckSignals()
            this_thread().sleep(operations, channels, deadline)
            finished = finished_among(operations)
            if monotonic() >= deadline:
                break


def pick_finished(list given, list operations, double limit):
    """The items of `given` whose operations have finished, after a wait for any of them."""
    cdef Operation operation
    picked = []
    for index, operation in enumerate(operations):
        if operation.finished:
            picked.append(given[index])
            if operation.channel is not None:  # it is likely to be busy again
                (<Channel?>operation.channel).attend()
    if operations and not picked:
        raise TimeoutError(f"none of {len(given)} operations ended within {limit:g} s")
    return picked


cpdef abandon(Operation operation):
    """`Operation.abandon`, from wherever an interrupted call may find itself."""
    cdef Channel channel = operation.channel
    if channel is not None:
        if channel.inherited:
            return
        if channel.locked_here():  # the collector closed a coroutine in the middle of a call
            channel.call_soon(abandon, operation)
            return
    operation.abandon()


cdef conclude(Operation operation, double limit):
    """The result, after a wait that may have run out."""
    if not operation.finished:
        doing = operation.describe
        if operation.cancel():
            raise TimeoutError(f"timed out after {limit:g} s {doing()}")
    return operation.result()


cpdef finish(Operation operation, timeout):
    """Waits for its result. A timeout or an exception, such as Ctrl-C, cancels it."""
    cdef double limit
    try:
        limit = check_timeout(timeout)
        wait(operation, limit if timeout is None else operation.patience(limit))
    except BaseException:
        abandon(operation)
        raise
    return conclude(operation, limit)


@cython.final
cdef class Performer:
    """`perform[start, arguments, timeout, wrap]` is `wrap(finish(start(*arguments), timeout))`.

    Spelt out in Python, Ctrl-C could strike between those calls, and leave an operation running
    or drop its result. It strikes as any call into C returns, hence the subscript.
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
