"""RDMA without connections: one-shot requests and small messages. For asyncio, see `.aio`.

Both travel in the connection manager's service-id requests (SIDR), so no queue pair is made.
They need InfiniBand or RoCE, and raise `TransportUnavailable` elsewhere. Data is copied at once.
"""

import functools
from typing import Self

from ferrule._api.blocking import Listener, Operation
from ferrule._base.address import AddressLike
from ferrule._base.options import BACKLOG, CLOSE_TIMEOUT, Buffer
from ferrule._progress.waiting import check_timeout, finish, perform
from ferrule._transports.rdma.private_data import Chooser
from ferrule.sidr import _messenger, _requests
from ferrule.sidr._protocol import MAX_PAYLOAD, RequestHeader

__all__ = ["MAX_PAYLOAD", "MAX_REPLY", "MAX_REQUEST", "Client", "Messenger", "listen"]

MAX_REQUEST = RequestHeader.room.connect
MAX_REPLY = RequestHeader.room.accept


def listen(
    address: AddressLike, *, backlog: int = BACKLOG, timeout: float | None = None
) -> Listener[None]:
    """Listens at `host:port`. A request's `accept` sends the reply, and returns nothing.

    If a reply is lost, the request comes again.
    """
    wrap = functools.partial(Listener, wrap=lambda _: None)
    return perform[_requests.start_listen, (address, backlog), timeout, wrap]


class Client(_requests.ClientBase):
    """Has at most `quota` requests in progress, and starts the rest in order. For any thread."""

    def request(
        self, address: AddressLike, data: Buffer | Chooser = b"", *, timeout: float | None = None
    ) -> bytes:
        """Returns the server's reply.

        Raises `Rejected` if it says no, a plain ConnectionRefusedError if nobody is listening,
        and `PeerLost` if it cannot be reached. After a timeout it may still see the request.
        """
        start = functools.partial(self._start_request, awaited=True)
        return perform[start, (address, data), timeout, None]

    def irequest(self, address: AddressLike, data: Buffer | Chooser = b"") -> Operation[bytes]:
        """Starts a `request`. Cancelling it frees its place in the quota."""
        return Operation(self._start_request(address, data, awaited=False), self)

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until every earlier request has ended. A timeout cancels none of them.

        Raises the first failure among them that no `wait` or `flush` has raised yet.
        """
        check_timeout(timeout)
        finish(self._start_flush(), timeout)

    def close(self) -> None:
        """Ends every request and flush with `Closed`. May be repeated."""
        finish(self._start_close(), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Messenger(_messenger.MessengerBase):
    """Sends and receives small messages. Handlers run once for each, on a thread of their own.

    A message that has no receipt after `retry_timeout` seconds is sent again, up to `retries`
    times, and that wait doubles until it is eight times as long.
    """

    def __init__(
        self,
        address: AddressLike,
        max_outstanding: int = _messenger.MAX_OUTSTANDING,
        *,
        retry_timeout: float = _messenger.RETRY_TIMEOUT,
        retries: int = _messenger.RETRIES,
    ) -> None:
        finish(self._start_open(address, max_outstanding, retry_timeout, retries, None), None)

    def send(
        self, address: AddressLike, id: int, data: Buffer, *, timeout: float | None = None
    ) -> None:
        """Returns once the message is on its way; `flush` tells whether it arrived.

        It waits while `max_outstanding` are in flight. After a timeout the message is not sent.
        """
        perform[self._start_send, (address, id, data), timeout, None]

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until every earlier message was handled or has failed. A timeout withdraws none.

        Raises the first failure since the last flush: ConnectionRefusedError if nobody was
        listening, `Rejected` if the id had no handler, or `PeerLost`.
        """
        check_timeout(timeout)
        finish(self._start_flush(), timeout)

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Starts no more handlers, waits for the running one, and ends waiters with `Closed`.

        Messages in flight are dropped, with a warning in the log, once a second passes without
        a receipt. May be repeated, and called from a handler. A timeout still closes.
        """
        check_timeout(timeout)
        finish(self._start_close(), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
