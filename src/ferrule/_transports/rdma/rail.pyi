from ferrule._transports.rdma.pins import Pins
from ferrule._transports.rdma.stream import RdmaStream

class Rail:
    index: int
    stream: RdmaStream
    def __init__(
        self, index: int, stream: RdmaStream, pins: Pins, pace: tuple[int, int, int, bool]
    ) -> None: ...
    @property
    def dropped(self) -> bool: ...
