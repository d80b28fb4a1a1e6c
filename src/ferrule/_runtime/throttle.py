"""Warnings that a peer can cause at will, and so must not be able to flood the log with."""

import math
import time

from ferrule._runtime.reactor import log

WARNING_INTERVAL = 60.0


class ThrottledWarning:
    """One warning in each interval. The others are logged as information, and counted."""

    def __init__(self) -> None:
        self._last_warning = -math.inf
        self._held_back = 0

    def log(self, message: str, *args: object) -> None:
        now = time.monotonic()
        if now - self._last_warning < WARNING_INTERVAL:
            self._held_back += 1
            log.info(message, *args)
            return
        count, self._held_back, self._last_warning = self._held_back, 0, now
        log.warning(message + (f" ({count} more since the last warning)" if count else ""), *args)
