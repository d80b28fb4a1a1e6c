"""Connections to libfabric's verbs provider, whose endpoint is of the type FI_EP_MSG."""

import functools
from typing import Unpack

from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CONNECT_TIMEOUT, Buffer
from ferrule._progress.waiting import perform
from ferrule._transports.rdma.private_data import Chooser
from ferrule.compat._plain import blocking, opening
from ferrule.compat._plain.blocking import Listener, Request
from ferrule.compat.libfabric._header import LibfabricHeader
from ferrule.compat.libfabric._settings import LibfabricOptions, for_libfabric
from ferrule.compat.libfabric._xrc.numbers import XrcFacts

__all__ = ["MAX_PRIVATE_DATA", "Connection", "Listener", "Request", "connect", "listen"]

MAX_PRIVATE_DATA = LibfabricHeader.room.connect


class Connection(blocking.Connection, XrcFacts):
    __doc__ = blocking.Connection.__doc__


def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    **options: Unpack[LibfabricOptions],
) -> Listener[Connection]:
    """Listens at `host:port` for `fi_connect`. With `xrc=True`, see docs/xrc.md."""
    arguments = address, backlog, for_libfabric(options)
    wrap = functools.partial(Listener, wrap=Connection)
    return perform[opening.start_listen, arguments, timeout, wrap]


def connect(
    address: AddressLike,
    *,
    private_data: Buffer | Chooser = b"",
    source: AddressLike | None = None,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[LibfabricOptions],
) -> Connection:
    """Returns a connection once the server has accepted.

    Raises `Rejected` if it says no, a plain ConnectionRefusedError if nobody is listening, and
    `TransportUnavailable` if no RDMA device reaches it.
    """
    arguments = address, private_data, source, for_libfabric(options)
    return perform[opening.start_connect, arguments, timeout, Connection]
