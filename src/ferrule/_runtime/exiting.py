"""Finds out when a program is ending, and whether that is by an exception.

Nothing here depends on when ferrule was imported or first used.
"""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ferrule._base.errors import Closed

_note_exception: Callable[[str | None], None]
_close_now: Callable[[int], None]
_dying = threading.local()  # `of` names the exception that is ending this thread or worker


def set_closer(note: Callable[[str | None], None], close_now: Callable[[int], None]) -> None:
    """What closes the connections: once Python has gone, unless it is told to do so now."""
    global _note_exception, _close_now
    _note_exception, _close_now = note, close_now


def failure_of(error: BaseException | None) -> str | None:
    """What the peer is told of an exception that ends a connection; None for a clean end."""
    if error is None or isinstance(error, Closed | GeneratorExit):
        return None
    if isinstance(error, SystemExit) and (error.code is None or error.code == 0):
        return None
    return type(error).__name__


def is_unwinding() -> bool:
    """For a finalizer: whether the program's frames are being dropped because it is ending."""
    try:
        caller = sys._getframe(2)
    except ValueError:
        return threading.current_thread() is threading.main_thread()
    in_worker = caller.f_globals.get("__name__") == "multiprocessing.process"
    return in_worker and caller.f_code.co_name == "_bootstrap"


def thread_failure() -> str | None:
    """The exception that this thread is dying of, if any."""
    return getattr(_dying, "of", None)


@contextlib.contextmanager
def on_behalf_of(failure: str | None) -> Iterator[None]:
    """For the service thread, while it lets go of what a dying thread has dropped."""
    _dying.of = failure
    try:
        yield
    finally:
        del _dying.of


class _Last:
    """atexit drops its entries only when it has run them all, whatever their order."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call, self._pid = call, os.getpid()

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            self._call()


def at_exit(shut_down: Callable[[], None]) -> None:
    """Calls `shut_down` after everything of the application's that is not a finalizer."""

    def end() -> None:
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if hasattr(_dying, "of"):
            _note_exception(_dying.of)
        elif uncaught is not None:
            _note_exception(failure_of(uncaught))
        shut_down()

    atexit.register(id, _Last(end))
    process = sys.modules.get("multiprocessing.process")
    if process and (process.parent_process() or hasattr(process.current_process(), "_inheriting")):
        _watch_worker(end)


def watch_threads() -> None:
    """For each new connection, since the application may have set a hook of its own by now."""

    def hook(failure: threading.ExceptHookArgs) -> None:
        _dying.of = failure_of(failure.exc_value)
        previous(failure)

    if getattr(threading.excepthook, "__code__", None) is not hook.__code__:
        previous, threading.excepthook = threading.excepthook, hook


def _watch_worker(end: Callable[[], None]) -> None:
    """A worker of multiprocessing prints what it dies of and leaves by os._exit, with no hook."""
    import traceback

    def from_multiprocessing() -> bool:
        return str(sys._getframe(2).f_globals.get("__name__")).startswith("multiprocessing.")

    def print_exc(*args: Any, **options: Any) -> None:
        if from_multiprocessing():
            _dying.of = failure_of(sys.exception())
        real_print_exc(*args, **options)

    def _exit(status: int) -> NoReturn:
        try:
            if os.getpid() == pid and from_multiprocessing():
                end()
                _close_now(status)
        finally:
            real_exit(status)

    pid = os.getpid()
    real_print_exc, traceback.print_exc = traceback.print_exc, print_exc
    real_exit, os._exit = os._exit, _exit
