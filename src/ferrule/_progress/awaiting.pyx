"""How a task waits for operations: it polls for its time slice of the loop, and then parks."""

from ferrule._base.native cimport monotonic
from ferrule._base.operation cimport Operation
from ferrule._progress.channel cimport Channel
from ferrule._progress.loops cimport ParkedTask, running_loop
from ferrule._progress.polling cimport (
    FINISHED, IDLE, NEEDS_PYTHON, OUT_OF_TIME, Outcome, Waiting, any_finished, end_wait, poll,
    regain_gil, waiting_for, waiting_for_any,
)
from ferrule._progress.timeslice cimport begin_slice, is_left_to_loop, slice_end, take_ticket
from ferrule._progress.waiting cimport check_timeout, conclude

import asyncio


cdef int poll_for_slice(Waiting waiting, double deadline) except -1:
    cdef Outcome outcome = NEEDS_PYTHON
    cdef size_t index
    if waiting.wait.channel_count == 1 and is_left_to_loop(waiting.wait.channels[0]):
        return IDLE
    waiting.wait.deadline, waiting.wait.is_task = min(deadline, slice_end()), True
    while True:
        outcome = poll(&waiting.wait)
        end_wait(&waiting.wait)
        regain_gil(&waiting.wait)
        if outcome != NEEDS_PYTHON:
            break
        waiting.make_plans()
    for index in range(waiting.wait.channel_count):
        (<Channel>waiting.wait.channels[index]).reap()
    return outcome


async def next_slice():
    cdef unsigned ticket = take_ticket()
    running_loop()
    await asyncio.sleep(0)
    begin_slice(ticket)


async def wait_for(Waiting waiting):
    cdef double deadline = waiting.wait.deadline, now
    cdef ParkedTask parked
    cdef int outcome
    if monotonic() >= slice_end():
        await next_slice()
    while waiting.wait.count > 1 or not any_finished(&waiting.wait):  # the rest must get on too
        outcome, now = poll_for_slice(waiting, deadline), monotonic()
        if outcome == FINISHED:
            return
        if outcome == OUT_OF_TIME and waiting.wait.moved and now < deadline:
            waiting.wait.resumed = True
            await next_slice()
            continue
        parked = ParkedTask.__new__(ParkedTask)
        try:
            parked.begin(waiting, max(0.0, deadline - now))
            begin_slice(await parked.future)
        finally:
            parked.end()
        return


async def wait(Operation operation, double limit):
    """Until it has finished or `limit` seconds have passed. It is not cancelled."""
    if not operation.is_finished():
        await wait_for(waiting_for(operation, limit))
    elif monotonic() >= slice_end():
        await next_slice()


async def wait_any(list operations, double limit):
    if operations:
        await wait_for(waiting_for_any(operations, limit))


def run(start, *arguments, timeout):
    """`finish(start(*arguments), timeout)`, once the timeout has been checked."""
    check_timeout(timeout)
    return finish(start(*arguments), timeout)


async def finish(Operation operation, timeout):
    """Waits for its result. A timeout or a cancellation of the task cancels it.

    The result is taken only here, after the task has resumed: asyncio can cancel a task whose
    future is already done.
    """
    cdef double limit
    try:
        limit = check_timeout(timeout)
        if not operation.is_finished():
            await wait_for(
                waiting_for(operation, limit if timeout is None else operation.patience(limit))
            )
        elif monotonic() >= slice_end():
            await next_slice()
        return conclude(operation, limit)
    except BaseException:
        operation.abandon()
        raise
