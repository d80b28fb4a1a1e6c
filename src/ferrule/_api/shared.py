"""What the blocking and the asyncio objects have in common: everything that does not wait."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, Generic, NamedTuple, TypedDict, TypeVar

from ferrule._api import trees
from ferrule._base.address import Address
from ferrule._base.errors import Error
from ferrule._base.operation import Operation, finished
from ferrule._base.options import Buffer, check_private_data
from ferrule._progress.accesses import Exposure
from ferrule._progress.channel import Channel, must_not_wait
from ferrule._progress.fastpath import Receiver, check_not_nested
from ferrule._progress.receives import Form, start_probe, start_receive
from ferrule._progress.reports import activity
from ferrule._progress.sends import Batches
from ferrule._runtime import exiting
from ferrule._runtime.listening import Listener, PendingRequest
from ferrule._runtime.tasks import Task

T = TypeVar("T")
C = TypeVar("C")  # the connection that the application gets


class AnyTag:
    def __repr__(self) -> str:
        return "ferrule.ANY"


ANY: Final = AnyTag()


class MessageInfo(NamedTuple):
    """What `probe` found."""

    tag: int
    size: int


class Stats(TypedDict):
    transport: str
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    bytes_buffered: int
    passed_over: dict[str, str]
    slow_path: str | None
    adapters: list[str]
    sends_pending: int
    receives_pending: int
    queued_by_tag: dict[int, int]
    blocked_on: str | None
    bytes_got: int
    bytes_put: int
    idle_seconds: float


class OperationBase(Generic[T]):
    __slots__ = ("_connection", "_operation")

    def __init__(self, operation: Operation[T], connection: object) -> None:
        self._operation = operation
        self._connection = connection  # which would close if it were collected

    def __del__(self) -> None:
        if hasattr(self, "_operation"):
            self._operation.drop()

    def __repr__(self) -> str:
        operation = self._operation
        if type(operation) is Operation:  # a send that had no need to wait
            return f"<ferrule operation, {operation.state()}>"
        return f"<ferrule operation, {operation.state()}: {operation.describe()}>"

    def done(self) -> bool:
        """Whether it has ended: with a result, with an error, or by `cancel`."""
        return self._operation.done()

    def cancel(self) -> bool:
        """Stops it and returns true, or returns false if it has ended and `wait` has its outcome.

        Either way its buffer is the caller's again. A cancelled receive loses no message, and the
        peer never receives a cancelled send.
        """
        return self._operation.cancel()


def outcome_of(operation: Operation[T], limit: float) -> T:
    if not operation.finished:
        raise TimeoutError(
            f"the operation has not ended within {limit:g} s, and carries on "
            f"{operation.describe()}{operation.hindrance()}"
        )
    return operation.result()


OperationT = TypeVar("OperationT", bound=OperationBase[Any])


def unwrap(operations: Iterable[OperationT]) -> tuple[list[OperationT], list[Operation[Any]]]:
    given = list(operations)
    try:
        return given, [operation._operation for operation in given]
    except AttributeError:
        raise TypeError("wait takes the operations that isend, irecv and the like return") from None


@contextlib.contextmanager
def counting_sent(batches: Batches) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        error.sent = batches.sent  # type: ignore[attr-defined]
        raise


class RegionBase:
    def __init__(self, exposure: Exposure, connection: "ConnectionBase") -> None:
        self._exposure, self._connection = exposure, connection

    def __repr__(self) -> str:
        exposure, peer = self._exposure, self._connection.peer_address
        access = "writable" if exposure.writable else "read-only"
        state = "closed" if exposure.finished else "open"
        return f"<ferrule region of {exposure.size} bytes for {peer}, {access}, {state}>"

    @property
    def key(self) -> bytes:
        """What the peer passes to `get` and `put`. It is good on this connection only."""
        return self._exposure.key

    def _close(self) -> None:
        if not self._connection._channel.inherited:
            self._exposure.revoke()


class ConnectionBase:
    def __init__(self, channel: Channel) -> None:
        self._whole: Receiver[bytearray] = Receiver(channel, Form.WHOLE)
        self._into: Receiver[int] = Receiver(channel, Form.INTO)
        self._channel = channel  # last: if Ctrl-C comes before, the channel is given back

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A program that is ending has it closed last of all, when it is known how that ends.
        if hasattr(self, "_channel") and not _is_finalizing() and not exiting.is_unwinding():
            self._channel.close_unattended(exiting.thread_failure())

    def __repr__(self) -> str:
        state = "closed" if self.closed else "open"
        return f"<ferrule connection to {self.peer_address} over {self.transport}, {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a connection cannot be copied or sent to another process")

    @property
    def private_data(self) -> bytes:
        """What the peer sent with its request or its acceptance."""
        return self._channel.opened.private_data

    @property
    def transport(self) -> str:
        """What carries the data: "shm", "rdma" or "tcp"."""
        return self._channel.opened.stream.name

    @property
    def local_address(self) -> Address:
        return self._channel.opened.local_address

    @property
    def peer_address(self) -> Address:
        return self._channel.opened.peer_address

    @property
    def encrypted(self) -> bool:
        """Whether a secret or `ssl` is in force, and no byte leaves the host in the clear."""
        return self._channel.opened.encrypted

    @property
    def peer_certificate(self) -> dict[str, Any] | None:
        """As `ssl.SSLSocket.getpeercert` gives it, or None without `ssl`."""
        return self._channel.opened.peer_certificate

    @property
    def closed(self) -> bool:
        """Whether either side has closed it or it has failed. Messages may remain to be read."""
        return self._channel.closed

    def stats(self) -> Stats:
        """Counts, what is under way and what holds it up, and how the transport was chosen."""
        channel = self._channel
        counts, own = channel.counts(), channel.opened.stream.stats()
        counts["slow_path"] = counts["slow_path"] or own.get("slow_path")
        return {
            "transport": self.transport,
            **counts,
            "adapters": own.get("adapters", []),
            **activity(channel),
            "passed_over": dict(channel.opened.passed_over),
        }

    def _abort(self, reason: str) -> None:
        if not isinstance(reason, str):
            raise TypeError(f"reason must be a string, not {type(reason).__name__}")
        self._channel.abort(str(reason))

    def _start_close(self, failure: str | None = None, waits: bool = True) -> Operation[None]:
        if waits and not self._channel.inherited and not must_not_wait():
            return self._channel.close(failure)
        self._channel.close_unattended(failure)
        return finished()

    def _start_probe(self, tag: int | AnyTag) -> Operation[tuple[int, int]]:
        return start_probe(self._channel, None if isinstance(tag, AnyTag) else operator.index(tag))

    def _start_receive(
        self, kind: type[OperationT], tag: int, form: Form, argument: Any = None
    ) -> OperationT:
        check_not_nested(self._channel, tag)
        operation = kind(finished(), self)
        try:
            start_receive(operation, self._channel, tag, form, argument)
        except BaseException:  # whose traceback would keep it posted
            operation._operation.drop()
            raise
        return operation

    def _receiver_for(self, codec: Any, into: Any) -> "tuple[Receiver[Any], Any]":
        """For an array or a tree, with the argument to give it."""
        if into is None:
            return Receiver(self._channel, Form.PARTS), codec.decode
        return Receiver(self._channel, Form.PLANNED), codec.planner(into)

    def _start_receive_tree(self, kind: type[OperationT], into: Any, tag: int) -> OperationT:
        if into is None:
            return self._start_receive(kind, tag, Form.PARTS, trees.decode)
        return self._start_receive(kind, tag, Form.PLANNED, trees.planner(into))


class RequestBase(Generic[C]):
    """`wrap` turns what the listener gives into what the application gets."""

    def __init__(
        self, request: PendingRequest[Any], wrap: Callable[[Any], C], listener: object
    ) -> None:
        self._answer: Operation[Any] | None = None
        self._owner = listener  # which would reject this if it were collected
        self._request, self._wrap = request, wrap

    def __del__(self) -> None:
        if hasattr(self, "_request") and (self._answer is None or self._answer.error is not None):
            self._request.listener.reactor.call_soon(self._request.reject)

    def __repr__(self) -> str:
        return f"<ferrule request from {self.peer_address}>"

    @property
    def private_data(self) -> bytes:
        return self._request.private_data

    @property
    def peer_address(self) -> Address:
        return self._request.peer_address

    @property
    def peer_certificate(self) -> dict[str, Any] | None:
        """As `ssl.SSLSocket.getpeercert` gives it, or None without `ssl`."""
        return self._request.peer_certificate

    def _claim(self, private_data: Buffer, limit: int) -> bytes:
        self._request.listener.reactor.check_not_forked()
        data = check_private_data(private_data, limit)
        if self._answer is not None and self._answer.error is None:
            raise Error(f"the request from {self.peer_address} has been answered already")
        return data

    def _start_accept(self, private_data: Buffer) -> Task[Any]:
        task = self._request.accept(self._claim(private_data, self._request.max_accept_data))
        self._answer = task
        return task

    def _reject(self, private_data: Buffer) -> None:
        data = self._claim(private_data, self._request.max_reject_data)
        self._request.listener.reactor.call_soon(self._request.reject, data)
        self._answer = finished()


class ListenerBase(Generic[C]):
    def __init__(self, listener: Listener[Any], wrap: Callable[[Any], C]) -> None:
        self._listener, self._wrap = listener, wrap

    def __del__(self) -> None:
        if hasattr(self, "_listener") and not self._listener.closed:
            self._listener.reactor.call_soon(self._listener.shutdown)

    def __repr__(self) -> str:
        return f"<ferrule listener at {self.address}>"

    @property
    def address(self) -> Address:
        """Where it listens, with the port that it got."""
        return self._listener.address

    def _start_close(self) -> Operation[None]:
        if self._listener.closed or self._listener.reactor.inherited:
            return finished()
        closing = self._listener.close()
        return finished() if must_not_wait() else closing
