"""What the two sides of a handshake share: its socket, its records and its transports."""

import functools
import importlib
import os
import socket
from typing import cast

from ferrule._base.address import Address
from ferrule._base.errors import Error, PeerLost, ProtocolError
from ferrule._base.options import Options
from ferrule._protocol.handshake import MAX_BODY, NONCE_SIZE, Codec, Hello, Kind
from ferrule._protocol.stream import Stream
from ferrule._runtime.reactor import Reactor
from ferrule._runtime.sockets import address_of
from ferrule._runtime.tasks import readable
from ferrule._transports.opening import TOKEN_SIZE, HandshakeInfo, Opened, Upgrade
from ferrule._transports.tcp import TcpStream


@functools.cache
def upgrade_to(transport: str) -> Upgrade:
    return cast(Upgrade, importlib.import_module(f"ferrule._transports.{transport}"))


def reason_of(error: OSError) -> str:
    return error.strerror or str(error)


class Handshake:
    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket,
        peer_address: Address,
        options: Options,
        *,
        is_server: bool,
    ) -> None:
        self.reactor, self.sock, self.options = reactor, sock, options
        self.peer_address = peer_address
        self.codec = Codec(is_server=is_server)
        self.passed_over: dict[str, str] = {}
        self.stream: Stream | None = None  # other than TCP
        self._unsent = b""
        self._local_address: Address | None = None

    def local_address(self) -> Address:
        if self._local_address is None:
            self._local_address = address_of(self.sock.getsockname())
        return self._local_address

    def own_hello(self, transports: tuple[str, ...] = (), private_data: bytes = b"") -> bytes:
        options = self.options
        return Hello(
            options.secret is not None,
            os.urandom(NONCE_SIZE),
            options.max_message_size,
            options.max_buffered,
            transports,
            private_data,
        ).encode()

    def say(self, kind: Kind, body: bytes = b"") -> None:
        """It leaves with the next `flush` or `hear`."""
        self._unsent += self.codec.encode(kind, body)

    def flush(self) -> None:
        """A whole handshake is smaller than the buffer of any socket, so this never has to wait."""
        unsent, self._unsent = self._unsent, b""
        try:
            if unsent:
                self.sock.sendall(unsent, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._lost(reason_of(error)) from None

    async def hear(self, *expected: Kind) -> tuple[Kind, bytes]:
        if self._unsent:
            self.flush()
        while not self.codec.unread or (record := self.codec.decode()) is None:
            await readable(self.sock.fileno())
            self.read()
        if record[0] not in expected:
            raise self.out_of_turn(*record)
        return record

    def out_of_turn(self, kind: Kind, body: bytes) -> Error:
        return ProtocolError(f"its handshake has a {kind.name} out of turn")

    def read(self) -> bool:
        try:
            data = self.sock.recv(MAX_BODY)
        except BlockingIOError:
            return False
        except OSError as error:
            raise self._lost(reason_of(error)) from None
        if not data:
            raise self._lost("it hung up")
        self.codec.unread += data
        return True

    def info_for(self, transport: str) -> HandshakeInfo:
        client, server = (
            self.codec.token(f"{side} {transport}".encode())[:TOKEN_SIZE]
            for side in ("client", "server")
        )
        addresses = self.local_address(), self.peer_address
        return HandshakeInfo(self.reactor, self.options, *addresses, client, server)

    def no_transport(self) -> str:
        reasons = "; ".join(f"{name}: {why}" for name, why in self.passed_over.items())
        return f"no transport to {self.peer_address} can be used ({reasons})"

    def conclude(self, hello: Hello, private_data: bytes) -> Opened:
        addresses = self.local_address(), self.peer_address
        stream, self.stream = self.stream, None
        if stream is None:
            early = bytes(self.codec.unread)
            stream = TcpStream(self.sock.detach(), self.options.peer_timeout, early)
        limits = hello.max_message_size, hello.max_buffered
        return Opened(stream, *addresses, private_data, *limits, self.passed_over, hello.features)

    def drop_stream(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.close()

    def close(self) -> None:
        if self.stream is not None:
            self.drop_stream()
        if self.sock.fileno() >= 0:
            self.sock.close()

    def _lost(self, reason: str) -> PeerLost:
        return PeerLost(f"lost {self.peer_address} during the handshake: {reason}")
