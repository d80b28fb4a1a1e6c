"""The objects of `ferrule`, whose calls block the thread.

Every call that takes `timeout` raises TimeoutError when it runs out, and then has had no effect,
unless it says otherwise. Ctrl-C does the same. Once a call has returned or raised, ferrule never
touches its buffer again.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from ferrule._api import arrays, quick
from ferrule._api.closing import Closing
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
from ferrule._base.address import AddressLike
from ferrule._base.errors import Closed
from ferrule._base.options import (
    BACKLOG,
    CLOSE_TIMEOUT,
    CONNECT_TIMEOUT,
    Buffer,
    OptionArguments,
)
from ferrule._connect import opening
from ferrule._progress import waiting
from ferrule._progress.channel import Channel
from ferrule._progress.ports import Sender
from ferrule._progress.waiting import check_timeout, finish, perform

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
C = TypeVar("C")


class Operation(OperationBase[T]):
    """A send, receive, get or put under way. Its buffer is ferrule's until it is done."""

    __slots__ = ()

    def wait(self, *, timeout: float | None = None) -> T:
        """Returns its result or raises its error. A wait that times out does not cancel it."""
        limit = check_timeout(timeout)
        waiting.wait(self._operation, limit)
        return self._outcome(limit)


def wait(operations: Iterable[OperationT], *, timeout: float | None = None) -> list[OperationT]:
    """Waits until any of the operations is done, and returns those that are. Cancels none."""
    limit = check_timeout(timeout)
    given, inner = unwrap(operations)
    waiting.wait_any(inner, limit)
    return waiting.pick_finished(given, inner, limit)


class Region(RegionBase):
    """Memory that the peer may read, and perhaps write, until this or the connection closes."""

    def close(self) -> None:
        """Revokes the key. Afterwards the peer cannot change the memory, or learn what it holds."""
        finish(self._start_close(), REVOKE_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Connection(ConnectionBase, Sender, Closing):
    """Messages to and from one peer. Any number of threads may use it at once.

    Its calls raise `Closed` after a clean close and `PeerLost` when the peer has died, aborted
    or become unreachable. Receives first return the messages that had arrived.
    """

    __slots__ = ("_into", "_whole")  # which Python looks up faster

    def __init__(self, channel: Channel) -> None:
        Sender.__init__(self, channel)
        ConnectionBase.__init__(self, channel)

    @quick.implemented_by(quick.recv)
    def recv(self, *, tag: int = 0, timeout: float | None = None) -> bytearray:  # type: ignore[empty-body]
        """Returns the next message with this tag. A timeout loses nothing."""

    @quick.implemented_by(quick.recv_into)
    def recv_into(self, buffer: Buffer, *, tag: int = 0, timeout: float | None = None) -> int:  # type: ignore[empty-body]
        """Puts the next message with this tag in a contiguous buffer, and returns its size.

        After `BufferTooSmall` or a timeout the message is still queued.
        """

    def send_parts(
        self, buffers: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends several buffers as one message. `recv` would return them joined."""
        perform[self._channel.isend_parts, (buffers, tag), timeout, None]

    def recv_parts(self, *, tag: int = 0, timeout: float | None = None) -> list[bytearray]:
        """Returns the parts of the next message with this tag. A plain message has one."""
        return self._parts[None:tag:timeout]

    def send_array(self, array: Any, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a NumPy array or a CPU DLPack tensor, with its dtype and shape.

        Raises TypeError for objects, masked arrays and memory on a GPU.
        """
        self.send_parts(arrays.encode(array), tag=tag, timeout=timeout)

    def recv_array(self, *, tag: int = 0, timeout: float | None = None) -> "NDArray[Any]":
        """Returns a new, writable array. Any other message raises ValueError and stays queued."""
        return self._arrays[arrays.decode : tag : timeout]

    def probe(self, *, tag: int | AnyTag = ANY, timeout: float | None = None) -> MessageInfo:
        """Returns the tag and size of the next message, which stays queued."""
        check_timeout(timeout)
        return MessageInfo(*finish(self._start_probe(tag), timeout))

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

    def get(
        self, key: bytes, into: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Fills `into` from the peer's region. `AccessDenied` leaves the connection usable."""
        perform[self._channel.access_memory, (key, into, offset, False), timeout, None]

    def put(
        self, key: bytes, data: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Writes to the peer's region. After a timeout, what that range holds is undefined."""
        perform[self._channel.access_memory, (key, data, offset, True), timeout, None]

    def iget(self, key: bytes, into: Buffer, *, offset: int = 0) -> Operation[None]:
        """Starts a `get`. Gets and puts that are under way together have no order."""
        return Operation(self._channel.access_memory(key, into, offset, False), self)

    def iput(self, key: bytes, data: Buffer, *, offset: int = 0) -> Operation[None]:
        """Starts a `put`."""
        return Operation(self._channel.access_memory(key, data, offset, True), self)

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the peer's side holds every message that was sent before."""
        check_timeout(timeout)
        finish(self._channel.flush(), timeout)

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Delivers what was sent, then ends cleanly. If that times out, it aborts."""
        check_timeout(timeout)
        finish(self._start_close(), timeout)

    def abort(self) -> None:
        """Ends at once. Calls here raise `Closed`, and the peer's raise `PeerLost`."""
        self._abort()

    def _close_without_waiting(self) -> None:
        self._start_close()


class Request(RequestBase[C]):
    """A caller that waits for an answer. It is rejected if it is dropped or its listener closes."""

    def accept(self, private_data: Buffer = b"", *, timeout: float | None = None) -> C:
        """Returns the connection. Raises `PeerLost` if the caller has given up."""
        return perform[self._start_accept, (private_data,), timeout, self._wrap]

    def reject(self, private_data: Buffer = b"") -> None:
        """The caller's `connect` raises `Rejected` with this data."""
        self._reject(private_data)


class Listener(ListenerBase[C], Generic[C]):
    """Iterating yields requests until it is closed."""

    def next_request(self, *, timeout: float | None = None) -> Request[C]:
        """Returns the caller that has waited longest."""
        wrap = functools.partial(Request, wrap=self._wrap, listener=self)
        return perform[self._door.next_request, (), timeout, wrap]

    def accept(self, *, timeout: float | None = None) -> C:
        """Takes the next request and accepts it."""
        return perform[self._door.accept, (), timeout, self._wrap]

    def close(self) -> None:
        """Rejects the requests that are unanswered. Connections carry on."""
        finish(self._start_close(), None)

    def __iter__(self) -> Iterator[Request[C]]:
        return self

    def __next__(self) -> Request[C]:
        try:
            return self.next_request()
        except Closed:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def listen(
    address: AddressLike,
    *,
    backlog: int = BACKLOG,
    timeout: float | None = None,
    **options: Unpack[OptionArguments],
) -> Listener[Connection]:
    """Listens at `host:port`, or with `tcp://`, `shm://` or `rdma://` for that transport alone."""
    wrap = functools.partial(Listener, wrap=Connection)
    return perform[opening.start_listen, (address, backlog, options), timeout, wrap]


def connect(
    address: AddressLike,
    *,
    private_data: Buffer = b"",
    source: AddressLike | None = None,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[OptionArguments],
) -> Connection:
    """Returns a connection once the server has accepted.

    Raises `Rejected` if it says no, a plain ConnectionRefusedError if nobody is listening, and
    `TransportUnavailable` if no transport that is allowed can be had.
    """
    arguments = address, private_data, source, options
    return perform[opening.start_connect, arguments, timeout, Connection]
