"""What the blocking and asyncio APIs of UCX's TCP transport have in common: all but waiting."""

import weakref
from typing import TYPE_CHECKING

from ferrule._base.address import Address, AddressLike
from ferrule._base.options import CLOSE_TIMEOUT, check_count
from ferrule._progress import waiting
from ferrule._runtime.handlers import Handler
from ferrule._runtime.tasks import Task
from ferrule.compat.ucx import _frames as frames
from ferrule.compat.ucx._handshake import parse_timeouts
from ferrule.compat.ucx._hub import Hub, open_hub
from ferrule.compat.ucx._sender import Sender

if TYPE_CHECKING:
    import asyncio


class InterfaceBase:
    def __init__(
        self,
        address: AddressLike,
        peer_timeout: float,
        handshake_timeout: float,
        connect_attempts: int,
        loop: "asyncio.AbstractEventLoop | None",
    ) -> None:
        options = parse_timeouts(peer_timeout, handshake_timeout)
        attempts = check_count("connect_attempts", connect_attempts)
        self._opening = open_hub(address, options, attempts, loop)
        weakref.finalize(self, self._opening.reactor.call_soon, _drop, self._opening).atexit = False

    @property
    def _hub(self) -> Hub:
        opening = self._opening
        return opening.result() if opening.finished else waiting.finish(opening, None)

    @property
    def address(self) -> Address:
        """Where it listens."""
        return self._hub.address

    @property
    def device_address(self) -> bytes:
        """What `uct_iface_get_device_address` gives. Peers need it, with `iface_address`."""
        return self._hub.device_address

    @property
    def iface_address(self) -> bytes:
        """What `uct_iface_get_address` gives."""
        return self._hub.iface_address

    @property
    def closed(self) -> bool:
        return self._hub.closed

    def on(self, id: int, handler: Handler | None) -> None:
        """Calls `handler(payload)` for each message with this id, 0 to 31. None removes it.

        Handlers run one at a time, in order of arrival, and may send and flush. One that raises
        is logged. A message with no handler is logged and dropped.
        """
        self._hub.handlers.on(id, handler)


class EndpointBase:
    def __init__(self, interface: InterfaceBase, sender: Sender) -> None:
        self._interface = interface  # an interface that is dropped closes
        self._sender = sender

    @property
    def endpoint_address(self) -> bytes | None:
        """What `uct_ep_get_address` gives, or None if `Interface.connect` made this endpoint."""
        key = self._sender.key
        return None if key is None else frames.pack_endpoint(self._sender.hub.matcher.address, key)

    @property
    def peer_address(self) -> Address | None:
        """Where the peer listens, once that is known."""
        pair = self._sender.pair
        return Address(pair[0].host, pair[0].port) if pair else None

    @property
    def closed(self) -> bool:
        """Whether it was closed or has failed."""
        return self._sender.error is not None

    def __repr__(self) -> str:
        return f"<Endpoint to {self._sender.peer}{', closed' if self.closed else ''}>"


def _drop(opening: Task[Hub]) -> None:
    if not opening.cancel() and opening.error is None and not opening.value.closed:
        opening.reactor.call_later(CLOSE_TIMEOUT, opening.value.shutdown().cancel)
