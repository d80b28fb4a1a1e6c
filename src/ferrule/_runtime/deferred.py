"""A thread for the application's code, which the service thread must not wait for.

That is its log handlers and its buffers' finalizers. The thread runs only while there is work.
"""

import contextlib
import logging
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from ferrule._runtime.calls import on_service_thread

_MAX_RECORDS = 10_000  # behind a handler that is stuck; later ones are dropped
_IDLE_TIME = 0.2


class Deferred:
    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._changed = threading.Condition()
        self._running = False

    def add(self, function: Callable[..., object], *args: Any) -> None:
        """For the service thread."""
        with self._changed:
            self._calls.append((function, args))
            self._changed.notify_all()
            if not self._running:
                threading.Thread(target=self._run, name="ferrule-deferred", daemon=True).start()
                self._running = True

    def divert(self, record: logging.LogRecord) -> bool:
        """A filter for ferrule's logger."""
        if not on_service_thread():
            return True
        if len(self._calls) < _MAX_RECORDS:
            with contextlib.suppress(RuntimeError):  # no thread can be started, as at exit
                self.add(logging.getLogger(record.name).handle, record)
        return False

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls, timeout)

    def _run(self) -> None:
        while self._wait_for_call():
            try:
                self._calls[0][0](*self._calls[0][1])
            except BaseException:  # which is not logged, since a handler may be what raised it
                with contextlib.suppress(Exception):
                    traceback.print_exc()
            finally:
                self._calls.popleft()

    def _wait_for_call(self) -> bool:
        with self._changed:
            self._changed.notify_all()
            self._running = bool(self._changed.wait_for(lambda: self._calls, _IDLE_TIME))
            return self._running
