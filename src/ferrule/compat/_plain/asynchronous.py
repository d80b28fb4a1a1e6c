"""The objects of `compat.verbs.aio` and `compat.libfabric.aio`.

They promise what those in blocking.py do, and cancelling a task has the effect of a timeout.
"""

from collections.abc import Awaitable
from typing import Generic, Self, TypeVar

from ferrule._api import asynchronous
from ferrule._api.asynchronous import Started
from ferrule._api.closing import AsyncClosing
from ferrule._base.options import CLOSE_TIMEOUT, Buffer
from ferrule._progress.awaiting import finish
from ferrule._progress.waiting import check_timeout
from ferrule.compat._plain.shared import ConnectionBase, FabricFacts, RegionBase, bytes_of, view_of

C = TypeVar("C")


class Connection(ConnectionBase, AsyncClosing):
    """Bare RDMA messages to and from one peer. Any number of tasks may use it at once."""

    async def send(self, data: Buffer, *, timeout: float | None = None) -> None:
        """Posts one send, for which the peer needs a large enough receive."""
        check_timeout(timeout)
        await finish(self._start_send(data), timeout)

    async def recv(self, *, timeout: float | None = None) -> bytearray:
        """Returns the next message. Cancelling loses nothing."""
        check_timeout(timeout)
        return await finish(self._start_recv(), timeout)

    async def recv_into(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        """Returns the size. After `BufferTooSmall` or cancelling the message is still queued."""
        check_timeout(timeout)
        with bytes_of(buffer, writable=True) as into:
            message = await finish(task := self._start_recv(), timeout)
            try:
                return self._land(into, message)
            except BaseException:
                task.give_back()
                raise

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Waits for what was posted, then disconnects. If that is cut short, it aborts."""
        check_timeout(timeout)
        if task := self._start_close():
            await finish(task, timeout)

    def abort(self) -> Awaitable[None]:
        """Disconnects at once, whether or not this is awaited."""
        return Started(self._start_abort())

    async def _close_without_waiting(self) -> None:
        self._start_close()


class Region(RegionBase):
    """Memory that the peer may read, and perhaps write, until this or the connection closes."""

    def close(self) -> Awaitable[None]:
        """Revokes the key. Await it to know that the memory is no longer touched."""
        return Started(self._start_close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class VerbsConnection(Connection):
    """Also reads and writes remote memory. An address or key that is refused ends it."""

    async def register(self, buffer: Buffer, *, writable: bool = False) -> Region:
        """Holds a contiguous buffer for the peer to read, and to write if `writable`."""
        return Region(await finish(self._start_register(buffer, writable), None), self)

    async def read(
        self, address: int, key: int, into: Buffer, *, timeout: float | None = None
    ) -> None:
        """Fills `into` from the peer's memory. Cancelling leaves it untouched."""
        check_timeout(timeout)
        with bytes_of(into, writable=True) as view:
            copy = bytearray(len(view))
            await finish(self._start_access(address, key, copy, False), timeout)
            view[:] = copy

    async def write(
        self, address: int, key: int, data: Buffer, *, timeout: float | None = None
    ) -> None:
        """Writes to the peer's memory, ahead of any later send. If cancelled it may yet land."""
        check_timeout(timeout)
        await finish(self._start_access(address, key, bytearray(view_of(data)), True), timeout)


class Request(asynchronous.Request[C], FabricFacts):
    """A client that waits for an answer. It is rejected if it is dropped or its listener closes."""


class Listener(asynchronous.Listener[C], Generic[C]):
    """`async for` yields requests until it is closed."""

    async def next_request(self, *, timeout: float | None = None) -> Request[C]:
        """Returns the request that has waited longest."""
        check_timeout(timeout)
        return Request(await finish(self._listener.next_request(), timeout), self._wrap, self)
