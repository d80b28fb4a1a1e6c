"""The objects of `ferrule.aio`. Each call promises what its blocking twin does.

Cancelling a task has the effect of a timeout, except that a send which had finished stays sent.
"""

import time
from collections.abc import Awaitable, Generator, Iterable
from typing import Any, Generic, Self, TypeVar, Unpack

from ferrule._api import arrays, trees
from ferrule._api.closing import AsyncClosing
from ferrule._api.entering import Enterable
from ferrule._api.shared import (
    ANY,
    AnyTag,
    ConnectionBase,
    ListenerBase,
    MessageInfo,
    OperationBase,
    OperationT,
    RegionBase,
    RequestBase,
    counting_sent,
    outcome_of,
    unwrap,
)
from ferrule._base import operation as protocol
from ferrule._base.address import AddressLike
from ferrule._base.errors import Closed
from ferrule._base.options import (
    BACKLOG,
    CLOSE_TIMEOUT,
    CONNECT_TIMEOUT,
    Buffer,
    Integers,
    OptionArguments,
)
from ferrule._connect import opening
from ferrule._progress import awaiting, waiting
from ferrule._progress.accesses import expose, start_access, start_batch
from ferrule._progress.awaiting import finish, run
from ferrule._progress.fastpath import Receiver, start_awaited_send
from ferrule._progress.receives import Form, discard
from ferrule._progress.sends import Batches, start_flush, start_send, start_send_parts
from ferrule._progress.waiting import check_timeout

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

    def __await__(self) -> Generator[Any, None, T]:
        return self.wait().__await__()

    async def wait(self, *, timeout: float | None = None) -> T:
        """Returns its result or raises its error. Timing out or cancelling leaves it running."""
        limit = check_timeout(timeout)
        operation = self._operation
        try:
            await awaiting.wait(operation, limit)
            return outcome_of(operation, limit)
        finally:
            del self  # as in the function `wait`


async def wait(
    operations: Iterable[OperationT], *, timeout: float | None = None
) -> list[OperationT]:
    """Waits until any of the operations is done, and returns those that are. Cancels none."""
    limit = check_timeout(timeout)
    given, inner = unwrap(operations)
    try:
        await awaiting.wait_any(inner, limit)
        return waiting.pick_finished(given, inner, limit)
    finally:
        del operations, given  # or a traceback would keep a dropped receive taking messages


class Region(RegionBase):
    """Memory that the peer may read, and perhaps write, until this or the connection closes."""

    async def close(self) -> None:
        """Revokes the key. Afterwards the peer cannot change the memory, or learn what it holds."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Connection(ConnectionBase, AsyncClosing):
    """Messages to and from one peer. Any number of tasks may use it at once."""

    async def send(self, data: Buffer, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends the bytes of any buffer. It waits while the peer holds `max_buffered` unread."""
        operation = start_awaited_send(self._channel, data, tag, timeout)
        if operation is not None:
            await finish(operation, timeout)

    async def recv(self, *, tag: int = 0, timeout: float | None = None) -> bytearray:
        """Returns the next message with this tag. Cancelling loses nothing."""
        got = self._whole.start(None, tag, timeout)
        return got if type(got) is bytearray else await finish(got, timeout)

    async def recv_into(self, buffer: Buffer, *, tag: int = 0, timeout: float | None = None) -> int:
        """Puts the next message with this tag in a contiguous buffer, and returns its size."""
        got = self._into.start(buffer, tag, timeout)
        return got if type(got) is int else await finish(got, timeout)

    def __aiter__(self) -> Self:
        """The messages of tag 0, until a clean end."""
        return self

    async def __anext__(self) -> bytearray:
        try:
            return await self.recv()
        except Closed:
            raise StopAsyncIteration from None

    def discard(self, *, tag: int) -> Awaitable[None]:
        """Drops the next message with this tag, now or when it comes, awaited or not."""
        discard(self._channel, tag)
        return Started()

    async def send_many(
        self, messages: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends each as a message of its own, in order, and faster than `send` would."""
        limit, batches = check_timeout(timeout), Batches(self._channel, messages, tag)
        deadline = time.monotonic() + limit
        with counting_sent(batches):
            for batch in batches:
                await finish(
                    batch, None if timeout is None else max(0, deadline - time.monotonic())
                )

    async def send_parts(
        self, buffers: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends several buffers as one message. `recv` would return them joined."""
        await run(start_send_parts, self._channel, buffers, tag, timeout=timeout)

    async def recv_parts(self, *, tag: int = 0, timeout: float | None = None) -> list[bytearray]:
        """Returns the parts of the next message with this tag. A plain message has one."""
        receiver: Receiver[list[bytearray]] = Receiver(self._channel, Form.PARTS)
        parts: list[bytearray] = await finish(receiver.start(None, tag, timeout), timeout)
        return parts

    async def recv_parts_into(
        self, buffers: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> list[int]:
        """Puts each part of the next message in its own buffer, and returns their sizes."""
        receiver: Receiver[list[int]] = Receiver(self._channel, Form.PARTS_INTO)
        sizes: list[int] = await finish(receiver.start(buffers, tag, timeout), timeout)
        return sizes

    async def send_array(self, array: Any, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a NumPy array or a tensor, with its dtype and shape."""
        await run(start_send_parts, self._channel, array, tag, arrays.encode, timeout=timeout)

    async def recv_array(
        self, *, into: Any = None, tag: int = 0, timeout: float | None = None
    ) -> Any:
        """Returns a new NumPy array, or fills and returns `into`, which has its shape and dtype."""
        receiver, argument = self._receiver_for(arrays, into)
        return await finish(receiver.start(argument, tag, timeout), timeout)

    async def send_tree(self, tree: Any, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends nested mappings, lists and tuples of arrays, tensors and plain values."""
        await run(start_send_parts, self._channel, tree, tag, trees.encode, timeout=timeout)

    async def recv_tree(
        self, *, into: Any = None, tag: int = 0, timeout: float | None = None
    ) -> Any:
        """Returns the tree. With `into`, its arrays and tensors land in that tree's own memory."""
        receiver, argument = self._receiver_for(trees, into)
        return await finish(receiver.start(argument, tag, timeout), timeout)

    async def probe(self, *, tag: int | AnyTag = ANY, timeout: float | None = None) -> MessageInfo:
        """Returns the tag and size of the next message, which stays queued."""
        return MessageInfo(*await run(self._start_probe, tag, timeout=timeout))

    async def get(
        self, key: bytes, into: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Fills `into` from the peer's region. `AccessDenied` leaves the connection usable."""
        await run(start_access, self._channel, key, into, offset, False, timeout=timeout)

    async def put(
        self, key: bytes, data: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Writes to the peer's region. After a timeout, what that range holds is undefined."""
        await run(start_access, self._channel, key, data, offset, True, timeout=timeout)

    async def get_many(
        self,
        key: bytes,
        offsets: Integers,
        size: int | Integers,
        *,
        into: Buffer,
        at: Integers | None = None,
        notify: Buffer | None = None,
        tag: int = 0,
        timeout: float | None = None,
    ) -> None:
        """Copies block `i` from `offsets[i]` in the peer's region to `at[i]` in `into`."""
        blocks = key, offsets, size, into, at, notify, tag
        await run(start_batch, self._channel, *blocks, False, timeout=timeout)

    async def put_many(
        self,
        key: bytes,
        offsets: Integers,
        size: int | Integers,
        *,
        data: Buffer,
        at: Integers | None = None,
        notify: Buffer | None = None,
        tag: int = 0,
        timeout: float | None = None,
    ) -> None:
        """As `get_many`, from `data` to the peer's region."""
        blocks = key, offsets, size, data, at, notify, tag
        await run(start_batch, self._channel, *blocks, True, timeout=timeout)

    def expose(self, buffers: Buffer, *, writable: bool = False) -> Region:
        """Lets the peer `get` from a contiguous buffer, and `put` to it if `writable`.

        With a list of buffers, offsets run through them in order.
        """
        return Region(expose(self._channel, buffers, writable), self)

    def isend(self, data: Buffer, *, tag: int = 0) -> Operation[None]:
        """Starts a `send`, which carries on whether or not anyone waits for it."""
        return Operation(start_send(self._channel, data, tag), self)

    def isend_tree(self, tree: Any, *, tag: int = 0) -> Operation[None]:
        """Starts a `send_tree`."""
        return Operation(start_send_parts(self._channel, tree, tag, trees.encode), self)

    def irecv(self, *, tag: int = 0) -> Operation[bytearray]:
        """Starts a `recv`. Receives of one tag get their messages in the order they started."""
        return self._start_receive(Operation, tag, Form.WHOLE)

    def irecv_into(self, buffer: Buffer, *, tag: int = 0) -> Operation[int]:
        """Starts a `recv_into`."""
        return self._start_receive(Operation, tag, Form.INTO, buffer)

    def irecv_tree(self, *, into: Any = None, tag: int = 0) -> Operation[Any]:
        """Starts a `recv_tree`."""
        return self._start_receive_tree(Operation, into, tag)

    def iget(self, key: bytes, into: Buffer, *, offset: int = 0) -> Operation[None]:
        """Starts a `get`. Gets and puts that are under way together have no order."""
        return Operation(start_access(self._channel, key, into, offset, False), self)

    def iput(self, key: bytes, data: Buffer, *, offset: int = 0) -> Operation[None]:
        """Starts a `put`."""
        return Operation(start_access(self._channel, key, data, offset, True), self)

    def iget_many(
        self,
        key: bytes,
        offsets: Integers,
        size: int | Integers,
        *,
        into: Buffer,
        at: Integers | None = None,
        notify: Buffer | None = None,
        tag: int = 0,
    ) -> Operation[None]:
        """Starts a `get_many`."""
        blocks = key, offsets, size, into, at, notify, tag
        return Operation(start_batch(self._channel, *blocks, False), self)

    def iput_many(
        self,
        key: bytes,
        offsets: Integers,
        size: int | Integers,
        *,
        data: Buffer,
        at: Integers | None = None,
        notify: Buffer | None = None,
        tag: int = 0,
    ) -> Operation[None]:
        """Starts a `put_many`."""
        blocks = key, offsets, size, data, at, notify, tag
        return Operation(start_batch(self._channel, *blocks, True), self)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the peer's side holds every message that was sent before."""
        await run(start_flush, self._channel, timeout=timeout)

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Ends cleanly, and returns once the peer's side holds all that was sent."""
        await run(self._start_close, timeout=timeout)

    def abort(self, reason: str = "") -> Awaitable[None]:
        """Ends at once, whether or not this is awaited. The peer's `PeerLost` has the reason."""
        self._abort(reason)
        return Started()

    async def _close_after(self, failure: str | None, *, waits: bool) -> None:
        await run(self._start_close, failure, waits, timeout=CLOSE_TIMEOUT)


class Request(RequestBase[C]):
    """A client that waits for an answer. It is rejected if it is dropped or its listener closes."""

    async def accept(self, private_data: Buffer = b"", *, timeout: float | None = None) -> C:
        """Returns the connection. Raises `PeerLost` if the client has given up."""
        check_timeout(timeout)
        return self._wrap(await finish(self._start_accept(private_data), timeout))

    def reject(self, private_data: Buffer = b"") -> Awaitable[None]:
        """The client's `connect` raises `Rejected`, whether or not this is awaited."""
        self._reject(private_data)
        return Started()


class Listener(ListenerBase[C], Generic[C]):
    """`async for` yields requests until it is closed."""

    async def next_request(self, *, timeout: float | None = None) -> Request[C]:
        """Returns the request that has waited longest."""
        check_timeout(timeout)
        return Request(await finish(self._listener.next_request(), timeout), self._wrap, self)

    async def accept(self, *, timeout: float | None = None) -> C:
        """Takes the next request and accepts it."""
        check_timeout(timeout)
        return self._wrap(await finish(self._listener.accept(), timeout))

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


@Enterable
async def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    **options: Unpack[OptionArguments],
) -> Listener[Connection]:
    """Listens at `host:port`, or with `tcp://`, `shm://` or `rdma://` for that transport alone."""
    check_timeout(timeout)
    listener = await finish(opening.start_listen(address, backlog, options), timeout)
    return Listener(listener, Connection)


@Enterable
async def connect(
    address: AddressLike,
    *,
    private_data: Buffer = b"",
    source: AddressLike | None = None,
    wait: bool = False,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[OptionArguments],
) -> Connection:
    """Returns a connection once the server has accepted. `wait` waits for it to listen."""
    check_timeout(timeout)
    task = opening.start_connect(address, private_data, source, options, wait)
    return Connection(await finish(task, timeout))
