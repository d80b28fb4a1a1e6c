"""The service thread: its descriptors, timers and queue of calls, and what fork and exit do.

State machines written in Python run only here. So they need no locks, and Ctrl-C, which Python
raises in the main thread, cannot interrupt one halfway. Nothing that runs here may block.
"""

import atexit
import functools
import heapq
import logging
import math
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ferrule._base.errors import Error, inherited_error
from ferrule._base.operation import Operation
from ferrule._runtime import exiting
from ferrule._runtime.calls import Calls
from ferrule._runtime.deferred import Deferred
from ferrule._runtime.forking import gate

log = logging.getLogger("ferrule")
log.addHandler(logging.NullHandler())

READABLE, WRITABLE = 1, 4  # EPOLLIN and EPOLLOUT, which gevent takes out of `select`
EXIT_DEADLINE = 2.0


class Resource(Protocol):
    """Something open that has to be dealt with at exit and after a fork."""

    def shutdown(self) -> Operation[Any] | None:
        """At exit, on the service thread: closes, and returns what is worth a short wait."""

    def disown(self) -> None:
        """In a forked child: closes descriptors, and does nothing that others could see."""


class Closable(Protocol):
    def close(self) -> None: ...


ClosableT = TypeVar("ClosableT", bound=Closable)
ServiceT = TypeVar("ServiceT")


class Timer:
    __slots__ = ("call", "when")

    def __init__(self, when: float, call: Callable[[], object]) -> None:
        self.when = when
        self.call: Callable[[], object] | None = call

    def __lt__(self, other: "Timer") -> bool:
        return self.when < other.when

    def cancel(self) -> None:
        self.call = None


class Reactor:
    """Only call_soon, hand_over, defer, deferred and check_not_forked are for any thread."""

    def __init__(self) -> None:
        self.inherited = False
        self.resources: set[Resource] = set()
        self._services: dict[Callable[[Reactor], Any], Any] = {}
        self._closables: set[weakref.ref[Closable]] = set()
        self._timers: list[Timer] = []
        self._prune_at = 64
        self._watched: dict[int, Callable[[], object]] = {}
        self._epoll = select.epoll()
        self._calls = Calls(self._epoll.fileno())
        # Takes no lock, so finalizers may use it. Does nothing in a forked child.
        self.call_soon = self._calls.add
        self.hand_over = self._calls.hand_over
        self._deferred = Deferred()
        # The same, for a call that may run the application's code.
        self.defer = functools.partial(self.call_soon, self._deferred.add)
        try:
            threading.Thread(target=self._run, name="ferrule", daemon=True).start()
        except BaseException:
            # After Ctrl-C the thread may be running. The descriptors close when it has ended.
            self.call_soon(sys.exit)
            raise

    def check_not_forked(self) -> None:
        if self.inherited:
            raise inherited_error()

    def deferred(self, call: Callable[[], object]) -> Callable[[], object]:
        """A function that queues `call`, and runs no Python code to do so."""
        return functools.partial(self.call_soon, call)

    def call_later(self, delay: float, call: Callable[[], object]) -> Timer:
        if len(self._timers) > self._prune_at:
            self._timers[:] = sorted(timer for timer in self._timers if timer.call)
            self._prune_at = 64 + 2 * len(self._timers)
        timer = Timer(time.monotonic() + delay, call)
        heapq.heappush(self._timers, timer)
        return timer

    def watch(self, fd: int, events: int, call: Callable[[], object]) -> None:
        """Calls `call` while `fd` is ready, and now and then when it is not."""
        (self._epoll.modify if fd in self._watched else self._epoll.register)(fd, events)
        self._watched[fd] = call

    def unwatch(self, fd: int) -> None:
        """Must come before the descriptor is closed."""
        if self._watched.pop(fd, None):
            self._epoll.unregister(fd)

    def own(self, closable: ClosableT) -> ClosableT:
        """Has a forked child close this socket, lest it hide our death."""
        self._closables.add(weakref.ref(closable, self._closables.discard))
        return closable

    def service(self, make: Callable[["Reactor"], ServiceT]) -> ServiceT:
        """The one object that `make` gives for this process, made on first need."""
        if make not in self._services:
            self._services[make] = make(self)
        service: ServiceT = self._services[make]
        return service

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        timers = self._timers
        while True:
            while timers and not timers[0].call:
                heapq.heappop(timers)
            ready = self._calls.sleep(timers[0].when - time.monotonic() if timers else math.inf)
            gate.give_way()
            with gate.turn:
                self._take_turn(ready)

    def _take_turn(self, ready: list[int]) -> None:
        for fd in ready:
            if call := self._watched.get(fd):
                _call_logged(call, ())
        now = time.monotonic()
        while self._timers and self._timers[0].when <= now:
            if call := heapq.heappop(self._timers).call:
                _call_logged(call, ())
        for _ in range(len(self._calls.queue)):
            _call_logged(*self._calls.queue.popleft())

    def _shut_down(self) -> None:
        ended = threading.Semaphore(0)
        pending: list[Operation[Any]] = []

        def close_all() -> None:
            try:
                for resource in list(self.resources):
                    if operation := resource.shutdown():
                        pending.append(operation)
                        operation.add_callback(ended.release)
            finally:
                pending.remove(start)
                ended.release()

        start: Operation[None] = Operation()
        pending.append(start)
        deadline = time.monotonic() + EXIT_DEADLINE
        self.call_soon(close_all)
        while not all(operation.finished for operation in pending[:]):
            if not ended.acquire(timeout=max(0.0, deadline - time.monotonic())):
                break
        self._deferred.flush(EXIT_DEADLINE)

    def _disown(self) -> None:
        self.inherited = True
        for resource in list(self.resources):
            resource.disown()
        for reference in list(self._closables):
            if (closable := reference()) is not None:
                closable.close()
        self._epoll.close()


_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_current: Reactor | None = None
_starting = threading.RLock()


def _call_logged(function: Callable[..., object], args: tuple[Any, ...]) -> None:
    try:
        function(*args)
    except Exception:
        log.exception("internal error in %r", function)


def get_reactor() -> Reactor:
    """This process's reactor, which starts on first need."""
    global _current
    _refuse_green_threads()
    if _current is None:
        with _starting:
            if _current is None:
                _current = Reactor()
                exiting.at_exit(_current._shut_down)
    return _current


def _refuse_green_threads() -> None:
    """They replace threads, sockets and epoll, and a wait of ours would stop all of them."""
    for library, module, ask in (
        ("gevent", "gevent.monkey", "is_module_patched"),
        ("eventlet", "eventlet.patcher", "is_monkey_patched"),
    ):
        is_patched = getattr(sys.modules.get(module), ask, None)
        if is_patched and any(map(is_patched, ("thread", "threading", "socket", "select"))):
            raise Error(
                f"ferrule does not work after {library}'s monkey-patching; "
                "use it in a process that is not patched"
            )


def _divert(record: logging.LogRecord) -> bool:
    return _current is None or _current._deferred.divert(record)


def _flush_log() -> None:
    if _current is not None:
        _current._deferred.flush(EXIT_DEADLINE)


def _after_fork_in_child() -> None:
    global _current, _starting
    gate.reset()
    parents, _current, _starting = _current, None, threading.RLock()
    if parents is not None:
        parents._disown()


log.addFilter(_divert)
atexit.register(_flush_log)  # before the logging module closes its handlers
os.register_at_fork(
    before=gate.before_fork, after_in_parent=gate.after_fork, after_in_child=_after_fork_in_child
)
