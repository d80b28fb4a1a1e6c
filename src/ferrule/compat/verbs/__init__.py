"""Connections to plain librdmacm programs: no header, and no framing.

InfiniBand and RoCE pad private data with zeros, and here the receiver sees them.
"""

import functools
from typing import Unpack

from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CONNECT_TIMEOUT, Buffer
from ferrule._progress.waiting import perform
from ferrule._protocol.rdma_headers import Header
from ferrule._transports.rdma.private_data import Chooser
from ferrule.compat._plain import opening, settings
from ferrule.compat._plain.blocking import Listener, Region, Request
from ferrule.compat._plain.blocking import VerbsConnection as Connection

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

MAX_CONNECT_DATA, MAX_ACCEPT_DATA, MAX_REJECT_DATA = Header.room


def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    **options: Unpack[settings.VerbsOptions],
) -> Listener[Connection]:
    """Listens at `host:port` for `rdma_connect`."""
    arguments = address, backlog, settings.for_verbs(options)
    wrap = functools.partial(Listener, wrap=Connection)
    return perform[opening.start_listen, arguments, timeout, wrap]


def connect(
    address: AddressLike,
    *,
    private_data: Buffer | Chooser = b"",
    source: AddressLike | None = None,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[settings.VerbsOptions],
) -> Connection:
    """Returns a connection once the server has accepted.

    Raises `Rejected` if it says no, a plain ConnectionRefusedError if nobody is listening, and
    `TransportUnavailable` if no RDMA device reaches it.
    """
    arguments = address, private_data, source, settings.for_verbs(options)
    return perform[opening.start_connect, arguments, timeout, Connection]
