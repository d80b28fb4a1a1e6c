"""A messenger's side of the service thread: its listener, its two halves, and how they close."""

from typing import TYPE_CHECKING, Any

from ferrule._base.errors import Closed
from ferrule._base.operation import Operation
from ferrule._runtime.reactor import Timer, log
from ferrule._runtime.tasks import Job, Task, outcome, when_finished
from ferrule._transports.rdma.endpoints import Passive
from ferrule.sidr._protocol import Retries
from ferrule.sidr._quota import Quota
from ferrule.sidr._receiving import Receiver
from ferrule.sidr._sending import Sender

if TYPE_CHECKING:
    import asyncio

LINGER = 1.0  # closing waits for messages in flight until none has ended for this long


class Station:
    """`watch` and `close` are for any thread; the rest is not."""

    def __init__(
        self,
        passive: Passive,
        max_outstanding: int,
        retries: Retries,
        loop: "asyncio.AbstractEventLoop | None",
    ) -> None:
        self.reactor, self.address = passive.reactor, passive.local_address
        self.quota = Quota(self.reactor, max_outstanding)
        self.sender = Sender(self.reactor, self.address, retries)
        self.receiver = Receiver(self.reactor, loop, self.shutdown)
        self.handlers = self.receiver.handlers
        self._passive = passive
        self._linger: Timer | None = None
        self._gone: Operation[None] = Operation()
        self.reactor.resources.add(self)
        passive.on_request = self.receiver.on_request
        passive.when_ended(self.abort)

    def watch(self, wait: Task[None]) -> Task[None]:
        """For whatever a handler may be about to wait for."""
        if self.handlers.called_from_handler:
            self.reactor.call_soon(self.receiver.handler_waits)
            when_finished(self.reactor, wait, self.receiver.handler_resumes)
        return wait

    def close(self) -> Task[None]:
        """Cancelling it aborts."""
        self._refuse()
        stopped = self.handlers.close(wait=not self.handlers.called_from_handler)
        job: Job[None] = Job(self.reactor, f"closing {self.address}, whose work was cut short")
        when_finished(self.reactor, job, self.abort)
        return job.start(self._closed(stopped))

    def shutdown(self) -> Operation[Any]:
        """Stops receiving at once, and sending when the messages in flight have ended."""
        if self in self.reactor.resources and not self._passive.closed:
            self._stop_receiving()
            self.quota.abort_waiting()
            self.quota.on_progress = self._linger_on
            self._linger_on()
        return self._gone

    def abort(self) -> None:
        if self._gone.finished:
            return
        self._stop_receiving()
        self.quota.on_progress = lambda: None
        if self._linger:
            self._linger.cancel()
        if lost := self.quota.unreported():
            log.warning("%s: closed with %d messages undelivered", self.address, len(lost))
        self.quota.abort()
        self.reactor.resources.discard(self)
        self._gone.succeed(None)

    def disown(self) -> None:
        """The ids go with the manager's descriptor."""

    def _refuse(self) -> None:
        self.quota.refuse(Closed(f"the messenger at {self.address} is closed"))

    def _stop_receiving(self) -> None:
        if self._passive.error and not self._passive.closed:  # such as its device's removal
            self.quota.refuse(self._passive.error)
        self._refuse()
        self.handlers.close(wait=False)
        self.receiver.close()
        self._passive.close()

    def _linger_on(self) -> None:
        if self._linger:
            self._linger.cancel()
        if self.quota.idle:
            self.abort()
        else:
            self._linger = self.reactor.call_later(LINGER, self.abort)

    async def _closed(self, handlers_stopped: Operation[None]) -> None:
        gone: Operation[None] = Operation()  # each closer cancels only its own
        when_finished(self.reactor, self.shutdown(), lambda: gone.succeed(None))
        await outcome(gone)
        await outcome(handlers_stopped)
