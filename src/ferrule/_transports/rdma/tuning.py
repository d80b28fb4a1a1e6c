"""What the application and ferrule choose about an id's route and its queue pair."""

from typing import NamedTuple

from ferrule._base.options import RESOLVE_TIMEOUT, Options

# 4.096 µs times two to this power, so a lost packet is sent again after 1.07 s. Less would give
# up on an outage sooner, since there are only eight tries.
ACK_TIMEOUT = 18
ROUTE_TRIES = 3
# The kernel misses an ARP reply that comes very soon, until the timeout. So the first are short.
_FIRST_ADDRESS_TIMEOUTS_MS = (20, 100, 400, 1500)


class Tuning(NamedTuple):
    traffic_class: int | None = None  # the port's own
    resolve_timeout: float = RESOLVE_TIMEOUT

    @classmethod
    def of(cls, options: Options) -> "Tuning":
        return cls(options.traffic_class)

    def address_timeouts(self) -> list[int]:
        """In milliseconds, for each try. Together they make up the timeout."""
        left, tries = self._milliseconds, []
        for timeout in _FIRST_ADDRESS_TIMEOUTS_MS:
            if timeout < left:
                tries.append(timeout)
                left -= timeout
        return [*tries, left]

    def route_timeouts(self) -> list[int]:
        """Each try has all of it, since a busy subnet administrator answers late or never."""
        return [self._milliseconds] * ROUTE_TRIES

    @property
    def _milliseconds(self) -> int:
        return max(1, round(min(self.resolve_timeout * 1000, 2**31 - 1)))


DEFAULT_TUNING = Tuning()
