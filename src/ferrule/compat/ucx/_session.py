"""A connection and a request, as both of UCX's connection managers have them."""

import abc

from ferrule._base.address import Address
from ferrule._base.errors import Closed, Error, fresh_copy
from ferrule._base.operation import Operation
from ferrule._runtime.listening import PendingRequest
from ferrule._runtime.reactor import Reactor, log
from ferrule._runtime.tasks import Job, Task, outcome, submit, when_finished
from ferrule._transports.rdma.fabric_address import FabricAddress


class Session(abc.ABC):
    """An accepted handshake, until it is disconnected. It carries no messages.

    A subclass calls `end` when the peer has disconnected or is lost. Methods that return a task
    are for any thread.
    """

    transport: str
    peer_fabric_address: FabricAddress | None = None

    def __init__(
        self,
        reactor: Reactor,
        local_address: Address,
        peer_address: Address,
        private_data: bytes,
        *,
        confirmed: bool,
    ) -> None:
        self.reactor = reactor
        self.local_address, self.peer_address = local_address, peer_address
        self.private_data = private_data
        self.confirmed = confirmed  # false for a client, until it confirms
        self.ended = False
        self._disconnecting = False
        self._error: BaseException | None = None
        self._watchers: list[Task[None]] = []
        reactor.resources.add(self)

    @abc.abstractmethod
    def send_confirm(self) -> None:
        """A client tells the server that it has taken the answer. Called at most once."""

    @abc.abstractmethod
    def send_disconnect(self) -> None:
        """Called at most once, and only when confirmed. `end` follows when the peer answers."""

    @abc.abstractmethod
    def release(self) -> None:
        """Frees everything, in a way that the peer notices. Called once, by `end`."""

    def end(self, error: BaseException | None = None) -> None:
        """With no error, the end was clean. May be repeated."""
        if self.ended:
            return
        log.debug("%s: %s", self.peer_address, error or "disconnected")
        self.ended, self._error = True, error
        self.reactor.resources.discard(self)
        self.release()
        while self._watchers:
            self._tell(self._watchers.pop())

    def shutdown(self) -> Operation[None] | None:
        self.end()
        return None

    def disown(self) -> None:  # noqa: B027
        """In a forked child. Sockets that the reactor owns need nothing more."""

    def confirm(self) -> Task[None]:
        return submit(self.reactor, f"confirming to {self.peer_address}", self.confirm_now)

    def confirm_now(self) -> None:
        if self.confirmed:
            return
        if self._error is not None:
            raise fresh_copy(self._error)
        if self.ended:
            raise Closed(f"the connection to {self.peer_address} is closed")
        self.confirmed = True
        self.send_confirm()

    def wait_closed(self) -> Task[None]:
        task: Task[None] = Task(self.reactor, f"waiting for {self.peer_address} to disconnect")
        task.launch(self._watch, task)
        return task

    def close(self) -> Task[None]:
        job: Job[None] = Job(self.reactor, f"disconnecting from {self.peer_address}")
        when_finished(self.reactor, job, self.end)  # also if it is cancelled
        return job.start(self._disconnect())

    async def _disconnect(self) -> None:
        try:
            if self.confirmed and not self.ended:
                if not self._disconnecting:
                    self._disconnecting = True
                    self.send_disconnect()
                await outcome(self.wait_closed())
        except Error as error:  # nothing was in flight, so a lost peer costs nothing
            log.debug("%s", error)
        self.end()

    def _watch(self, task: Task[None]) -> None:
        if self.ended:
            self._tell(task)
        else:
            self._watchers = [*(other for other in self._watchers if not other.finished), task]

    def _tell(self, task: Task[None]) -> None:
        if self._error is None:
            task.complete(None)
        else:
            task.fail(self._error)


class SessionRequest(PendingRequest[Session]):
    """Its `send_accept` returns once the client has confirmed."""

    device: tuple[str, int] | None = None
    peer_fabric_address: FabricAddress | None = None
