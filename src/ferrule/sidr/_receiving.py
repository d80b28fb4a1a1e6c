"""A messenger's receiving half: runs a handler once for each message, then gives the receipt."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ferrule._base.errors import ProtocolError
from ferrule._runtime.handlers import Handlers
from ferrule._runtime.reactor import Reactor, log
from ferrule._transports.rdma import sidr
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule.sidr._protocol import Ledger, Message, Receipt

if TYPE_CHECKING:
    import asyncio

BACKLOG_BYTES = 1 << 20  # each message in it also holds an id


class Delivery:
    """A message that waits for its handler, and the request that its receipt will answer."""

    def __init__(self, message: Message, request: Endpoint) -> None:
        self.key = message.stream, message.sequence
        self.request: Endpoint | None = request
        self.started = False
        self._peer = request.peer_address

    def __str__(self) -> str:
        return str(self._peer)

    def answer(self, receipt: Receipt) -> None:
        request, self.request = self.request, None
        if request:
            sidr.reply(request, receipt.pack())


class ReportingHandlers(Handlers):
    """Tells the service thread when each handler has returned, and when none will run again."""

    def __init__(
        self,
        reactor: Reactor,
        loop: "asyncio.AbstractEventLoop | None",
        on_handled: Callable[[Delivery], object],
        on_closed: Callable[[], object],
    ) -> None:
        super().__init__(reactor, loop, limit=BACKLOG_BYTES)
        self._on_handled, self._on_closed = on_handled, on_closed
        self._current: Delivery | None = None

    def offer(self, message: Message, delivery: Delivery) -> Receipt | None:
        """Queues the message, or returns the receipt that says why not."""
        with self._changed:
            before = self.backlog
            self.deliver(message.id, message.payload, delivery)
            if self.backlog > before:
                return None
            return Receipt.CLOSED if self._closed else Receipt.NO_HANDLER

    def _take(self) -> tuple[int, bytes, object] | None:
        done, self._current = self._current, None
        if done:
            self._reactor.call_soon(self._on_handled, done)
        return super()._take()

    def _call(self, id: int, payload: bytes, peer: object) -> object:
        assert isinstance(peer, Delivery)
        with self._changed:
            if self._closed:
                return None
            handler = self._table.get(id)
            self._current, peer.started = peer, handler is not None
        return None if handler is None else handler(payload)

    def _drop_all(self) -> None:
        if not self._closed:
            self._reactor.call_soon(self._on_closed)
        super()._drop_all()


class Receiver:
    """For the service thread."""

    def __init__(
        self,
        reactor: Reactor,
        loop: "asyncio.AbstractEventLoop | None",
        on_closed: Callable[[], object],
    ) -> None:
        self.handlers = ReportingHandlers(reactor, loop, self._handled, on_closed)
        self._ledger = Ledger()
        self._pending: dict[tuple[bytes, int], Delivery] = {}
        self._handler_waits = 0

    def on_request(self, request: Endpoint) -> None:
        try:
            message = Message.unpack(request.private_data, request.peer_address)
        except ProtocolError as error:
            log.info("rejected: %s", error)
            request.reject()
            return
        now = time.monotonic()
        if self._ledger.is_repeat(message, now):
            self._answer_repeat(message, request)
        elif self.handlers.full or not self._ledger.has_room(message, now):
            sidr.reply(request, Receipt.BUSY.pack())
        else:
            self._take(message, request, now)

    def handler_waits(self) -> None:
        """A handler waits for a peer, whose own may be waiting for our receipts. So give them."""
        self._handler_waits += 1
        while self._pending:
            self._pending.popitem()[1].answer(Receipt.HANDLED)

    def handler_resumes(self) -> None:
        self._handler_waits -= 1

    def close(self) -> None:
        """After the handlers were closed."""
        while self._pending:
            _, delivery = self._pending.popitem()
            delivery.answer(Receipt.HANDLED if delivery.started else Receipt.CLOSED)

    def _take(self, message: Message, request: Endpoint, now: float) -> None:
        delivery = Delivery(message, request)
        if (refusal := self.handlers.offer(message, delivery)) is not None:
            delivery.answer(refusal)
            return
        self._ledger.record(message, now)
        if self._handler_waits:
            delivery.answer(Receipt.HANDLED)
        else:
            self._pending[delivery.key] = delivery

    def _answer_repeat(self, message: Message, request: Endpoint) -> None:
        """While a handler is due, tries are in turn kept for the receipt and told to ask again."""
        delivery = self._pending.get((message.stream, message.sequence))
        if delivery is None:
            sidr.reply(request, Receipt.HANDLED.pack())
        elif delivery.request is None:
            delivery.request = request
        else:
            delivery.answer(Receipt.BUSY)
            sidr.reply(request, Receipt.BUSY.pack())

    def _handled(self, delivery: Delivery) -> None:
        self._pending.pop(delivery.key, None)
        delivery.answer(Receipt.HANDLED if delivery.started else Receipt.NO_HANDLER)
