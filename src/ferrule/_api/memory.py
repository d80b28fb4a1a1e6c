"""Buffers that a program will use again and again. Nothing here waits, so both APIs share it."""

from typing import Self

from ferrule._base.buffers import hold_all
from ferrule._base.options import Buffer


class Memory:
    """Buffers that stay alive and in place until this is closed or dropped."""

    def __init__(self, buffers: Buffer) -> None:
        self._held: object = hold_all(buffers)

    def close(self) -> None:
        """Lets go of the buffers. Transfers and regions that use them carry on."""
        self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def register(buffers: Buffer) -> Memory:
    """Checks and holds a contiguous buffer, or a list of them. It gives no peer access.

    RDMA does not use it yet: each transfer still registers its own memory with the adapter.
    """
    return Memory(buffers)
