"""What the blocking and the asyncio objects have in common: everything that does not wait."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Final, Generic, NamedTuple, TypedDict, TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import Error
from ferrule._base.operation import Operation, finished
from ferrule._base.options import Buffer, check_private_data
from ferrule._progress.channel import Channel, must_not_wait
from ferrule._progress.ports import Port
from ferrule._protocol.regions import Exposure, new_key
from ferrule._runtime.listening import Listener as Door
from ferrule._runtime.listening import PendingRequest as Caller
from ferrule._runtime.tasks import Task

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
C = TypeVar("C")  # the connection that the application gets
# How long a region waits for an RDMA peer to end its reads, before cutting them off.
REVOKE_TIMEOUT = 2.0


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


class OperationBase(Generic[T]):
    __slots__ = ("_connection", "_operation")

    def __init__(self, operation: Operation[T], connection: object) -> None:
        self._operation = operation
        self._connection = connection  # which would close if it were collected

    def done(self) -> bool:
        """Whether it has ended: with a result, with an error, or by `cancel`."""
        operation = self._operation
        if not operation.finished and isinstance(operation.channel, Channel):
            operation.channel.refresh()
        return operation.finished

    def cancel(self) -> bool:
        """Stops it and returns true, or returns false if it has ended and `wait` has its outcome.

        Either way its buffer is the caller's again. A cancelled receive loses no message, and the
        peer never receives a cancelled send.
        """
        return self._operation.cancel()

    def _outcome(self, limit: float) -> T:
        if not self._operation.finished:
            raise TimeoutError(f"the operation has not ended within {limit:g} s, and carries on")
        return self._operation.result()


OperationT = TypeVar("OperationT", bound=OperationBase[Any])


def unwrap(operations: Iterable[OperationT]) -> tuple[list[OperationT], list[Operation[Any]]]:
    given = list(operations)
    try:
        return given, [operation._operation for operation in given]
    except AttributeError:
        raise TypeError("wait takes the operations that isend, irecv and the like return") from None


class RegionBase:
    def __init__(self, exposure: Exposure, connection: "ConnectionBase") -> None:
        self._exposure, self._connection = exposure, connection

    @property
    def key(self) -> bytes:
        """What the peer passes to `get` and `put`. It is good on this connection only."""
        return self._exposure.key

    def _start_close(self) -> Operation[None]:
        channel = self._connection._channel
        revoke = functools.partial(channel.revoke, self._exposure, False)
        if channel.inherited or channel.end_soon(revoke):
            return finished()
        revoke()
        return self._exposure


class ConnectionBase:
    def __init__(self, channel: Channel) -> None:
        self._whole: Port[bytearray] = Port(channel, "whole")
        self._into: Port[int] = Port(channel, "into")
        parts: Port[Any] = Port(channel, "parts")
        self._parts: Port[list[bytearray]] = parts
        self._arrays: Port[NDArray[Any]] = parts
        self._channel = channel  # last: if Ctrl-C comes before, the channel is given back

    def __del__(self) -> None:
        if hasattr(self, "_channel") and not self._channel.over:
            self._channel.close_soon()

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
        return self._channel.link.name

    @property
    def local_address(self) -> Address:
        return self._channel.opened.local_address

    @property
    def peer_address(self) -> Address:
        return self._channel.opened.peer_address

    @property
    def closed(self) -> bool:
        """Whether either side has closed it or it has failed. Messages may remain to be read."""
        return self._channel.refusal is not None

    def stats(self) -> Stats:
        """Counts, why each better transport was passed over, and why copying is slow, if it is."""
        channel = self._channel
        return {
            "transport": self.transport,
            **channel.counts(),
            "passed_over": dict(channel.opened.passed_over),
            "slow_path": channel.link.slow_path,
        }

    def _abort(self) -> None:
        if not self._channel.inherited and not self._channel.end_soon(self._channel.abort):
            self._channel.abort()

    def _start_close(self) -> Operation[None]:
        if self._channel.inherited or self._channel.end_soon(self._channel.close):
            return finished()
        return self._channel.close()

    def _start_probe(self, tag: int | AnyTag) -> Operation[tuple[int, int]]:
        return self._channel.probe(None if isinstance(tag, AnyTag) else operator.index(tag))

    def _expose(self, buffer: Buffer, writable: bool) -> Exposure:
        return self._channel.expose(buffer, writable, new_key())


class RequestBase(Generic[C]):
    """`wrap` turns what the caller's door gives into what the application gets."""

    def __init__(self, caller: Caller[Any], wrap: Callable[[Any], C], listener: object) -> None:
        self._answer: Operation[Any] | None = None
        self._listener = listener  # which would reject this if it were collected
        self._caller, self._wrap = caller, wrap

    def __del__(self) -> None:
        if hasattr(self, "_caller") and (self._answer is None or self._answer.error is not None):
            self._caller.door.reactor.call_soon(self._caller.reject)

    def __repr__(self) -> str:
        return f"<ferrule request from {self.peer_address}>"

    @property
    def private_data(self) -> bytes:
        return self._caller.private_data

    @property
    def peer_address(self) -> Address:
        return self._caller.peer_address

    def _claim(self, private_data: Buffer, limit: int) -> bytes:
        self._caller.door.reactor.check_owner()
        data = check_private_data(private_data, limit)
        if self._answer is not None and self._answer.error is None:
            raise Error(f"the request from {self.peer_address} has been answered already")
        return data

    def _start_accept(self, private_data: Buffer) -> Task[Any]:
        task = self._caller.accept(self._claim(private_data, self._caller.max_accept_data))
        self._answer = task
        return task

    def _reject(self, private_data: Buffer) -> None:
        data = self._claim(private_data, self._caller.max_reject_data)
        self._caller.door.reactor.call_soon(self._caller.reject, data)
        self._answer = finished()


class ListenerBase(Generic[C]):
    def __init__(self, door: Door[Any], wrap: Callable[[Any], C]) -> None:
        self._door, self._wrap = door, wrap

    def __del__(self) -> None:
        if hasattr(self, "_door") and not self._door.closed:
            self._door.reactor.call_soon(self._door.shutdown)

    def __repr__(self) -> str:
        return f"<ferrule listener at {self.address}>"

    @property
    def address(self) -> Address:
        """Where it listens, with the port that it got."""
        return self._door.address

    def _start_close(self) -> Operation[None]:
        if self._door.closed or self._door.reactor.inherited:
            return finished()
        closing = self._door.close()
        return finished() if must_not_wait() else closing
