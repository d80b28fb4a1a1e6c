from collections.abc import Callable

from ferrule._protocol.link import Link
from ferrule._transports.rdma.verbs import Memory, QueuePair

SEND_DEPTH: int

class RdmaLink(Link):
    greeted: bool
    def __init__(
        self,
        pair: QueuePair,
        memory: Memory,
        release: Callable[[], object],
        *,
        client: bool,
        software: bool,
        slots: int,
        slot_size: int,
        piece_size: int,
        read_size: int,
        max_loan: int,
        peer_timeout: float,
    ) -> None: ...
    def greet(self) -> None: ...
    def await_greeting(self) -> bool: ...
    def nudge(self) -> None: ...
    def end(self, reason: str) -> None: ...
