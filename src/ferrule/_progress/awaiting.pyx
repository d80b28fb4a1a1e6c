"""How a task waits for operations: it drives them for its share of the loop, then sleeps."""

from libc.stdint cimport uint64_t

from ferrule._progress.channel cimport Channel
from ferrule._progress.driver cimport Vigil
from ferrule._progress.share cimport begin_share, others_ready, share_end, take_ticket
from ferrule._progress.waiting cimport (
    abandon, channels_to_drive, check_timeout, conclude, finished_among, spin_for, spin_for_any,
)
from ferrule._base.native cimport monotonic
from ferrule._base.operation cimport Operation
from ferrule._protocol.receiving cimport Receive
from ferrule._transports.gather cimport push_all

import asyncio

cdef double LONG_WAIT = 1.0
cdef int TICKS_IN_LINE = 8


cdef bint leaves_to_driver(Channel channel, Operation operation, double limit) except -1:
    """Whether the task should sleep without taking a turn itself."""
    if limit and channel.waits_in_line(operation):
        return True
    if limit < LONG_WAIT:  # which might end before the driver reached a message that has arrived
        return False
    # One turn of another's transfer can take many shares.
    return others_ready() and channel.midway() and not channel.transfers_for(operation)


cdef bint hurry(Operation operation, double limit, bint again) except -1:
    """Drives it for what is left of the task's share of the loop.

    Returns whether the share ran out while things were moving for it.
    """
    cdef Channel channel = operation.channel
    cdef uint64_t moves
    if operation.finished or channel is None:
        return False
    if leaves_to_driver(channel, operation, limit):
        if not others_ready():
            push_all()
        return False
    if not again:
        channel.latest = <void*>operation
    elif not channel.favours(operation):
        return False
    moves = channel.moves
    if spin_for(operation, min(share_end(), monotonic() + limit), True):
        return False
    return channel.moves != moves and monotonic() >= share_end()


async def share_loop(Channel channel):
    """If the steward took over while many tasks have their shares, they would only take longer."""
    cdef unsigned ticket = take_ticket()
    if channel is not None:
        channel.attend()
        channel.ticks_left = TICKS_IN_LINE
    await asyncio.sleep(0)
    begin_share(ticket)
    if channel is not None:
        channel.attend()


async def suspend(list operations, list channels, double limit):
    cdef Vigil vigil = Vigil.__new__(Vigil)
    try:
        vigil.begin(operations, channels, limit)
        vigil.resume(await vigil.future)
    finally:
        vigil.end()


cpdef wait(Operation operation, double limit):
    """Awaited until it has finished or `limit` seconds have passed. It is not cancelled."""
    cdef bint just_looked = type(operation) is Receive and (<Receive>operation).found_link_dry
    if just_looked and others_ready() and not operation.finished:
        push_all()
        return suspend([operation], [operation.channel], limit)
    return drive_then_suspend(operation, limit)


async def drive_then_suspend(Operation operation, double limit):
    cdef double now = monotonic(), deadline = now + limit
    cdef bint again = False
    if now >= share_end():
        await share_loop(operation.channel)
    while hurry(operation, limit, again) and limit:
        await share_loop(operation.channel)
        again, limit = True, max(0.0, deadline - monotonic())
    if not operation.finished:
        channel = operation.channel
        await suspend([operation], [] if channel is None else [channel], limit)


async def wait_any(list operations, double limit):
    if monotonic() >= share_end():
        await share_loop(None)
    if operations and not finished_among(operations):
        channels = channels_to_drive(operations)
        spin_for_any(operations, channels, min(share_end(), monotonic() + limit), True)
        if not finished_among(operations):
            await suspend(operations, channels, limit)


async def finish(Operation operation, timeout):
    """Waits for its result. A timeout or a cancellation of the task cancels it.

    The result is taken only here, after the task has resumed: asyncio can cancel a task whose
    future is already done.
    """
    cdef double limit
    try:
        limit = check_timeout(timeout)
        await wait(operation, limit if timeout is None else operation.patience(limit))
    except BaseException:
        abandon(operation)
        raise
    return conclude(operation, limit)
