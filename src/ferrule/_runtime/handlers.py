"""Runs the application's message handlers, one at a time and in order of arrival.

They never run on the service thread, so a handler may block, send and flush. The blocking API
gives them a thread, and asyncio runs them on the application's loop.
"""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from ferrule._base.operation import Operation
from ferrule._base.options import check_count
from ferrule._runtime.reactor import Reactor, log

if TYPE_CHECKING:
    import asyncio

Handler: TypeAlias = Callable[[bytes], object]

IDS = 32
BACKLOG_BYTES = 16 << 20
_OVERHEAD = 128  # charged for each message, so that empty ones are bounded too
_LOOP_BUDGET = 0.001

_inside: contextvars.ContextVar["Handlers | None"] = contextvars.ContextVar("inside", default=None)


def check_id(value: Any) -> int:
    if isinstance(value, int) and not 0 <= value < IDS:
        raise ValueError(f"a message id is from 0 to {IDS - 1}, not {value}")
    return check_count("a message id", value, 0)


class Handlers:
    """`deliver` is for the service thread; the rest is for any thread.

    To push back, the owner stops taking messages in while `full` is true. `on_room` is then
    called on the service thread once half of the backlog has been handled.
    """

    def __init__(
        self,
        reactor: Reactor,
        loop: "asyncio.AbstractEventLoop | None" = None,
        *,
        limit: int = BACKLOG_BYTES,
        on_room: Callable[[], object] = lambda: None,
    ) -> None:
        self.limit = limit
        self.on_room = on_room
        self.backlog = 0  # in bytes
        self.full = False
        self._reactor = reactor
        self._loop = loop
        self._table: dict[int, Handler] = {}
        self._messages: deque[tuple[int, bytes, object]] = deque()
        self._changed = threading.Condition()
        self._running = False  # the thread or the task exists
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        self._stopped: list[Operation[None]] = []

    @property
    def called_from_handler(self) -> bool:
        return _inside.get() is self

    def on(self, id: int, handler: Handler | None) -> None:
        """Sets, replaces or with None removes the handler for an id."""
        self._reactor.check_not_forked()
        id = check_id(id)
        if handler is None:
            self._table.pop(id, None)
            return
        if not callable(handler):
            raise TypeError(f"a handler must be callable, not {type(handler).__name__}")
        if self._loop is None and _is_coroutine_function(handler):
            raise TypeError("an async handler needs an event loop; use the aio module")
        with self._changed:
            if self._closed:
                return
            if self._loop is None and not self._running:
                threading.Thread(target=self._work, name="ferrule-handlers", daemon=True).start()
                self._running = True
            self._table[id] = handler

    def deliver(self, id: int, payload: bytes, peer: object) -> None:
        """Queues a message, even when full. One without a handler is logged and dropped."""
        with self._changed:
            if self._closed:
                return
            if id in self._table:
                self._messages.append((id, payload, peer))
                self.backlog += len(payload) + _OVERHEAD
                self.full = self.full or self.backlog >= self.limit
                self._wake()
                return
        _log_dropped(id, peer)

    def close(self, *, wait: bool = True) -> Operation[None]:
        """Drops the backlog; no handler starts after this.

        The operation ends when the running handler has returned. A handler cannot wait for
        itself, so pass `wait=not called_from_handler`, as read on the thread that closes.
        """
        stopped: Operation[None] = Operation()
        with self._changed:
            self._drop_all()
            if self._running and wait:
                self._stopped.append(stopped)
            else:
                stopped.succeed(None)
        return stopped

    def _drop_all(self) -> None:
        self._closed = True
        self._messages.clear()
        self._table.clear()
        self.backlog = 0
        self._make_room()
        self._changed.notify()

    def _wake(self) -> None:
        if self._loop is None:
            self._changed.notify()
        elif not self._running:
            try:
                self._loop.call_soon_threadsafe(self._start_task, context=contextvars.Context())
                self._running = True
            except RuntimeError:  # the loop is closed
                self._drop_all()

    def _make_room(self) -> None:
        if self.full and self.backlog <= self.limit // 2:
            self.full = False
            self._reactor.call_soon(self.on_room)

    def _take(self) -> tuple[int, bytes, object] | None:
        """None tells the thread or the task to end."""
        with self._changed:
            while self._loop is None and not self._messages and not self._closed:
                self._changed.wait()
            if not self._messages:
                self._running = False
                while self._stopped:
                    self._stopped.pop().succeed(None)
                return None
            message = self._messages.popleft()
            self.backlog -= len(message[1]) + _OVERHEAD
            self._make_room()
            return message

    def _call(self, id: int, payload: bytes, peer: object) -> object:
        if (handler := self._table.get(id)) is not None:
            return handler(payload)
        if not self._closed:
            _log_dropped(id, peer)
        return None

    def _work(self) -> None:
        _inside.set(self)
        while message := self._take():
            try:
                self._call(*message)
            except BaseException:  # even SystemExit, which would only end this thread
                _log_raised(message[0], message[2])

    def _start_task(self) -> None:
        assert self._loop is not None
        self._task = self._loop.create_task(self._work_on_loop(), name="ferrule-handlers")
        self._task.add_done_callback(self._task_ended)

    def _task_ended(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled() or task.exception():  # the loop is being shut down
            self.close(wait=False)
            self._take()

    async def _work_on_loop(self) -> None:
        import asyncio

        _inside.set(self)
        yield_at = time.monotonic() + _LOOP_BUDGET
        while message := self._take():
            try:
                if isinstance(result := self._call(*message), Awaitable):
                    await result
            except (Exception, asyncio.CancelledError):
                if self._task is not None and self._task.cancelling():
                    raise
                _log_raised(message[0], message[2])
            if time.monotonic() > yield_at:
                await asyncio.sleep(0)
                yield_at = time.monotonic() + _LOOP_BUDGET


def _is_coroutine_function(handler: Handler) -> bool:
    import inspect  # slow to load, and needed only here

    return inspect.iscoroutinefunction(handler)


def _log_dropped(id: int, peer: object) -> None:
    log.warning("%s: dropped a message, since id %d has no handler", peer, id)


def _log_raised(id: int, peer: object) -> None:
    log.exception("%s: the handler for id %d raised", peer, id)
