"""Peers with no fixed role, for asyncio."""

from typing import Self, Unpack

from ferrule._api.asynchronous import Connection
from ferrule._api.awaited import AwaitedOpening
from ferrule._api.node import NodeBase
from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CLOSE_TIMEOUT, CONNECT_TIMEOUT, OptionArguments
from ferrule._connect.nodes import Peering
from ferrule._progress.awaiting import finish, wait
from ferrule._progress.waiting import check_timeout


class Node(NodeBase, AwaitedOpening[Peering]):
    """As `ferrule.Node`, with its calls awaited. Open it with `await` or `async with`.

    Cancelling a call has the effect of its timeout.
    """

    __module__ = "ferrule.aio"

    def __init__(
        self, address: AddressLike, *, backlog: int = BACKLOG, **options: Unpack[OptionArguments]
    ) -> None:
        super().__init__(address, backlog, options, Connection)

    async def __aenter__(self) -> Self:
        await self._opened()
        await wait(self._opening, 0)  # which refuses another kind of loop, however fast it opened
        return self

    async def connect(
        self, address: AddressLike, *, timeout: float | None = CONNECT_TIMEOUT
    ) -> Connection:
        check_timeout(timeout)
        member = await finish((await self._opened()).connect(address), timeout)
        connection: Connection = member.connection
        return connection

    async def accept(self, *, timeout: float | None = None) -> Connection:
        check_timeout(timeout)
        connection: Connection = (await finish((await self._opened()).accept(), timeout)).connection
        return connection

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        check_timeout(timeout)
        await self._close(None, timeout, waits=True)

    async def _close_after(self, failure: str | None, *, waits: bool) -> None:
        await self._close(failure, CLOSE_TIMEOUT, waits=waits)

    async def _close(self, failure: str | None, timeout: float | None, *, waits: bool) -> None:
        if not self._opening.reactor.inherited:
            await self._opened()
            await finish(self._start_close(failure, waits), timeout)
