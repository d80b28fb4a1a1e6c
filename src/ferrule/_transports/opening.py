"""What opening a stream gives, and the shape of a transport that a TCP handshake can move to."""

from typing import Any, NamedTuple, Protocol

from ferrule._base.address import Address
from ferrule._base.operation import Operation
from ferrule._base.options import Options
from ferrule._protocol.handshake import FEATURES
from ferrule._protocol.stream import Stream
from ferrule._runtime.reactor import Reactor

TOKEN_SIZE = 16


class Opened:
    """A stream that both sides have agreed on, and what each learnt of the other."""

    encrypted = False
    peer_certificate: dict[str, Any] | None = None
    peer_der: bytes | None = None  # the same certificate, as it was sent

    def __init__(
        self,
        stream: Stream,
        local_address: Address,
        peer_address: Address,
        private_data: bytes,
        peer_max_message_size: int,
        peer_max_buffered: int,
        passed_over: dict[str, str],
        peer_features: int = 0,
    ) -> None:
        self.stream, self.local_address, self.peer_address = stream, local_address, peer_address
        self.private_data, self.passed_over = private_data, passed_over
        self.peer_max_message_size = peer_max_message_size
        self.peer_max_buffered = peer_max_buffered
        self.features = FEATURES & peer_features  # those that both sides have


class HandshakeInfo(NamedTuple):
    """What a TCP handshake has settled. The tokens prove that a new stream joins its two ends."""

    reactor: Reactor
    options: Options
    local_address: Address
    peer_address: Address
    client_token: bytes
    server_token: bytes


class Invitation(Protocol):
    """The server's side of a move. It serves the client's `join` by itself."""

    details: bytes  # tells the client where to come
    stream: Operation[Stream]

    def close(self) -> None:
        """Stops waiting. A stream that was made is the caller's to close."""


class Upgrade(Protocol):
    """A module with these functions, which run in jobs. An OSError says why it cannot be done."""

    def obstacle(self, options: Options) -> str | None:
        """What rules this transport out here, with the remedy, as far as is cheap to see."""

    async def invite(self, handshake: HandshakeInfo) -> Invitation: ...

    async def join(self, handshake: HandshakeInfo, details: bytes) -> Stream: ...
