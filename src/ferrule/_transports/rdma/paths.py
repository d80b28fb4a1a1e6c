"""The InfiniBand paths that were found lately. Get it with `reactor.service(Paths)`.

Every service-id request has an id of its own, and each would ask the subnet administrator, which
is one program for the whole fabric.
"""

import time
from collections import OrderedDict

from ferrule._runtime.reactor import Reactor

LIFETIME = 5.0  # nothing says that a peer's LID has changed

Way = tuple[str, str]  # the local host and the peer's


class Paths:
    def __init__(self, reactor: Reactor) -> None:
        self._records: OrderedDict[Way, tuple[float, bytes]] = OrderedDict()

    def find(self, way: Way) -> bytes | None:
        now = time.monotonic()
        while self._records and next(iter(self._records.values()))[0] <= now:
            self._records.popitem(last=False)
        return self._records[way][1] if way in self._records else None

    def keep(self, way: Way, record: bytes) -> None:
        self._records.setdefault(way, (time.monotonic() + LIFETIME, record))

    def clear(self) -> None:
        self._records.clear()
