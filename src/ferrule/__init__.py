"""Connections and messages over RDMA, shared memory and TCP. For asyncio, see `ferrule.aio`."""

from typing import TYPE_CHECKING

from ferrule._api.blocking import (
    Connection,
    Listener,
    Operation,
    Region,
    Request,
    connect,
    listen,
    wait,
)
from ferrule._api.groups.blocking import Group
from ferrule._api.memory import Memory, register
from ferrule._api.node import Node
from ferrule._api.selector import Selector
from ferrule._api.shared import ANY
from ferrule._base.address import Address
from ferrule._base.errors import (
    AccessDenied,
    AuthenticationError,
    BufferTooSmall,
    Closed,
    Error,
    GroupBroken,
    MessageTooLarge,
    Mismatch,
    PeerLost,
    ProtocolError,
    Rejected,
    TransportUnavailable,
    Withdrawn,
)

__version__ = "0.2.0"
__all__ = [
    "ANY",
    "AccessDenied",
    "Address",
    "AuthenticationError",
    "BufferTooSmall",
    "Closed",
    "Connection",
    "Error",
    "Group",
    "GroupBroken",
    "Listener",
    "Memory",
    "MessageTooLarge",
    "Mismatch",
    "Node",
    "Operation",
    "PeerLost",
    "ProtocolError",
    "Region",
    "Rejected",
    "Request",
    "Selector",
    "TransportUnavailable",
    "Withdrawn",
    "connect",
    "listen",
    "register",
    "wait",
]

if TYPE_CHECKING:
    from ferrule import aio as aio
else:

    def __getattr__(name: str) -> object:
        """Importing asyncio takes longer than all the rest, so `aio` waits for its first use."""
        if name != "aio":
            raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
        import ferrule.aio

        return ferrule.aio
