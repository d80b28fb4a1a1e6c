"""The small messages between members, and waiting for any of several things in a job."""

import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

from ferrule._base.address import Address, parse_destination
from ferrule._base.errors import ProtocolError
from ferrule._base.operation import Operation, finished
from ferrule._progress.channel import Channel
from ferrule._progress.receives import start_reserved_receive
from ferrule._progress.sends import start_reserved_send
from ferrule._protocol.group_messages import CONTROL, M, pack, parse, quoted
from ferrule._runtime.reactor import Reactor, log
from ferrule._runtime.tasks import Job, Pause, outcome

T = TypeVar("T")


def tell(channel: Channel, message: tuple[Any, ...]) -> Operation[Any]:
    """A connection that has ended shows that to its reader."""
    with contextlib.suppress(OSError):
        return start_reserved_send(channel, pack(message), CONTROL)
    return finished()


async def hear(channel: Channel, *kinds: type[M]) -> M:
    return parse(await outcome(start_reserved_receive(channel, CONTROL)), *kinds)


def address_in(text: str) -> Address:
    try:
        return parse_destination(text)
    except ValueError:
        raise ProtocolError(f"it gave '{quoted(text)}' as a member's address") from None


class Jobs:
    """Runs coroutines side by side, and wakes one job whenever something may have changed."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._running: set[Job[None]] = set()
        self._changed: Operation[None] = Operation()

    def spawn(self, coroutine: Coroutine[Any, None, None]) -> None:
        job: Job[None] = Job(self._reactor, "")
        self._running.add(job)
        job.start_now(self._run(job, coroutine))

    async def _run(self, job: Job[None], coroutine: Coroutine[Any, None, None]) -> None:
        try:
            await coroutine
        except Exception:
            log.exception("internal error in a group")
        finally:
            self._running.discard(job)
            self.note_change()

    def note_change(self) -> None:
        changed, self._changed = self._changed, Operation()
        changed.succeed()

    def change(self, seconds: float | None = None) -> Pause:
        return Pause(operation=self._changed, delay=seconds)

    def cancel(self) -> None:
        for job in list(self._running):
            job.cancel()
