from typing import Any

from ferrule._base.operation import Operation
from ferrule._base.options import Buffer
from ferrule._progress.channel import Channel

class Exposure(Operation[None]):
    @property
    def key(self) -> bytes: ...
    @property
    def size(self) -> int: ...
    @property
    def writable(self) -> bool: ...
    def revoke(self) -> None: ...

def start_access(
    channel: Channel, key: bytes, buffer: Buffer, offset: int, writing: bool
) -> Operation[None]: ...
def start_batch(
    channel: Channel,
    key: bytes,
    offsets: Any,
    size: Any,
    buffers: Buffer,
    at: Any,
    notify: Buffer | None,
    tag: int,
    writing: bool,
) -> Operation[None]: ...
def expose(channel: Channel, buffers: Buffer, writable: bool) -> Exposure: ...
