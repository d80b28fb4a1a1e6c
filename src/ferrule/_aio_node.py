"""Peers with no fixed role, for asyncio."""

from typing import Unpack

from ferrule._address import AddressLike
from ferrule._engine.awaiting import finish
from ferrule._engine.peering import Peering
from ferrule._engine.waiting import check_timeout
from ferrule._fronts.asynchronous import Connection
from ferrule._fronts.awaited import AwaitedOpening
from ferrule._node import NodeBase
from ferrule._options import BACKLOG, CLOSE_TIMEOUT, CONNECT_TIMEOUT, OptionArguments


class Node(NodeBase, AwaitedOpening[Peering]):
    """As `ferrule.Node`, with its calls awaited. Open it with `await` or `async with`.

    Cancelling a call has the effect of its timeout.
    """

    __module__ = "ferrule.aio"

    def __init__(
        self, address: AddressLike, *, backlog: int = BACKLOG, **options: Unpack[OptionArguments]
    ) -> None:
        super().__init__(address, backlog, options, Connection)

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
        if not self._opening.reactor.inherited:
            await finish((await self._opened()).close(), timeout)
