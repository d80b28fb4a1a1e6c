"""`ferrule.compat.libfabric` for asyncio."""

from typing import Unpack

from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CONNECT_TIMEOUT, Buffer
from ferrule._progress.awaiting import finish
from ferrule._progress.waiting import check_timeout
from ferrule._transports.rdma.private_data import Chooser
from ferrule.compat._plain import asynchronous, opening
from ferrule.compat._plain.asynchronous import Listener, Request
from ferrule.compat.libfabric import MAX_PRIVATE_DATA
from ferrule.compat.libfabric._settings import LibfabricOptions, for_libfabric
from ferrule.compat.libfabric._xrc.numbers import XrcFacts

__all__ = ["MAX_PRIVATE_DATA", "Connection", "Listener", "Request", "connect", "listen"]


class Connection(asynchronous.Connection, XrcFacts):
    __doc__ = asynchronous.Connection.__doc__


async def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    **options: Unpack[LibfabricOptions],
) -> Listener[Connection]:
    """Listens at `host:port` for `fi_connect`. With `xrc=True`, see docs/xrc.md."""
    check_timeout(timeout)
    task = opening.start_listen(address, backlog, for_libfabric(options))
    return Listener(await finish(task, timeout), Connection)


async def connect(
    address: AddressLike,
    *,
    private_data: Buffer | Chooser = b"",
    source: AddressLike | None = None,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[LibfabricOptions],
) -> Connection:
    """Returns a connection once the server has accepted."""
    check_timeout(timeout)
    task = opening.start_connect(address, private_data, source, for_libfabric(options))
    return Connection(await finish(task, timeout))
