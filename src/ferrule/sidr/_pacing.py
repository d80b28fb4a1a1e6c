"""Keeps a burst of messages from swamping their receiver, or this service thread."""

from collections import deque
from collections.abc import Callable

from ferrule._base.operation import Operation
from ferrule._runtime.reactor import Reactor
from ferrule._runtime.tasks import Task

BURST = 64  # well under the 512 management datagrams that a port has room for
_PRESUMED_LOST = 0.3
_TICKS = 8


class Countdown:
    """A timer that also takes several turns, so that our own delay is not blamed on a peer."""

    def __init__(self, reactor: Reactor, seconds: float, call: Callable[[], object]) -> None:
        self._reactor, self._tick, self._call = reactor, seconds / _TICKS, call
        self._left = _TICKS
        self._timer = reactor.call_later(self._tick, self._count)

    def close(self) -> None:
        self._timer.cancel()

    def _count(self) -> None:
        self._left -= 1
        if self._left:
            self._timer = self._reactor.call_later(self._tick, self._count)
        else:
            self._call()


class Place:
    """One try's share of a burst, until it is closed or has gone unanswered for a while."""

    def __init__(self, reactor: Reactor, on_free: Callable[[], object]) -> None:
        self._on_free: Callable[[], object] | None = on_free
        self._countdown = Countdown(reactor, _PRESUMED_LOST, self.close)

    def close(self) -> None:
        self._countdown.close()
        on_free, self._on_free = self._on_free, None
        if on_free:
            on_free()


class Pacer:
    """Lets BURST recent tries be on their way to one address."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._free = BURST
        self._waiting: deque[Task[Place]] = deque()

    def take(self, *, repeat: bool) -> Operation[Place]:
        """First tries keep their order. Repeats go ahead, since a receiver's memory is limited."""
        task = Task(self._reactor, "", undo=Place.close)
        (self._waiting.appendleft if repeat else self._waiting.append)(task)
        self._reactor.call_soon(self._grant)  # at once, it would overtake those still waking up
        return task

    def _release(self) -> None:
        self._free += 1
        self._grant()

    def _grant(self) -> None:
        while self._free and self._waiting:
            if not (task := self._waiting.popleft()).finished:
                self._free -= 1
                task.complete(Place(self._reactor, self._release))
