"""What the two sides of a handshake share: its socket, its records and its transports."""

import contextlib
import functools
import importlib
import os
import socket
from typing import TYPE_CHECKING, Any, Protocol, cast

from ferrule._base.address import Address
from ferrule._base.errors import Error, PeerLost, ProtocolError
from ferrule._base.options import Options
from ferrule._protocol.handshake import MAX_BODY, NONCE_SIZE, Codec, Hello, Kind
from ferrule._protocol.stream import Stream
from ferrule._runtime.reactor import Reactor
from ferrule._runtime.sockets import address_of
from ferrule._runtime.tasks import readable
from ferrule._transports.opening import TOKEN_SIZE, HandshakeInfo, Opened, Upgrade
from ferrule._transports.rdma import passing
from ferrule._transports.tcp import TcpStream

if TYPE_CHECKING:
    from ferrule._transports.tls.stream import TlsStream


class _Encryption(Protocol):
    """The module, which is loaded on first need."""

    def require_openssl(self) -> None: ...

    async def start_tls(self, handshake: "Handshake") -> None: ...

    async def hear_terms(self, handshake: "Handshake") -> None: ...


@functools.cache
def upgrade_to(transport: str) -> Upgrade:
    return cast(Upgrade, importlib.import_module(f"ferrule._transports.{transport}"))


@functools.cache
def encryption() -> "_Encryption":
    return cast("_Encryption", importlib.import_module("ferrule._connect.encryption"))


def reason_of(error: OSError) -> str:
    return error.strerror or str(error)


class Handshake:
    # With a secret or ssl, _connect/encryption.py sets these.
    tls: "TlsStream | None" = None
    stays_encrypted = forwarded = False
    shm_obstacle: str | None = None
    server_hostname: str | None = None
    peer_certificate: dict[str, Any] | None = None
    peer_der: bytes | None = None  # the same certificate, as it was sent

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
        self.peer_address, self.is_server = peer_address, is_server
        self.codec = Codec(is_server=is_server)
        self.passed_over: dict[str, str] = {}
        self.stream: Stream | None = None  # other than TCP
        self._unsent = b""
        self._local_address: Address | None = None

    def local_address(self) -> Address:
        if self._local_address is None:
            self._local_address = address_of(self.sock.getsockname())
        return self._local_address

    @property
    def credential(self) -> str:
        return "the secret" if self.options.ssl is None else "its identity"

    def own_hello(self, transports: tuple[str, ...] = (), private_data: bytes = b"") -> bytes:
        options = self.options
        return Hello(
            options.secret is not None,
            os.urandom(NONCE_SIZE),
            options.max_message_size,
            options.max_buffered,
            transports,
            private_data,
            has_ssl=options.ssl is not None,
        ).encode()

    def hello_before_tls(self) -> bytes:
        """It goes in the clear, so it says only what the peer must have."""
        has_secret, has_ssl = self.options.secret is not None, self.options.ssl is not None
        return Hello(has_secret, os.urandom(NONCE_SIZE), 0, 0, has_ssl=has_ssl).encode()

    def unequal_protection(self, hello: Hello) -> str | None:
        us, them = ("server", "client") if self.is_server else ("client", "server")
        if hello.has_ssl != (self.options.ssl is not None):
            return f"the {us if hello.has_ssl else them} does not use ssl"
        if hello.has_secret != (self.options.secret is not None):
            return f"the {us if hello.has_secret else them} has no secret"
        return None

    def say(self, kind: Kind, body: bytes = b"") -> None:
        """It leaves with the next `flush` or `hear`."""
        self._unsent += self.codec.encode(kind, body)

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, b""
        self.send(self.tls.encrypt(unsent) if unsent and self.tls is not None else unsent)

    def send(self, data: bytes) -> None:
        """A whole handshake is smaller than the buffer of any socket, so this never has to wait."""
        try:
            if data:
                self.sock.sendall(data, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._lost(reason_of(error)) from None

    def send_last(self, data: bytes = b"") -> None:
        """Tells the peer why this side gives up. That it has gone must not hide the reason."""
        with contextlib.suppress(PeerLost):
            self.flush()
            self.send(data)

    async def hear(self, *expected: Kind) -> tuple[Kind, bytes]:
        if self._unsent:
            self.flush()
        while not self.codec.unread or (record := self.codec.decode()) is None:
            if self.tls is not None and (plain := self.tls.decrypt()):
                self.codec.unread += plain
            else:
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
        if self.tls is None:
            self.codec.unread += data
        else:
            self.tls.feed(data)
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
        if self.tls is not None and self.codec.unread:
            raise ProtocolError("it went on after the last record of its handshake")
        stream, self.stream, tls, self.tls = self.stream, None, self.tls, None
        early = bytes(self.codec.unread) if tls is None else tls.take_unread()
        if stream is None:
            stream = TcpStream(self.sock.detach(), self.options.peer_timeout, early)
            if reason := self.passed_over.get("rdma"):
                passing.note_passed_over(self.peer_address, reason)
        if tls is not None and self.stays_encrypted and stream.name != "shm":
            tls.attach(stream)
            stream = tls
        limits = hello.max_message_size, hello.max_buffered
        opened = Opened(stream, *addresses, private_data, *limits, self.passed_over, hello.features)
        if tls is not None:
            opened.encrypted = stream is tls or stream.name == "shm"
            opened.peer_certificate, opened.peer_der = self.peer_certificate, self.peer_der
        return opened

    def drop_stream(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.close()

    def close(self) -> None:
        if self.stream is not None:
            self.drop_stream()
        if self.tls is not None:
            self.tls.close()
        if self.sock.fileno() >= 0:
            self.sock.close()

    def _lost(self, reason: str) -> PeerLost:
        return PeerLost(f"lost {self.peer_address} during the handshake: {reason}")
