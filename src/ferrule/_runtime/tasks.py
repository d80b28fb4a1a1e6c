"""Operations that the service thread carries out, and coroutines that run on it."""

import functools
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from ferrule._base.operation import Operation
from ferrule._runtime.reactor import READABLE, WRITABLE, Reactor, Timer

T = TypeVar("T")
_HANDOVER = 1.0


class Task(Operation[T], Generic[T]):
    """Made on any thread, and ended by the service thread, where its two hooks run.

    `on_cancel` runs if the caller gives up first. `undo` gets a value that nobody will take,
    so that a connection is closed or a message goes back to its queue.
    """

    __slots__ = ("at_hand", "on_cancel", "reactor", "step", "undo")

    def __init__(
        self, reactor: Reactor, step: str, *, undo: Callable[[T], object] | None = None
    ) -> None:
        reactor.check_not_forked()
        self.reactor = reactor
        self.at_hand = False  # it has nothing to wait for but the service thread
        self.step = step  # follows "timed out"
        self.undo = undo
        self.on_cancel: Callable[[], object] | None = None

    def launch(self, function: Callable[..., object], *args: Any) -> None:
        """Queues its first step. Ctrl-C here leaves nobody to wait for it, so that cancels it."""
        try:
            self.reactor.hand_over(function, *args)
        except BaseException:
            self.abandon()
            raise

    def complete(self, value: T) -> None:
        self.on_cancel = None
        if not self.succeed(value) and self.undo:
            self.undo(value)

    def cancel(self) -> bool:
        stopped = super().cancel()
        if stopped:
            self.reactor.call_soon(self._cancelled)
        return stopped

    def give_back(self) -> None:
        undo, self.undo = self.undo, None
        if undo and self.error is None:
            self.reactor.call_soon(undo, self.value)

    def patience(self, limit: float) -> float:
        return max(limit, _HANDOVER) if self.at_hand else limit

    def describe(self) -> str:
        return self.step

    def _cancelled(self) -> None:
        hook, self.on_cancel = self.on_cancel, None
        if hook:
            hook()


def submit(
    reactor: Reactor,
    step: str,
    function: Callable[[], T],
    *,
    undo: Callable[[T], object] | None = None,
) -> Task[T]:
    """Calls `function` on the service thread, from any thread, unless cancelled before."""
    task = Task(reactor, step, undo=undo)
    task.at_hand = True

    def run() -> None:
        if task.finished:
            return
        try:
            value = function()
        except Exception as error:
            task.fail(detached(error))
        else:
            task.complete(value)

    task.launch(run)
    return task


def detached(error: Exception) -> Exception:
    """Drops the frames of an expected error, which would keep sockets alive. A bug keeps them."""
    if isinstance(error, OSError):
        error.__context__ = None
        return error.with_traceback(None)
    return error


class Pause:
    """What a job's coroutine awaits: a descriptor, an operation or a delay."""

    __slots__ = ("delay", "events", "fd", "operation")

    def __init__(
        self,
        fd: int = -1,
        events: int = 0,
        operation: Operation[Any] | None = None,
        delay: float | None = None,
    ) -> None:
        self.fd, self.events, self.operation, self.delay = fd, events, operation, delay

    def __await__(self) -> Generator["Pause", None, None]:
        yield self


def readable(fd: int) -> Pause:
    """May resume early, so try again in a loop."""
    return Pause(fd, READABLE)


def writable(fd: int) -> Pause:
    return Pause(fd, WRITABLE)


def sleep(seconds: float) -> Pause:
    return Pause(delay=seconds)


async def outcome(operation: Operation[T], timeout: float | None = None) -> T:
    """Waits in a job for an operation, which is abandoned if the job is."""
    try:
        if not operation.finished:
            await Pause(operation=operation, delay=timeout)
    except BaseException:
        operation.abandon()
        raise
    if not operation.finished and operation.cancel():
        raise TimeoutError(f"timed out after {timeout:g} s {operation.describe()}")
    return operation.result()


class Job(Task[T]):
    """A task whose steps are a coroutine. Cancelling closes it, which runs its `finally`s."""

    __slots__ = ("_coroutine", "_pause", "_timer")

    def __init__(
        self, reactor: Reactor, step: str, *, undo: Callable[[T], object] | None = None
    ) -> None:
        Task.__init__(self, reactor, step, undo=undo)
        self._coroutine: Coroutine[Pause, None, T] | None = None
        self._pause: Pause | None = None
        self._timer: Timer | None = None

    def start(self, coroutine: Coroutine[Any, None, T]) -> "Job[T]":
        """From any thread."""
        self._coroutine = coroutine
        self.on_cancel = self._stop
        self.launch(self._resume, None)
        return self

    def start_now(self, coroutine: Coroutine[Any, None, T]) -> "Job[T]":
        """On the service thread. It runs up to its first pause, so it is sure to clean up."""
        self._coroutine = coroutine
        self.on_cancel = self._stop
        self._resume(None)
        return self

    def _resume(self, pause: Pause | None) -> None:
        if pause is not self._pause or self._coroutine is None or self.finished:
            return
        if pause is not None:
            self._end_pause()
        try:
            self._begin_pause(self._coroutine.send(None))
        except StopIteration as stop:
            self._coroutine = None
            self.complete(stop.value)
        except Exception as error:
            self.on_cancel = None
            self._stop()
            self.fail(detached(error))

    def _begin_pause(self, pause: Pause) -> None:
        resume = functools.partial(self._resume, pause)
        self._pause = pause
        if pause.fd >= 0:
            self.reactor.watch(pause.fd, pause.events, resume)
        if pause.delay is not None:
            self._timer = self.reactor.call_later(pause.delay, resume)
        if pause.operation is not None:
            when_finished(self.reactor, pause.operation, resume)

    def _end_pause(self) -> None:
        if self._pause is not None:
            self.reactor.unwatch(self._pause.fd)
        if self._timer is not None:
            self._timer.cancel()
        self._pause = self._timer = None

    def _stop(self) -> None:
        self._end_pause()
        coroutine, self._coroutine = self._coroutine, None
        if coroutine is not None:
            coroutine.close()


def when_finished(reactor: Reactor, operation: Operation[Any], call: Callable[[], object]) -> None:
    """Calls `call` on the service thread once the operation has ended."""
    operation.add_callback(reactor.deferred(call))
