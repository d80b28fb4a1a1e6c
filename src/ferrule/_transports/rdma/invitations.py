"""A further RDMA connection between two ends that have met, and prove that with two tokens."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import ProtocolError
from ferrule._base.operation import Operation
from ferrule._base.options import Options
from ferrule._protocol.rdma_headers import FerruleHeader
from ferrule._runtime.reactor import Reactor
from ferrule._runtime.tasks import Job
from ferrule._transports.rdma import starting
from ferrule._transports.rdma.adapters import is_dialable
from ferrule._transports.rdma.endpoints import Endpoint, Passive
from ferrule._transports.rdma.starting import closed_on_error
from ferrule._transports.rdma.tuning import Tuning

T = TypeVar("T")

PLACE_SIZE = 18


def header_for(options: Options) -> FerruleHeader:
    return FerruleHeader(options.max_message_size, options.max_buffered)


class Place(NamedTuple):
    """Where the server listens."""

    port: int
    host: str | None  # None is the address at which the client has reached it already

    def pack(self) -> bytes:
        ip = ipaddress.ip_address(self.host or "::")
        mapping = bytes(10) + b"\xff\xff" if ip.version == 4 else b""
        return self.port.to_bytes(2, "big") + mapping + ip.packed

    @classmethod
    def unpack(cls, data: bytes) -> "Place":
        port = int.from_bytes(data[:2], "big")
        if len(data) != PLACE_SIZE or not port:
            raise ProtocolError("it sent an RDMA invitation that names no port")
        if not any(data[2:]):
            return cls(port, None)
        ip = ipaddress.IPv6Address(data[2:])
        if not is_dialable(host := str(ip.ipv4_mapped or ip)):
            raise ProtocolError(f"it sent an RDMA invitation to {host}, which no adapter has")
        return cls(port, host)


class Invitation(Generic[T]):
    """Listens on ports of its own for the one client that has the token."""

    details = b""  # the places

    def __init__(
        self,
        reactor: Reactor,
        options: Options,
        token: bytes,
        accept: Callable[[Endpoint], Awaitable[T]],
        undo: Callable[[T], object],
    ) -> None:
        self._reactor, self._options, self._token, self._accept = reactor, options, token, accept
        self._job: Job[T] = Job(reactor, "waiting for RDMA", undo=undo)
        self._passives: list[Passive] = []
        self._request: Endpoint | None = None
        self.stream: Operation[T] = self._job

    async def listen(self, host: str, *, known: bool) -> None:
        """`known` says that this is where the client has reached us."""
        header, tuning = header_for(self._options), Tuning.of(self._options)
        passive = await starting.listen(self._reactor, Address(host, 0), header, 8, tuning=tuning)
        passive.on_request = self._on_request
        passive.when_ended(passive.close)
        self._passives.append(passive)
        self.details += Place(passive.local_address.port, None if known else host).pack()

    def give_up(self, error: Exception) -> None:
        """The client will not come. One that has come finds its own way to fail."""
        if self._request is None:
            self._job.fail(error)

    def close(self) -> None:
        self._stop_listening()
        if self._job.cancel() and self._request:
            # After the job has stopped; one that never began would not close it.
            self._reactor.call_soon(self._request.close)

    def _stop_listening(self) -> None:
        while self._passives:
            self._passives.pop().close()

    def _on_request(self, request: Endpoint) -> None:
        if not hmac.compare_digest(request.private_data, self._token) or self._job.finished:
            request.reject()
            return
        self._stop_listening()
        self._request = request
        self._job.start(self._admit(request))

    async def _admit(self, request: Endpoint) -> T:
        with closed_on_error(request):
            return await self._accept(request)


async def follow(
    reactor: Reactor,
    options: Options,
    there: Address,
    source: str,
    server_token: bytes,
    connect: Callable[[Endpoint, Callable[[bytes], None]], Awaitable[T]],
) -> T:
    """`connect` is also given the check of the answer, since another host may have that address."""

    def check_token(token: bytes) -> None:
        if not hmac.compare_digest(token, server_token):
            raise ProtocolError(f"{there} is not the program that invited us")

    return await starting.dial(
        reactor,
        there,
        Address(source, 0),
        header_for(options),
        lambda endpoint: connect(endpoint, check_token),
        tuning=Tuning.of(options),
    )
