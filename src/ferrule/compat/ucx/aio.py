"""`ferrule.compat.ucx` for asyncio: the same names, with whatever can wait awaited."""

from ferrule.compat.ucx._aio_interface import Endpoint, Interface
from ferrule.compat.ucx._aio_manager import Connection, Listener, Request, connect, listen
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
