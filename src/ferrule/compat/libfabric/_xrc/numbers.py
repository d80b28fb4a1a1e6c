"""What an application can learn about an XRC connection."""

from typing import NamedTuple

from ferrule._base.errors import Error
from ferrule.compat._plain.shared import ConnectionBase


class XrcNumbers(NamedTuple):
    sending_pair: int
    peer_target: int
    queue: int
    peer_queue: int


class XrcFacts(ConnectionBase):
    def xrc_numbers(self) -> XrcNumbers:
        """The queue pairs that carry what this side sends, and the two shared receive queues.

        Raises `ferrule.Error` unless the connection was made with `xrc=True`.
        """
        numbers: XrcNumbers | None = getattr(self._inner, "numbers", None)
        if numbers is None:
            raise Error(f"the connection to {self.peer_address} is not XRC; ask with xrc=True")
        return numbers
