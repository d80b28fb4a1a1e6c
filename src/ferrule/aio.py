"""ferrule for asyncio and uvloop: the same names, with whatever can wait awaited."""

from ferrule._address import Address
from ferrule._aio_node import Node
from ferrule._errors import (
    AccessDenied,
    AuthenticationError,
    BufferTooSmall,
    Closed,
    Error,
    MessageTooLarge,
    PeerLost,
    ProtocolError,
    Rejected,
    TransportUnavailable,
)
from ferrule._fronts.asynchronous import (
    Connection,
    Listener,
    Operation,
    Region,
    Request,
    connect,
    listen,
    wait,
)
from ferrule._fronts.shared import ANY

__all__ = [
    "ANY",
    "AccessDenied",
    "Address",
    "AuthenticationError",
    "BufferTooSmall",
    "Closed",
    "Connection",
    "Error",
    "Listener",
    "MessageTooLarge",
    "Node",
    "Operation",
    "PeerLost",
    "ProtocolError",
    "Region",
    "Rejected",
    "Request",
    "TransportUnavailable",
    "connect",
    "listen",
    "wait",
]
