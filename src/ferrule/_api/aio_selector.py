"""`ferrule.aio.Selector`."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable
from typing import Any, Self

from ferrule._api.asynchronous import Started
from ferrule._api.selector import SelectorBase
from ferrule._base.operation import finished
from ferrule._progress import awaiting
from ferrule._progress.selecting import EpollSet
from ferrule._progress.waiting import check_timeout


class Selector(SelectorBase):
    """Waits for any of many connections, listeners and operations. Idle ones cost nothing."""

    async def select(self, *, timeout: float | None = None) -> list[Any]:
        """Returns the items that are ready, or an empty list once the timeout has run out."""
        deadline = time.monotonic() + check_timeout(timeout)
        await awaiting.wait(finished(), 0)  # gives way if this task has had its time slice
        while not (ready := self._selection.select(0)):
            if (left := deadline - time.monotonic()) <= 0:
                break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if timeout is None else left):
                    await _readable(self._selection.epoll_set())
        return ready

    def close(self) -> Awaitable[None]:
        """Unregisters every item, whether or not this is awaited, and closes none."""
        self._selection.close()
        return Started()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


async def _readable(epoll: EpollSet) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    fd = os.dup(epoll.fileno())  # a loop has one reader for each number, and tasks may be several
    try:
        loop.add_reader(fd, event.set)
        await event.wait()
    finally:
        loop.remove_reader(fd)
        os.close(fd)
