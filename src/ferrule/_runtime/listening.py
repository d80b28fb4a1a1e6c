"""What all listeners share, whatever they speak: requests that wait for the application.

Methods that return a task are for any thread. The rest are for the service thread.
"""

import abc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import Closed, Error, fresh_copy
from ferrule._runtime.queues import Queue
from ferrule._runtime.reactor import Reactor, log
from ferrule._runtime.tasks import Job, Task, submit

C = TypeVar("C")  # what accepting gives


class PendingRequest(abc.ABC, Generic[C]):
    """A request, from the moment it may be shown to the application until it is answered."""

    max_accept_data: int
    max_reject_data: int
    peer_certificate: dict[str, Any] | None = None
    peer_der: bytes | None = None  # the same certificate, as it was sent
    forwarded = False  # the client has said, inside TLS, that it dialed another address than ours

    def __init__(self, listener: "Listener[C]", peer_address: Address, private_data: bytes) -> None:
        self.listener = listener
        self.peer_address = peer_address
        self.private_data = private_data
        self._gone: BaseException | str | None = None  # why it can no longer be accepted

    @abc.abstractmethod
    async def send_accept(self, private_data: bytes) -> C:
        """Runs in a job. If it raises or is closed midway, it frees everything."""

    @abc.abstractmethod
    def send_reject(self, private_data: bytes) -> None:
        """Also frees everything."""

    def accept(self, private_data: bytes) -> Task[C]:
        listener = self.listener
        job = Job(listener.reactor, f"accepting {self.peer_address}", undo=listener.discard)
        job.at_hand = True
        return job.start(self.run_accept(private_data))

    async def run_accept(self, private_data: bytes) -> C:
        if not self._settle("was accepted already"):
            if isinstance(self._gone, BaseException):
                raise fresh_copy(self._gone)
            raise Error(f"the request from {self.peer_address} {self._gone}")
        return await self.send_accept(private_data)

    def reject(self, private_data: bytes = b"", why: BaseException | None = None) -> None:
        """Does nothing if the request was answered or its client has gone."""
        if self._settle(why or "was rejected"):
            log.debug("%s: rejected", self.peer_address)
            self.send_reject(private_data)

    def withdraw(self, why: BaseException) -> None:
        """The client has gone, and the subclass has freed what it held."""
        if self._settle(why) and self in self.listener.requests.items:
            self.listener.requests.items.remove(self)
            self.listener.tell_observers()
            self.listener.room_changed()

    def _settle(self, why: BaseException | str) -> bool:
        if self._gone is not None:
            return False
        self._gone = why
        self.listener.unanswered.discard(self)
        return True


class Listener(abc.ABC, Generic[C]):
    """A listener's side of the service thread. A subclass calls `announce` for each client."""

    def __init__(self, reactor: Reactor, address: Address, backlog: int) -> None:
        self.reactor = reactor
        self.address = address
        self.backlog = backlog
        self.closed = False
        self.requests: Queue[PendingRequest[C]] = Queue(reactor, self.room_changed)
        self.unanswered: set[PendingRequest[C]] = set()
        self._accepted: Queue[C] = Queue(reactor)
        self._accepting = 0
        self.answer_itself: Callable[[PendingRequest[C]], bool] = lambda request: False
        self.observers: set[Callable[[bool], object]] = set()
        self.requests.on_change = self._accepted.on_change = self.tell_observers
        reactor.resources.add(self)

    @abc.abstractmethod
    def stop_listening(self) -> None: ...

    @abc.abstractmethod
    def discard(self, connection: C) -> None:
        """Ends an accepted connection that nobody will take."""

    def room_changed(self) -> None:
        """`full` may have changed."""

    def disown(self) -> None:
        """Sockets that the reactor owns need nothing more."""

    @property
    def full(self) -> bool:
        return len(self.requests.items) >= self.backlog

    @property
    def ready(self) -> bool:
        """Whether `accept` would not wait for a client."""
        return bool(self.requests.items or self._accepted.items or self.closed)

    def observe(self, observer: Callable[[bool], object]) -> None:
        """From any thread. It is told of `ready` until it is taken out of `observers`."""
        self.observers.add(observer)
        observer(self.ready)
        self.reactor.call_soon(self.tell_observers)  # in case that was stale already

    def tell_observers(self) -> None:
        for observer in self.observers.copy():
            observer(self.ready)

    def announce(self, request: PendingRequest[C]) -> None:
        if self.closed:
            request.reject()
            return
        self.unanswered.add(request)
        if self.answer_itself(request):
            return
        if self._accepted.demand > self._accepting and not (
            self.requests.items or self.requests.demand
        ):
            self._start_accepting(request)
            return
        log.debug("%s: waiting for the application at %s", request.peer_address, self.address)
        self.requests.put(request)
        self._accept_more()
        self.room_changed()

    def next_request(self) -> Task[PendingRequest[C]]:
        return self.requests.get(f"waiting for a request at {self.address}")

    def accept(self) -> Task[C]:
        task = Task(self.reactor, f"waiting for a request at {self.address}", undo=self._keep)
        task.at_hand = bool(self._accepted.items or self.requests.items or self.closed)
        task.launch(self._add_acceptor, task)
        return task

    def close(self) -> Task[None]:
        return submit(self.reactor, f"closing {self.address}", self.shutdown)

    def shutdown(self, why: BaseException | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        self.reactor.resources.discard(self)
        self.stop_listening()
        why = why or Closed(f"the listener at {self.address} is closed")
        for request in list(self.unanswered):
            request.reject(why=why)
        self.requests.items.clear()
        self.requests.end(why)
        while self._accepted.items:
            self.discard(self._accepted.items.pop())
        self._accepted.end(why)

    def _add_acceptor(self, task: Task[C]) -> None:
        self._accepted.add_taker(task)
        self._accept_more()

    def _accept_more(self) -> None:
        """Apart from the calls that want them, so that giving up a call drops no client."""
        while self.requests.items and self._accepted.demand > self._accepting:
            self._start_accepting(self.requests.items.popleft())
            self.tell_observers()
            self.room_changed()

    def _start_accepting(self, request: PendingRequest[C]) -> None:
        self._accepting += 1
        job: Job[None] = Job(self.reactor, "")
        job.start_now(self._accept_one(request))

    async def _accept_one(self, request: PendingRequest[C]) -> None:
        try:
            self._keep(await request.run_accept(b""), first=False)
        except OSError as error:  # one client's trouble is not the listener's
            report = log.info if isinstance(error, ConnectionError | Closed) else log.warning
            report("%s: not accepted: %s", request.peer_address, error)
            self.reactor.call_soon(self._accept_more)
        finally:
            self._accepting -= 1

    def _keep(self, connection: C, *, first: bool = True) -> None:
        if self.closed:
            self.discard(connection)
        else:
            (self._accepted.put_back if first else self._accepted.put)(connection)
