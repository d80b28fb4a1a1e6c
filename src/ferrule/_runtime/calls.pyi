from collections import deque
from collections.abc import Callable
from typing import Any

class Calls:
    bell: int
    asleep: bool
    def __init__(self, bell: int) -> None: ...
    @property
    def queue(self) -> deque[tuple[Callable[..., object], tuple[Any, ...]]]: ...
    def add(self, function: Callable[..., object], *args: Any) -> None: ...
