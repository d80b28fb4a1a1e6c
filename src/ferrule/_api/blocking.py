"""The objects of `ferrule`, whose calls block the thread.

Every call that takes `timeout` raises TimeoutError when it runs out, and then has had no effect,
unless it says otherwise. Ctrl-C does the same. Once a call has returned or raised, ferrule never
touches its buffer again.
"""

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Self, TypeVar, Unpack

from ferrule._api import arrays, trees
from ferrule._api.closing import Closing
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
from ferrule._progress import waiting
from ferrule._progress.accesses import expose, start_access, start_batch
from ferrule._progress.channel import Channel
from ferrule._progress.fastpath import Receiver, Sender
from ferrule._progress.receives import Form, discard
from ferrule._progress.sends import Batches, start_flush, start_send, start_send_parts
from ferrule._progress.waiting import check_timeout, finish, perform, run

T = TypeVar("T")
C = TypeVar("C")


class Operation(OperationBase[T]):
    """A send, receive, get or put under way. Its buffer is ferrule's until it is done.

    Dropping a receive cancels it, and its message stays queued. Anything else goes on.
    """

    __slots__ = ()

    def wait(self, *, timeout: float | None = None) -> T:
        """Returns its result or raises its error. A wait that times out does not cancel it."""
        limit = check_timeout(timeout)
        operation = self._operation
        try:
            waiting.wait(operation, limit)
            return outcome_of(operation, limit)
        finally:
            del self  # as in the function `wait`


def wait(operations: Iterable[OperationT], *, timeout: float | None = None) -> list[OperationT]:
    """Waits until any of the operations is done, and returns those that are. Cancels none."""
    limit = check_timeout(timeout)
    given, inner = unwrap(operations)
    try:
        waiting.wait_any(inner, limit)
        return waiting.pick_finished(given, inner, limit)
    finally:
        del operations, given  # or a traceback would keep a dropped receive taking messages


class Region(RegionBase):
    """Memory that the peer may read, and perhaps write, until this or the connection closes."""

    def close(self) -> None:
        """Revokes the key. Afterwards the peer cannot change the memory, or learn what it holds."""
        self._close()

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

    # `send` is inherited from the compiled `Sender`. A receive reaches `Receiver.__getitem__` by a
    # subscript, since Ctrl-C could drop the result of a call.

    def recv(self, *, tag: int = 0, timeout: float | None = None) -> bytearray:
        """Returns the next message with this tag. A timeout loses nothing."""
        return self._whole[None:tag:timeout]

    def recv_into(self, buffer: Buffer, *, tag: int = 0, timeout: float | None = None) -> int:
        """Puts the next message with this tag in a contiguous buffer, and returns its size.

        After `BufferTooSmall` or a timeout the message is still queued.
        """
        return self._into[buffer:tag:timeout]

    def __iter__(self) -> Iterator[bytearray]:
        """The messages of tag 0, until a clean end."""
        return self

    def __next__(self) -> bytearray:
        try:
            return self._whole[None:0:None]
        except Closed:
            raise StopIteration from None

    def discard(self, *, tag: int) -> None:
        """Drops the next message with this tag, now or when it comes. It never waits."""
        discard(self._channel, tag)

    def send_many(
        self, messages: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends each as a message of its own, in order, and faster than `send` would.

        The timeout is for all of them. If it raises, `.sent` of the error counts those that went.
        """
        limit, batches = check_timeout(timeout), Batches(self._channel, messages, tag)
        deadline = time.monotonic() + limit
        with counting_sent(batches):
            for batch in batches:
                finish(batch, None if timeout is None else max(0, deadline - time.monotonic()))

    def send_parts(
        self, buffers: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends several buffers as one message. `recv` would return them joined."""
        run(start_send_parts, self._channel, buffers, tag, timeout=timeout)

    def recv_parts(self, *, tag: int = 0, timeout: float | None = None) -> list[bytearray]:
        """Returns the parts of the next message with this tag. A plain message has one."""
        receiver: Receiver[list[bytearray]] = Receiver(self._channel, Form.PARTS)
        return receiver[None:tag:timeout]

    def recv_parts_into(
        self, buffers: Iterable[Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> list[int]:
        """Puts each part of the next message in its own buffer, and returns their sizes.

        If there are too few buffers, or one is too small, the message is still queued.
        """
        receiver: Receiver[list[int]] = Receiver(self._channel, Form.PARTS_INTO)
        return receiver[buffers:tag:timeout]

    def send_array(self, array: Any, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a NumPy array or a tensor, with its dtype and shape.

        What cannot give its values raises TypeError, with the remedy.
        """
        run(start_send_parts, self._channel, array, tag, arrays.encode, timeout=timeout)

    def recv_array(self, *, into: Any = None, tag: int = 0, timeout: float | None = None) -> Any:
        """Returns a new NumPy array, or fills and returns `into`, which has its shape and dtype.

        Any other message raises ValueError and stays queued.
        """
        receiver, argument = self._receiver_for(arrays, into)
        return receiver[argument:tag:timeout]

    def send_tree(self, tree: Any, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends nested mappings, lists and tuples of arrays, tensors and plain values."""
        run(start_send_parts, self._channel, tree, tag, trees.encode, timeout=timeout)

    def recv_tree(self, *, into: Any = None, tag: int = 0, timeout: float | None = None) -> Any:
        """Returns the tree. With `into`, its arrays and tensors land in that tree's own memory.

        A message that does not match raises ValueError before a byte is written, and stays queued.
        """
        receiver, argument = self._receiver_for(trees, into)
        return receiver[argument:tag:timeout]

    def probe(self, *, tag: int | AnyTag = ANY, timeout: float | None = None) -> MessageInfo:
        """Returns the tag and size of the next message, which stays queued."""
        return MessageInfo(*run(self._start_probe, tag, timeout=timeout))

    def get(
        self, key: bytes, into: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Fills `into` from the peer's region. `AccessDenied` leaves the connection usable."""
        run(start_access, self._channel, key, into, offset, False, timeout=timeout)

    def put(
        self, key: bytes, data: Buffer, *, offset: int = 0, timeout: float | None = None
    ) -> None:
        """Writes to the peer's region. After a timeout, what that range holds is undefined."""
        run(start_access, self._channel, key, data, offset, True, timeout=timeout)

    def get_many(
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
        """Copies block `i` from `offsets[i]` in the peer's region to `at[i]` in `into`.

        All count bytes, and without `at` the blocks are packed. Once all have landed, the peer
        gets `notify` as a message with this tag.
        """
        blocks = key, offsets, size, into, at, notify, tag
        run(start_batch, self._channel, *blocks, False, timeout=timeout)

    def put_many(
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
        run(start_batch, self._channel, *blocks, True, timeout=timeout)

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

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the peer's side holds every message that was sent before."""
        run(start_flush, self._channel, timeout=timeout)

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Ends cleanly, and returns once the peer's side holds all that was sent.

        After a timeout, unfinished sends are given up and the rest is left to arrive.
        """
        run(self._start_close, timeout=timeout)

    def abort(self, reason: str = "") -> None:
        """Ends at once. Calls here raise `Closed`, and the peer's `PeerLost` with this reason."""
        self._abort(reason)

    def _close_after(self, failure: str | None, *, waits: bool) -> None:
        run(self._start_close, failure, waits, timeout=CLOSE_TIMEOUT)


class Request(RequestBase[C]):
    """A client that waits for an answer. It is rejected if it is dropped or its listener closes."""

    def accept(self, private_data: Buffer = b"", *, timeout: float | None = None) -> C:
        """Returns the connection. Raises `PeerLost` if the client has given up."""
        return perform[self._start_accept, (private_data,), timeout, self._wrap]

    def reject(self, private_data: Buffer = b"") -> None:
        """The client's `connect` raises `Rejected` with this data."""
        self._reject(private_data)


class Listener(ListenerBase[C], Generic[C]):
    """Iterating yields requests until it is closed."""

    def next_request(self, *, timeout: float | None = None) -> Request[C]:
        """Returns the request that has waited longest."""
        wrap = functools.partial(Request, wrap=self._wrap, listener=self)
        return perform[self._listener.next_request, (), timeout, wrap]

    def accept(self, *, timeout: float | None = None) -> C:
        """Takes the next request and accepts it."""
        return perform[self._listener.accept, (), timeout, self._wrap]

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
    wait: bool = False,
    timeout: float | None = CONNECT_TIMEOUT,
    **options: Unpack[OptionArguments],
) -> Connection:
    """Returns a connection once the server has accepted.

    Raises `Rejected` if it says no, a plain ConnectionRefusedError if nobody is listening, and
    `TransportUnavailable` if no transport that is allowed can be had. With `wait`, it tries
    again while nobody is listening, until its timeout.
    """
    arguments = address, private_data, source, options, wait
    return perform[opening.start_connect, arguments, timeout, Connection]
