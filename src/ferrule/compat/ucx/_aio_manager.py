"""UCX's connection managers, for asyncio. Cancelling a call has the effect of its timeout."""

from ferrule._api import asynchronous
from ferrule._api.closing import AsyncClosing
from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CLOSE_TIMEOUT, CONNECT_TIMEOUT, RESOLVE_TIMEOUT, Buffer
from ferrule._progress.awaiting import finish
from ferrule._progress.waiting import check_timeout
from ferrule._transports.rdma.private_data import Chooser
from ferrule.compat.ucx import _handshake
from ferrule.compat.ucx._handshake import DEFAULTS, ConnectionBase, UcxRequest


class Connection(ConnectionBase, AsyncClosing):
    """A handshake that was accepted. It carries no messages."""

    async def confirm(self, *, timeout: float | None = None) -> None:
        """After `connect(confirm=False)`: lets the server's `accept` return. May be repeated.

        Raises `PeerLost` if the server has gone.
        """
        check_timeout(timeout)
        await finish(self._session.confirm(), timeout)

    async def wait_closed(self, *, timeout: float | None = None) -> None:
        """Returns once either side has disconnected. Raises `PeerLost` after a reset."""
        check_timeout(timeout)
        await finish(self._session.wait_closed(), timeout)

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Disconnects and waits for the peer to do so. A timeout still frees everything."""
        check_timeout(timeout)
        await finish(self._start_close(), timeout)


class Request(asynchronous.Request[Connection], UcxRequest):
    """Its `accept` returns once the client has confirmed."""


class Listener(asynchronous.Listener[Connection]):
    async def next_request(self, *, timeout: float | None = None) -> Request:
        """Returns the request that has waited longest."""
        check_timeout(timeout)
        return Request(await finish(self._listener.next_request(), timeout), Connection, self)


async def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    peer_timeout: float = DEFAULTS.peer_timeout,
    handshake_timeout: float = DEFAULTS.handshake_timeout,
) -> Listener:
    """Listens for UCX's socket connection manager at tcp://, or for its RDMA one at rdma://."""
    check_timeout(timeout)
    options = _handshake.parse_timeouts(peer_timeout, handshake_timeout)
    listener = await finish(_handshake.start_listen(address, backlog, options), timeout)
    return Listener(listener, Connection)


async def connect(
    address: AddressLike,
    *,
    private_data: Buffer | Chooser = b"",
    source: AddressLike | None = None,
    confirm: bool = True,
    timeout: float | None = CONNECT_TIMEOUT,
    peer_timeout: float = DEFAULTS.peer_timeout,
    resolve_timeout: float = RESOLVE_TIMEOUT,
) -> Connection:
    """Returns a connection once the server at tcp:// or rdma:// has accepted.

    With `confirm=False` the server waits until the caller has read its data and calls `confirm`.
    Raises `Rejected`, a plain ConnectionRefusedError if nobody is listening, or `MessageTooLarge`.
    """
    check_timeout(timeout)
    task = _handshake.start_connect(
        address, private_data, source, confirm, peer_timeout, resolve_timeout
    )
    return Connection(await finish(task, timeout))
