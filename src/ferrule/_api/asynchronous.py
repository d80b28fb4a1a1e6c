"""The objects of `ferrule.aio`. Each call promises what its blocking twin does.

Cancelling a task has the effect of a timeout, except that a send which had finished stays sent.
"""

from collections.abc import Awaitable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from ferrule._api import arrays
from ferrule._api.closing import AsyncClosing
from ferrule._api.shared import (
    ANY,
    REVOKE_TIMEOUT,
    AnyTag,
    ConnectionBase,
    ListenerBase,
    MessageInfo,
    OperationBase,
    OperationT,
    RegionBase,
    RequestBase,
    unwrap,
)
from ferrule._base import operation as protocol
from ferrule._base.address import AddressLike
from ferrule._base.errors import Closed
from ferrule._base.options import BACKLOG, CLOSE_TIMEOUT, CONNECT_TIMEOUT, Buffer, OptionArguments
from ferrule._connect import opening
from ferrule._progress import awaiting, waiting
from ferrule._progress.awaiting import finish
from ferrule._progress.waiting import check_timeout

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
C = TypeVar("C")


class Started(Awaitable[None]):
    """What a call returns that acts at once. Awaiting it is optional, and waits for the end."""

    def __init__(self, operation: protocol.Operation[None] | None = None) -> None:
        self._operation = operation

    def __await__(self) -> Generator[Any, None, None]:
        if self._operation is not None:
            yield from awaiting.wait(self._operation, check_timeout(None)).__await__()


class Operation(OperationBase[T]):
    """A send, receive, get or put under way. Its buffer is ferrule's until it is done."""

    __slots__ = ()

    async def wait(self, *, timeout: float | None = None) -> T:
        """Returns its result or raises its error. Timing out or cancelling leaves it running."""
        limit = check_timeout(timeout)
        await awaiting.wait(self._operation, limit)
        return self._outcome(limit)


async def wait(
    operations: Iterable[OperationT], *, timeout: float | None = None
) -> list[OperationT]:
    """Waits until any of the operations is done, and returns those that are. Cancels none."""
    limit = check_timeout(timeout)
    given, inner = unwrap(operations)
    await awaiting.wait_any(inner, limit)
    return waiting.pick_finished(given, inner, limit)


class Region(RegionBase):
    """Memory that the peer may read, and perhaps write, until this or the connection closes."""

    async def close(self) -> None:
        """Revokes the key. Afterwards the peer cannot change the memory, or learn what it holds."""
        await finish(self._start_close(), REVOKE_TIMEOUT)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Connection(ConnectionBase, AsyncClosing):
    """Messages to and from one peer. Any number of tasks may use it at once."""

    async def send(self, data: Buffer, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends the bytes of any buffer. It waits while the peer holds `max_buffered` unread."""
        operation = self._whole.start_send(data, tag, timeout)
        if operation is not None:
            await finish(operation, timeout)

    async def recv(self, *, tag: int = 0, timeout: float | None = None) -> bytearray:
        """Returns the next message with this tag. Cancelling loses nothing."""
        got = self._whole.start_receive(None, tag, timeout)
        return got if type(got) is bytearray else await finish(got, timeout)

    async def recv_into(self, buffer: Buffer, *, tag: int = 0, timeout: float | None = None) -> int:
        """Puts the next message with this tag in a contiguous buffer, and returns its size."""
        got = self._into.start_receive(buffer, tag, timeout)
        return got if type(got) is int else await finish(got, timeout)

    async def send_parts(
        self, buffers: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends several buffers as one message. `recv` would return them joined."""
        check_timeout(timeout)
        await finish(self._channel.isend_parts(buffers, tag), timeout)

    async def recv_parts(self, *, tag: int = 0, timeout: float | None = None) -> list[bytearray]:
        """Returns the parts of the next message with this tag. A plain message has one."""
        got = self._parts.start_receive(None, tag, timeout)
        return got if type(got) is list else await finish(got, timeout)

    async def send_array(self, array: Any, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a NumPy array or a CPU DLPack tensor, with its dtype and shape."""
        await self.send_parts(arrays.encode(array), tag=tag, timeout=timeout)

    async def recv_array(self, *, tag: int = 0, timeout: float | None = None) -> "NDArray[Any]":
        """Returns a new, writable array. Any other message raises ValueError and stays queued."""
        receive = self._arrays.start_receive(arrays.decode, tag, timeout)
        array: NDArray[Any] = await finish(receive, timeout)
        return array

    async def probe(self, *, tag: int | AnyTag = ANY, timeout: float | None = None) -> MessageInfo:
        """Returns the tag and size of the next message, which stays queued."""
        check_timeout(timeout)
        return MessageInfo(*await finish(self._start_probe(tag), timeout))

    def isend(self, data: Buffer, *, tag: int = 0) -> Operation[None]:
        """Starts a `send`, which carries on whether or not anyone waits for it."""
        return Operation(self._channel.isend(data, tag), self)

    def irecv(self, *, tag: int = 0) -> Operation[bytearray]:
        """Starts a `recv`. Receives of one tag get their messages in the order they started."""
        return Operation(self._channel.irecv(tag), self)

    def irecv_into(self, buffer: Buffer, *, tag: int = 0) -> Operation[int]:
        """Starts a `recv_into`."""
        return Operation(self._channel.irecv_into(buffer, tag), self)

    def expose(self, buffer: Buffer, *, writable: bool = False) -> Region:
        """Lets the peer `get` from a contiguous buffer, and `put` to it if `writable`."""
        return Region(self._expose(buffer, writable), self)

    async def get(
        self, key: bytes, into: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Fills `into` from the peer's region. `AccessDenied` leaves the connection usable."""
        check_timeout(timeout)
        await finish(self._channel.access_memory(key, into, offset, False), timeout)

    async def put(
        self, key: bytes, data: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Writes to the peer's region. After a timeout, what that range holds is undefined."""
        check_timeout(timeout)
        await finish(self._channel.access_memory(key, data, offset, True), timeout)

    def iget(self, key: bytes, into: Buffer, *, offset: int = 0) -> Operation[None]:
        """Starts a `get`. Gets and puts that are under way together have no order."""
        return Operation(self._channel.access_memory(key, into, offset, False), self)

    def iput(self, key: bytes, data: Buffer, *, offset: int = 0) -> Operation[None]:
        """Starts a `put`."""
        return Operation(self._channel.access_memory(key, data, offset, True), self)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the peer's side holds every message that was sent before."""
        check_timeout(timeout)
        await finish(self._channel.flush(), timeout)

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Delivers what was sent, then ends cleanly. If that times out, it aborts."""
        check_timeout(timeout)
        await finish(self._start_close(), timeout)

    def abort(self) -> Awaitable[None]:
        """Ends at once, whether or not this is awaited."""
        self._abort()
        return Started()

    async def _close_without_waiting(self) -> None:
        self._start_close()


class Request(RequestBase[C]):
    """A caller that waits for an answer. It is rejected if it is dropped or its listener closes."""

    async def accept(self, private_data: Buffer = b"", *, timeout: float | None = None) -> C:
        """Returns the connection. Raises `PeerLost` if the caller has given up."""
        check_timeout(timeout)
        return self._wrap(await finish(self._start_accept(private_data), timeout))

    def reject(self, private_data: Buffer = b"") -> Awaitable[None]:
        """The caller's `connect` raises `Rejected`, whether or not this is awaited."""
        self._reject(private_data)
        return Started()


class Listener(ListenerBase[C], Generic[C]):
    """`async for` yields requests until it is closed."""

    async def next_request(self, *, timeout: float | None = None) -> Request[C]:
        """Returns the caller that has waited longest."""
        check_timeout(timeout)
        return Request(await finish(self._door.next_request(), timeout), self._wrap, self)

    async def accept(self, *, timeout: float | None = None) -> C:
        """Takes the next request and accepts it."""
        check_timeout(timeout)
        return self._wrap(await finish(self._door.accept(), timeout))

    def close(self) -> Awaitable[None]:
        """Rejects the requests that are unanswered. Await it to know that the port is free."""
        return Started(self._start_close())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Request[C]:
        try:
            return await self.next_request()
        except Closed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    **options: Unpack[OptionArguments],
) -> Listener[Connection]:
    """Listens at `host:port`, or with `tcp://`, `shm://` or `rdma://` for that transport alone."""
    check_timeout(timeout)
    door = await finish(opening.start_listen(address, backlog, options), timeout)
    return Listener(door, Connection)


async def connect(
    address: AddressLike,
    *,
    private_data: Buffer = b"",
    source: AddressLike | None = None,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[OptionArguments],
) -> Connection:
    """Returns a connection once the server has accepted."""
    check_timeout(timeout)
    task = opening.start_connect(address, private_data, source, options)
    return Connection(await finish(task, timeout))
