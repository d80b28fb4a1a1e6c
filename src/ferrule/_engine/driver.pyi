from asyncio import Future
from typing import Any

from ferrule._engine.channel import Channel
from ferrule._engine.poller import Poller
from ferrule._protocol.operation import Operation, Waiter

class Driver(Poller):
    def dispatch(self) -> None: ...

class Vigil(Waiter):
    def __init__(
        self,
        driver: Driver,
        future: Future[int],
        operations: list[Operation[Any]],
        channels: list[Channel],
    ) -> None: ...
    def expire(self) -> None: ...
    def end(self) -> None: ...
