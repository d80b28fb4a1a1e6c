"""Runs a limited number of errands at once, starts the rest in order, and flushes them."""

import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from ferrule._base.errors import fresh_copy
from ferrule._runtime.reactor import Reactor
from ferrule._runtime.tasks import Job, Task, when_finished

T = TypeVar("T")

_FAILURES_KEPT = 1024


class Errand(Job[T], Generic[T]):
    """A request or a message. `steps` is called when its turn comes."""

    serial = 0
    cancelled = False
    reported = False  # somebody has seen how it ended, or is waiting to

    def __init__(
        self, reactor: Reactor, step: str, steps: "Callable[[Errand[T]], Coroutine[Any, None, T]]"
    ) -> None:
        super().__init__(reactor, step)
        self.steps = steps
        self.admission: Task[None] | None = None  # ends when its turn comes

    def cancel(self) -> bool:
        if not self.finished:
            self.cancelled = True
        return super().cancel()

    def result(self) -> T:
        self.reported = True
        return super().result()

    def let_go(self) -> None:
        """Frees whatever its steps hold."""
        self._stop()

    def abort(self, error: OSError) -> None:
        self.let_go()
        self.fail(error)
        if self.admission and self.admission.fail(error):
            self.reported = True


class Flush(Task[None]):
    before = 0  # the serial of the first errand that it does not wait for
    failure: BaseException | None = None


class Quota:
    """`add`, `add_if_room`, `flush` and `refuse` are for any thread; the rest are not."""

    def __init__(self, reactor: Reactor, size: int) -> None:
        self.reactor, self.size = reactor, size
        self.error: OSError | None = None  # why nothing more is taken
        self.running: OrderedDict[Errand[Any], None] = OrderedDict()
        self.on_progress: Callable[[], object] = lambda: None
        self._waiting: OrderedDict[Errand[Any], None] = OrderedDict()
        self._unfinished: dict[Errand[Any], None] = {}  # with those on their way to this thread
        self._adding = threading.RLock()
        self._serials = itertools.count()
        self._flushes: deque[Flush] = deque()
        self._failed: list[Errand[Any]] = []

    def add(self, errand: Errand[Any]) -> None:
        with self._adding:
            if self.error:
                raise fresh_copy(self.error)
            self._unfinished[errand] = None
            self.reactor.call_soon(self._arrive, errand)

    def add_if_room(self, errand: Errand[Any]) -> bool:
        with self._adding:
            if len(self._unfinished) >= self.size and not self.error:
                return False
            self.add(errand)
            return True

    def flush(self, step: str) -> Task[None]:
        """Ends after every earlier errand, with the first failure that nobody has seen."""
        flush = Flush(self.reactor, step)
        with self._adding:
            if self.error:
                raise fresh_copy(self.error)
            self.reactor.call_soon(self._add_flush, flush)
        return flush

    def refuse(self, error: OSError) -> None:
        with self._adding:
            self.error = self.error or error

    def abort_waiting(self) -> None:
        """After `refuse`: ends those whose caller is still waiting for room."""
        assert self.error is not None
        for errand in list(self._waiting):
            if errand.admission:
                errand.abort(self.error)

    def abort(self) -> None:
        """After `refuse`: ends every errand and every flush."""
        assert self.error is not None
        for errand in list(self._unfinished):
            errand.abort(self.error)
        while self._flushes:
            self._flushes.popleft().fail(self.error)

    def unreported(self) -> list[Errand[Any]]:
        """What has failed or not yet ended, and no caller knows."""
        errands = [*self._failed, *self._unfinished]
        return [errand for errand in errands if not (errand.reported or errand.cancelled)]

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def _arrive(self, errand: Errand[Any]) -> None:
        errand.serial = next(self._serials)
        self._waiting[errand] = None
        if errand.admission:
            errand.admission.on_cancel = errand.cancel
            if errand.admission.finished:
                errand.cancel()
        when_finished(self.reactor, errand, lambda: self._ended(errand))
        self._start_waiting()

    def _start_waiting(self) -> None:
        while self._waiting and len(self.running) < self.size:
            errand, _ = self._waiting.popitem(last=False)
            self.running[errand] = None
            if errand.admission and not errand.admission.succeed(None):
                errand.cancel()
            if not errand.finished:
                errand.start_now(errand.steps(errand))

    def _ended(self, errand: Errand[Any]) -> None:
        errand.let_go()  # before its place is taken, even if it was cancelled a moment ago
        self.running.pop(errand, None)
        self._waiting.pop(errand, None)
        del self._unfinished[errand]
        if errand.error is not None and not (errand.cancelled or errand.reported):
            self._keep(errand)
        self._start_waiting()
        self._finish_flushes()
        self.on_progress()

    def _keep(self, failed: Errand[Any]) -> None:
        if len(self._failed) >= _FAILURES_KEPT:
            self._failed = [errand for errand in self._failed if not errand.reported]
            del self._failed[_FAILURES_KEPT // 2 :]
        self._failed.append(failed)

    def _add_flush(self, flush: Flush) -> None:
        flush.before = next(self._serials)
        self._flushes = deque(other for other in self._flushes if not other.finished)
        self._flushes.append(flush)
        self._finish_flushes()

    def _finish_flushes(self) -> None:
        oldest = next(iter(self.running or self._waiting), None)
        while self._flushes and (oldest is None or self._flushes[0].before < oldest.serial):
            flush = self._flushes.popleft()
            failed = [e for e in self._failed if e.serial < flush.before and not e.reported]
            error = flush.failure or (min(failed, key=lambda e: e.serial).error if failed else None)
            if error is None:
                flush.succeed(None)
            elif flush.fail(error):
                for errand in failed:
                    errand.reported = True
                for later in self._flushes:
                    later.failure = error
