"""How a task waits for operations. The loop watches one descriptor, whatever their number."""

import asyncio
import math
import time
import weakref
from typing import Any, TypeVar

from ferrule._engine import ports, share, waiting
from ferrule._engine.driver import Driver, Vigil
from ferrule._engine.steward import Steward
from ferrule._protocol.operation import Operation
from ferrule._runtime.reactor import get_reactor

T = TypeVar("T")

_drivers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Driver] = weakref.WeakKeyDictionary()


def _driver_for(loop: asyncio.AbstractEventLoop) -> Driver:
    driver = _drivers.get(loop)
    if driver is None or driver.fd < 0:
        for reference in _drivers.keyrefs():  # a copy in one step, since other threads add theirs
            if (other := reference()) is not None and other.is_closed():
                _drivers.pop(other, None)
        reactor = get_reactor()
        driver = _drivers[loop] = Driver()
        loop.add_reader(driver.fd, driver.dispatch)
        reactor.call_soon(reactor.own, driver)
        reactor.call_soon(lambda: reactor.service(Steward).back_up(driver))
    return driver


async def _suspend(operations: list[Operation[Any]], channels: list[Any], limit: float) -> None:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[int] = loop.create_future()
    vigil = Vigil(_driver_for(loop), future, operations, channels)
    timer = loop.call_later(limit, vigil.expire) if limit < math.inf else None
    try:
        ticket = await future
    finally:
        vigil.end()
        if timer is not None:
            timer.cancel()
    share.begin_share(ticket)


async def _share_loop() -> None:
    ticket = share.take_ticket()
    await asyncio.sleep(0)
    share.begin_share(ticket)


async def wait(operation: Operation[Any], limit: float) -> bool:
    """Returns whether it finished within `limit` seconds. It is not cancelled."""
    deadline = time.monotonic() + limit
    if share.must_yield():
        await _share_loop()
    again = False
    while ports.hurry(operation, limit, again) and limit:
        await _share_loop()
        again, limit = True, max(0.0, deadline - time.monotonic())
    if not operation.finished:
        channel = operation.channel
        await _suspend([operation], [] if channel is None else [channel], limit)
    return operation.finished


async def wait_any(operations: list[Operation[Any]], limit: float) -> None:
    if share.must_yield():
        await _share_loop()
    if operations and not waiting.finished_among(operations):
        channels = ports.hurry_any(operations, limit)
        if not waiting.finished_among(operations):
            await _suspend(operations, channels, limit)


async def finish(operation: Operation[T], timeout: float | None) -> T:
    """Waits for its result. A timeout or a cancellation of the task cancels it.

    The result is taken only here, after the task has resumed: asyncio can cancel a task whose
    future is already done.
    """
    try:
        limit = waiting.check_timeout(timeout)
        await wait(operation, operation.patience(limit))
    except BaseException:
        waiting.abandon(operation)
        raise
    return waiting.conclude(operation, limit)
