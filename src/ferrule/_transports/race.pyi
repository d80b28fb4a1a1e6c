from enum import IntEnum

class Way(IntEnum):
    USUAL = 0
    RIVAL = 1

class Race:
    @property
    def leader(self) -> Way: ...
    @property
    def running(self) -> Way: ...
    def record(self, size: int, seconds: float) -> None: ...
