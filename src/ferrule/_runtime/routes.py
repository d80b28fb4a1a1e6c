"""Trying each address of a name, as in Happy Eyeballs (RFC 8305), and saying how each fared."""

import errno
import math
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import nobody_listening
from ferrule._base.operation import Operation
from ferrule._runtime.reactor import Reactor
from ferrule._runtime.resolving import family_of, resolve
from ferrule._runtime.tasks import Job, Pause, detached, when_finished

T = TypeVar("T")

ATTEMPT_DELAY = 0.25  # how long an attempt may be silent before the next starts beside it


class Route(NamedTuple):
    """Numeric addresses of one family."""

    target: Address
    source: Address | None


async def routes_to(
    reactor: Reactor, address: Address, source: Address | None, set_step: Callable[[str], None]
) -> "Routes":
    """In a job."""
    sources = await resolve(source) if source else [None]
    routes = [
        Route(target, origin)
        for target in await resolve(address)
        for origin in sources
        if origin is None or family_of(origin) == family_of(target)
    ]
    if not routes:
        raise OSError(
            errno.EAFNOSUPPORT,
            f"cannot connect to {address} from {source}: the source is not of that address family",
        )
    return Routes(reactor, address, routes, set_step)


class Routes:
    """The ways to one address, and what has become of each that was tried."""

    def __init__(
        self,
        reactor: Reactor,
        address: Address,
        routes: list[Route],
        set_step: Callable[[str], None],
    ) -> None:
        self._reactor, self._address, self._routes = reactor, address, routes
        self._set_step, self._step = set_step, f"connecting to {address}"
        self._tried: dict[Route, OSError | None] = {}
        self._is_numeric = len(routes) == 1 and routes[0].target.host == address.host

    def set_step(self, step: str) -> None:
        """Passes on what a timeout should name, with the addresses that were tried."""
        self._step = step
        self._set_step(step if self._is_numeric else f"{step} ({self._summary()})")

    def record(self, route: Route, error: OSError | None) -> None:
        """A route with an error is not tried again."""
        self._tried[route] = error
        if error is not None:
            detached(error)
        self.set_step(self._step)

    async def race(
        self,
        attempt: Callable[[Route], Coroutine[Any, None, T]],
        undo: Callable[[T], object],
        delay: float = ATTEMPT_DELAY,
    ) -> tuple[Route, T]:
        """In a job: the first attempt to succeed. The others are cancelled or undone.

        Raises once every route has failed. It may be called again, to go on with the rest.
        """
        waiting = [route for route in self._routes if self._tried.get(route) is None]
        running: dict[Route, Job[T]] = {}
        next_start = -math.inf
        try:
            while waiting or running:
                if waiting and time.monotonic() >= next_start:
                    route, next_start = waiting.pop(0), time.monotonic() + delay
                    self.record(route, None)
                    running[route] = Job(self._reactor, "", undo=undo).start_now(attempt(route))
                else:
                    await self._until_one_ends(running, next_start if waiting else math.inf)
                for route, job in list(running.items()):
                    if job.finished:
                        del running[route]
                        if not isinstance(job.error, OSError):
                            return route, job.result()
                        self.record(route, job.error)
                        next_start = -math.inf
        finally:
            for job in running.values():
                job.abandon()
        raise self._failure()

    async def _until_one_ends(self, running: dict[Route, Job[T]], deadline: float) -> None:
        ended: Operation[None] = Operation()
        for job in running.values():
            when_finished(self._reactor, job, lambda: ended.succeed(None))
        delay = None if deadline == math.inf else deadline - time.monotonic()
        await Pause(operation=ended, delay=delay)

    def _failure(self) -> OSError:
        errors = [error for error in self._tried.values() if error is not None]
        if self._is_numeric:
            return errors[0]
        # A refusal shows that the host was reached, which says more than the other errors do.
        if any(isinstance(error, ConnectionRefusedError) for error in errors):
            return nobody_listening(f"{self._address} ({self._summary()})")
        kind, code = type(errors[0]), errors[0].errno
        text = f"cannot connect to {self._address} ({self._summary()})"
        return kind(code, text) if code else kind(text)

    def _summary(self) -> str:
        outcomes = (
            f"{route.target.host}: {_reason(error)}" for route, error in self._tried.items()
        )
        return f"tried {'; '.join(outcomes)}" if self._tried else "no address was tried yet"


def _reason(error: OSError | None) -> str:
    if error is None:
        return "no answer"
    if isinstance(error, ConnectionRefusedError):
        return "refused"
    return os.strerror(error.errno) if error.errno else str(error)
