from collections.abc import Callable

from ferrule._protocol.stream import Stream
from ferrule._transports.rdma.verbs import Memory, QueuePair

SEND_DEPTH: int

class RdmaStream(Stream):
    def __init__(
        self,
        pair: QueuePair,
        memory: Memory,
        probed: Memory,
        release: Callable[[], object],
        *,
        client: bool,
        slots: tuple[int, int, int],
        peer_timeout: float,
    ) -> None: ...
    @property
    def ready(self) -> bool: ...
    @property
    def ended(self) -> str: ...
    def begin(self) -> None: ...
    def await_hello(self) -> bool: ...
    def nudge(self) -> None: ...
    def end(self, reason: str) -> None: ...
