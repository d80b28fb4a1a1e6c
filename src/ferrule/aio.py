"""ferrule for asyncio and uvloop: the same names, with whatever can wait awaited."""

from ferrule._api.aio_node import Node
from ferrule._api.aio_selector import Selector
from ferrule._api.asynchronous import (
    Connection,
    Listener,
    Operation,
    Region,
    Request,
    connect,
    listen,
    wait,
)
from ferrule._api.groups.asynchronous import Group
from ferrule._api.memory import Memory, register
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
