"""Threads that complete futures, and so run the program's callbacks.

One thread at a time waits for every unfinished call. A callback may itself wait for a future, as
PowerSGD's does, so before running any the thread leaves the waiting to another.
"""

import atexit
import os
import threading
from typing import Any, Protocol

import ferrule


class Pending(Protocol):
    def unfinished(self) -> ferrule.Operation[Any] | None: ...
    def settle(self) -> None: ...


class _Finisher:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._selector: ferrule.Selector | None = None
        self._waiting: dict[ferrule.Operation[Any], Pending] = {}  # oldest first
        self._threads: list[threading.Thread] = []
        self._free = 0  # threads that are not in a callback
        self._has_leader = self._stopping = False

    def add(self, work: Pending) -> None:
        with self._changed:
            if not self._stopping and self._watch(work):
                self._ensure_leader()
                return
        work.settle()

    def stop(self) -> None:
        """A daemon thread that is inside PyTorch when Python ends aborts the process."""
        with self._changed:
            self._stopping = True
            left, self._waiting = self._waiting, {}
            if self._selector is not None:
                self._selector.close()
            self._changed.notify_all()
        for work in left.values():
            work.settle()
        for thread in self._threads:
            thread.join()

    def _watch(self, work: Pending) -> bool:
        if (operation := work.unfinished()) is None:
            return False
        if self._selector is None:
            self._selector = ferrule.Selector()
        self._selector.register(operation)
        self._waiting[operation] = work
        return True

    def _ensure_leader(self) -> None:
        if self._has_leader or not self._waiting:
            return
        if self._free:
            self._changed.notify()
            return
        thread = threading.Thread(target=self._run, name="ferrule-futures", daemon=True)
        thread.start()
        self._threads.append(thread)
        self._free += 1

    def _run(self) -> None:
        while not self._stopping:
            if (work := self._next()) is not None:
                try:
                    work.settle()
                finally:
                    work = None
                    with self._changed:
                        self._free += 1

    def _next(self) -> Pending | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopping or (self._waiting and not self._has_leader)
            )
            self._has_leader, selector = True, self._selector
        assert selector is not None
        try:
            ready = set(selector.select())
        except ferrule.Closed:
            return None
        with self._changed:
            self._has_leader = False
            operation = next((each for each in self._waiting if each in ready), None)
            if operation is None:
                return None
            selector.unregister(operation)
            if self._watch(work := self._waiting.pop(operation)):
                return None
            self._free -= 1
            self._ensure_leader()
            return work


def add(work: Pending) -> None:
    """Settles it on one of these threads, once it has finished."""
    _finisher.add(work)


def _reset() -> None:
    global _finisher
    _finisher = _Finisher()


_finisher = _Finisher()
os.register_at_fork(after_in_child=_reset)
atexit.register(lambda: _finisher.stop())
