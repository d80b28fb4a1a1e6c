"""Buffers that a program will use again and again. Both APIs share this."""

from typing import Self

from ferrule._base.options import Buffer
from ferrule._base.registry import Registration


class Memory:
    """Buffers that stay alive, in place and registered until this is closed or dropped."""

    def __init__(self, buffers: Buffer) -> None:
        self._registration = Registration(buffers)

    def close(self) -> None:
        """Lets go of the buffers. Transfers and regions that use them carry on."""
        self._registration.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def register(buffers: Buffer) -> Memory:
    """Registers a contiguous buffer, or a list of them, with the RDMA devices that are in use.

    Transfers within them then need neither a copy nor a registration. It gives no peer access.
    """
    return Memory(buffers)
