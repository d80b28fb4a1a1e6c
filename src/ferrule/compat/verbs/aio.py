"""`ferrule.compat.verbs` for asyncio."""

from typing import Unpack

from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CONNECT_TIMEOUT, Buffer
from ferrule._progress.awaiting import finish
from ferrule._progress.waiting import check_timeout
from ferrule._transports.rdma.private_data import Chooser
from ferrule.compat._plain import opening, settings
from ferrule.compat._plain.asynchronous import Listener, Region, Request
from ferrule.compat._plain.asynchronous import VerbsConnection as Connection
from ferrule.compat.verbs import MAX_ACCEPT_DATA, MAX_CONNECT_DATA, MAX_REJECT_DATA

__all__ = [
    "MAX_ACCEPT_DATA",
    "MAX_CONNECT_DATA",
    "MAX_REJECT_DATA",
    "Connection",
    "Listener",
    "Region",
    "Request",
    "connect",
    "listen",
]


async def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    **options: Unpack[settings.VerbsOptions],
) -> Listener[Connection]:
    """Listens at `host:port` for `rdma_connect`."""
    check_timeout(timeout)
    task = opening.start_listen(address, backlog, settings.for_verbs(options))
    return Listener(await finish(task, timeout), Connection)


async def connect(
    address: AddressLike,
    *,
    private_data: Buffer | Chooser = b"",
    source: AddressLike | None = None,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[settings.VerbsOptions],
) -> Connection:
    """Returns a connection once the server has accepted."""
    check_timeout(timeout)
    task = opening.start_connect(address, private_data, source, settings.for_verbs(options))
    return Connection(await finish(task, timeout))
