"""The objects of `compat.verbs` and `compat.libfabric`, whose calls block the thread."""

import functools
from typing import Generic, Self, TypeVar

from ferrule._api import blocking
from ferrule._api.closing import Closing
from ferrule._base.operation import Operation
from ferrule._base.options import CLOSE_TIMEOUT, Buffer
from ferrule._progress import waiting
from ferrule._progress.waiting import check_timeout, finish, perform
from ferrule.compat._plain.shared import ConnectionBase, FabricFacts, RegionBase, bytes_of, view_of

C = TypeVar("C")


def _finish_if_started(operation: Operation[None] | None, timeout: float | None = None) -> None:
    if operation is not None:
        waiting.finish(operation, timeout)


class Connection(ConnectionBase, Closing):
    """Bare RDMA messages to and from one peer. Any number of threads may use it at once.

    Its calls raise `Closed` once either side has disconnected, which is also how a killed peer
    looks, and `PeerLost` when the fabric reports a failure. Receives first return the messages
    that had arrived. Every buffer is copied, and is the caller's again when the call ends.
    """

    def send(self, data: Buffer, *, timeout: float | None = None) -> None:
        """Posts one send, for which the peer needs a large enough receive.

        After a timeout the peer never receives the message.
        """
        perform[self._start_send, (data,), timeout, None]

    def recv(self, *, timeout: float | None = None) -> bytearray:
        """Returns the next message. A timeout loses nothing."""
        return perform[self._start_recv, (), timeout, None]

    def recv_into(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        """Returns the size. After `BufferTooSmall` or a timeout the message is still queued."""
        with bytes_of(buffer, writable=True) as into:
            return perform[self._start_recv, (), timeout, functools.partial(self._land, into)]

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Waits for what was posted, then disconnects. If that times out, it aborts."""
        check_timeout(timeout)
        _finish_if_started(self._start_close(), timeout)

    def abort(self) -> None:
        """Disconnects at once."""
        _finish_if_started(self._start_abort())

    def _close_without_waiting(self) -> None:
        self._start_close()


class Region(RegionBase):
    """Memory that the peer may read, and perhaps write, until this or the connection closes."""

    def close(self) -> None:
        """Revokes the key. A peer that uses it afterwards breaks the connection."""
        _finish_if_started(self._start_close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class VerbsConnection(Connection):
    """Also reads and writes remote memory. An address or key that is refused ends it."""

    def register(self, buffer: Buffer, *, writable: bool = False) -> Region:
        """Holds a contiguous buffer for the peer to read, and to write if `writable`.

        Raises `TransportUnavailable` if the locked-memory limit does not allow it.
        """
        wrap = functools.partial(Region, connection=self)
        return perform[self._start_register, (buffer, writable), None, wrap]

    def read(self, address: int, key: int, into: Buffer, *, timeout: float | None = None) -> None:
        """Fills `into` from the peer's memory. A timeout leaves it untouched."""
        check_timeout(timeout)
        with bytes_of(into, writable=True) as view:
            copy = bytearray(len(view))
            finish(self._start_access(address, key, copy, False), timeout)
            view[:] = copy

    def write(self, address: int, key: int, data: Buffer, *, timeout: float | None = None) -> None:
        """Writes to the peer's memory, ahead of any later send. After a timeout it may yet land."""
        check_timeout(timeout)
        finish(self._start_access(address, key, bytearray(view_of(data)), True), timeout)


class Request(blocking.Request[C], FabricFacts):
    """A client that waits for an answer. It is rejected if it is dropped or its listener closes."""


class Listener(blocking.Listener[C], Generic[C]):
    """Iterating yields requests until it is closed."""

    def next_request(self, *, timeout: float | None = None) -> Request[C]:
        """Returns the request that has waited longest."""
        wrap = functools.partial(Request, wrap=self._wrap, listener=self)
        return perform[self._listener.next_request, (), timeout, wrap]
