"""`ferrule.sidr` for asyncio. Cancelling a call has the effect of its timeout."""

import asyncio
from collections.abc import Awaitable, Generator
from typing import Any, Self

from ferrule._api.asynchronous import Listener, Operation, Started
from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CLOSE_TIMEOUT, Buffer
from ferrule._progress.awaiting import finish
from ferrule._progress.waiting import check_timeout
from ferrule._transports.rdma.private_data import Chooser
from ferrule.sidr import MAX_PAYLOAD, MAX_REPLY, MAX_REQUEST, _messenger, _requests

__all__ = ["MAX_PAYLOAD", "MAX_REPLY", "MAX_REQUEST", "Client", "Messenger", "listen"]


async def listen(
    address: AddressLike, *, backlog: int = BACKLOG, timeout: float | None = None
) -> Listener[None]:
    """As `ferrule.sidr.listen`."""
    check_timeout(timeout)
    return Listener(await finish(_requests.start_listen(address, backlog), timeout), lambda _: None)


class Client(_requests.ClientBase):
    """As `ferrule.sidr.Client`, with its calls awaited."""

    async def request(
        self, address: AddressLike, data: Buffer | Chooser = b"", *, timeout: float | None = None
    ) -> bytes:
        check_timeout(timeout)
        return await finish(self._start_request(address, data, awaited=True), timeout)

    def irequest(self, address: AddressLike, data: Buffer | Chooser = b"") -> Operation[bytes]:
        return Operation(self._start_request(address, data, awaited=False), self)

    async def flush(self, *, timeout: float | None = None) -> None:
        check_timeout(timeout)
        await finish(self._start_flush(), timeout)

    def close(self) -> Awaitable[None]:
        return Started(self._start_close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Messenger(_messenger.MessengerBase):
    """As `ferrule.sidr.Messenger`. Open it with `await` or `async with`.

    Handlers run on the loop that made it, and may be coroutine functions.
    """

    def __init__(
        self,
        address: AddressLike,
        max_outstanding: int = _messenger.MAX_OUTSTANDING,
        *,
        retry_timeout: float = _messenger.RETRY_TIMEOUT,
        retries: int = _messenger.RETRIES,
    ) -> None:
        loop = asyncio.get_running_loop()
        self._start_open(address, max_outstanding, retry_timeout, retries, loop)

    async def send(
        self, address: AddressLike, id: int, data: Buffer, *, timeout: float | None = None
    ) -> None:
        check_timeout(timeout)
        await finish(self._start_send(address, id, data), timeout)

    async def flush(self, *, timeout: float | None = None) -> None:
        check_timeout(timeout)
        await finish(self._start_flush(), timeout)

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        check_timeout(timeout)
        await finish(self._start_close(), timeout)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        assert self._opening is not None
        await finish(self._opening, None)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
