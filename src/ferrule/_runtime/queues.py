"""A queue that the service thread fills, and from which a cancelled taker loses nothing."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ferrule._runtime.reactor import Reactor
from ferrule._runtime.tasks import Task

T = TypeVar("T")


class Queue(Generic[T]):
    """`get` is for any thread; the rest is for the service thread."""

    def __init__(self, reactor: Reactor, on_taken: Callable[[], object] | None = None) -> None:
        self.reactor = reactor
        self.items: deque[T] = deque()
        self.on_taken = on_taken
        self.on_change: Callable[[], object] = lambda: None
        self._takers: deque[Task[T]] = deque()
        self._end: BaseException | None = None

    @property
    def demand(self) -> int:
        return len(self._takers)

    def get(self, step: str, undo: Callable[[T], object] | None = None) -> Task[T]:
        task = Task(self.reactor, step, undo=undo or self.put_back)
        task.at_hand = bool(self.items or self._end)
        task.launch(self.add_taker, task)
        return task

    def add_taker(self, task: Task[Any]) -> None:
        if not task.finished:
            task.on_cancel = lambda: self._forget(task)
            self._takers.append(task)
            self._match()

    def put(self, item: T) -> None:
        self.items.append(item)
        self._match()

    def put_back(self, item: T) -> None:
        self.items.appendleft(item)
        self._match()

    def end(self, error: BaseException) -> None:
        """Takers get what is left, and then this error."""
        self._end = self._end or error
        self._match()

    def _forget(self, task: Task[T]) -> None:
        if task in self._takers:
            self._takers.remove(task)

    def _match(self) -> None:
        while self._takers and (self.items or self._end):
            task = self._takers.popleft()
            task.on_cancel = None
            if not self.items:
                assert self._end is not None
                task.fail(self._end)
            elif not task.finished:
                self._hand_over(task)
        self.on_change()

    def _hand_over(self, task: Task[T]) -> None:
        item = self.items.popleft()
        self.on_change()  # first, or the taker's selector might still find the item there
        if not task.succeed(item):
            self.items.appendleft(item)
        elif self.on_taken:
            self.on_taken()
