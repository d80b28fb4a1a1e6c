"""The wire protocols of UCX: its connection managers, and its TCP transport.

Its upper layer (UCP, and so ucxx) is not spoken. For asyncio, see `ferrule.compat.ucx.aio`.
"""

from ferrule.compat.ucx._blocking_interface import Endpoint, Interface
from ferrule.compat.ucx._blocking_manager import Connection, Listener, Request, connect, listen
from ferrule.compat.ucx._handshake import max_private_data

__all__ = [
    "Connection",
    "Endpoint",
    "Interface",
    "Listener",
    "Request",
    "connect",
    "listen",
    "max_private_data",
]
