"""UCX's TCP transport, for asyncio. Cancelling a call has the effect of its timeout."""

import asyncio

from ferrule._api.awaited import AwaitedOpening
from ferrule._api.closing import AsyncClosing
from ferrule._base.address import AddressLike
from ferrule._base.options import CLOSE_TIMEOUT, CONNECT_TIMEOUT, Buffer
from ferrule._progress.awaiting import finish
from ferrule._progress.waiting import check_timeout
from ferrule.compat.ucx._handshake import DEFAULTS
from ferrule.compat.ucx._hub import Hub
from ferrule.compat.ucx._interface import EndpointBase, InterfaceBase
from ferrule.compat.ucx._matching import CONNECT_ATTEMPTS


class Endpoint(EndpointBase, AsyncClosing):
    """As `ferrule.compat.ucx.Endpoint`, with its calls awaited."""

    async def connect(
        self,
        device_address: Buffer,
        endpoint_address: Buffer,
        *,
        timeout: float | None = CONNECT_TIMEOUT,
    ) -> None:
        check_timeout(timeout)
        await finish(self._sender.hub.pair(self._sender, device_address, endpoint_address), timeout)

    async def send(self, id: int, data: Buffer, *, timeout: float | None = None) -> None:
        check_timeout(timeout)
        if task := self._sender.send(id, data):
            await finish(task, timeout)

    async def keepalive(self, *, timeout: float | None = None) -> None:
        check_timeout(timeout)
        if task := self._sender.keepalive():
            await finish(task, timeout)

    async def flush(self, *, timeout: float | None = None) -> None:
        check_timeout(timeout)
        await finish(self._sender.flush(), timeout)

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        check_timeout(timeout)
        if not self._sender.hub.reactor.inherited:
            await finish(self._sender.close(), timeout)


class Interface(InterfaceBase, AwaitedOpening[Hub]):
    """As `ferrule.compat.ucx.Interface`. Open it with `await` or `async with`.

    Handlers run on the loop that made it, and may be coroutine functions.
    """

    def __init__(
        self,
        address: AddressLike,
        *,
        peer_timeout: float = DEFAULTS.peer_timeout,
        handshake_timeout: float = DEFAULTS.handshake_timeout,
        connect_attempts: int = CONNECT_ATTEMPTS,
    ) -> None:
        super().__init__(
            address, peer_timeout, handshake_timeout, connect_attempts, asyncio.get_running_loop()
        )

    async def connect(
        self,
        device_address: Buffer,
        iface_address: Buffer,
        *,
        timeout: float | None = CONNECT_TIMEOUT,
    ) -> Endpoint:
        check_timeout(timeout)
        hub = await self._opened()
        return Endpoint(self, await finish(hub.connect(device_address, iface_address), timeout))

    async def endpoint(self) -> Endpoint:
        return Endpoint(self, await finish((await self._opened()).new_endpoint(), None))

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        check_timeout(timeout)
        if not self._opening.reactor.inherited:
            await finish((await self._opened()).close(), timeout)
