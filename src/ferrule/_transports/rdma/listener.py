"""A listener on a passive endpoint, whatever its connections go on to speak."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from ferrule._runtime.listening import Listener, PendingRequest
from ferrule._runtime.reactor import log
from ferrule._transports.rdma.endpoints import Endpoint, Passive
from ferrule._transports.rdma.starting import closed_on_error

C = TypeVar("C")


class RdmaRequest(PendingRequest[C], Generic[C]):
    listener: "RdmaListener[C]"

    def __init__(self, listener: "RdmaListener[C]", endpoint: Endpoint) -> None:
        super().__init__(listener, endpoint.peer_address, endpoint.private_data)
        self.endpoint = endpoint
        _, self.max_accept_data, self.max_reject_data = endpoint.header.room

    async def send_accept(self, private_data: bytes) -> C:
        with closed_on_error(self.endpoint):
            self.endpoint.when_ended(lambda: None)  # from here on the accept reports that
            return await self.listener.open(self.endpoint, private_data)

    def send_reject(self, private_data: bytes) -> None:
        self.endpoint.reject(private_data)

    def lost(self) -> None:
        assert self.endpoint.error is not None
        self.endpoint.close()
        self.withdraw(self.endpoint.error)


class RdmaListener(Listener[C], Generic[C]):
    """`open` accepts a request with the given private data, and makes the connection."""

    def __init__(
        self,
        passive: Passive,
        backlog: int,
        open: Callable[[Endpoint, bytes], Awaitable[C]],
        discard: Callable[[C], None],
    ) -> None:
        self.passive, self.open, self._discard = passive, open, discard
        passive.on_request = self.on_request
        super().__init__(passive.reactor, passive.local_address, backlog)
        passive.when_ended(lambda: self.shutdown(passive.error))

    def on_request(self, endpoint: Endpoint) -> None:
        if self.full:
            log.info("%s: refused, as the backlog is full", endpoint.peer_address)
            endpoint.reject(busy=True)
            return
        request = self.make_request(endpoint)
        endpoint.when_ended(request.lost)
        self.announce(request)

    def make_request(self, endpoint: Endpoint) -> RdmaRequest[C]:
        return RdmaRequest(self, endpoint)

    def stop_listening(self) -> None:
        self.passive.close()

    def discard(self, connection: C) -> None:
        self._discard(connection)
