"""The records that two sides exchange over TCP before they have a link.

docs/wire-protocol.md gives the layouts. A record may be longer than this version knows; the rest
is ignored, so that a later version can add to it.
"""

import enum
import functools
import hashlib
import hmac
import struct
from typing import ClassVar

from ferrule._base.errors import ProtocolError, printable
from ferrule._base.options import MAX_PRIVATE_DATA

MAGIC = b"\x89ferrule"
VERSION = 2
FEATURES = 0  # a bit for each optional addition to this version; there are 16
NONCE_SIZE = 16
MAX_BODY = 8192
VERSION_REMEDY = "install the same release of ferrule on both"
TRANSPORT_CODES = {"tcp": 1, "shm": 2, "rdma": 3}

_HEADER = struct.Struct("<BH")
_HELLO = struct.Struct(f"<BBB{NONCE_SIZE}sQQBH")
# Last in a hello, since a server of version 1 must parse what comes before to refuse it by name.
_FEATURES = struct.Struct("<H")


class Kind(enum.IntEnum):
    HELLO = 1
    CERTIFY = 2
    INVITE = 3
    JOINED = 4
    PASS = 5
    ACCEPT = 6
    REJECT = 7
    REFUSE = 8
    TERMS = 9


# Looking a member up in its class takes several times as long.
HELLO, CERTIFY, INVITE, JOINED, PASS, ACCEPT, REJECT, REFUSE, TERMS = Kind


class Refusal(enum.IntEnum):
    VERSION = 1
    SECRET = 2
    TRANSPORT = 3


class VersionMismatch(ProtocolError):
    """The peer is ferrule, with no wire version in common. The text names both."""


class Hello:
    def __init__(
        self,
        has_secret: bool,
        nonce: bytes,
        max_message_size: int,
        max_buffered: int,
        transports: tuple[str, ...] = (),
        private_data: bytes = b"",
        oldest: int = VERSION,
        newest: int = VERSION,
        features: int = FEATURES,
        has_ssl: bool = False,
    ) -> None:
        self.has_secret, self.has_ssl, self.nonce = has_secret, has_ssl, nonce
        self.max_message_size, self.max_buffered = max_message_size, max_buffered
        self.transports, self.private_data = transports, private_data
        self.oldest, self.newest = oldest, newest  # versions
        self.features = features

    def encode(self) -> bytes:
        codes = _codes_of(self.transports)
        fixed = _HELLO.pack(
            self.oldest,
            self.newest,
            self.has_secret | self.has_ssl << 1,
            self.nonce,
            self.max_message_size,
            self.max_buffered,
            len(codes),
            len(self.private_data),
        )
        return fixed + codes + self.private_data + _FEATURES.pack(self.features)

    @classmethod
    def decode(cls, body: bytes) -> "Hello":
        if len(body) < _HELLO.size:
            raise ProtocolError(f"its hello has only {len(body)} bytes")
        oldest, newest, flags, nonce, max_size, window, count, size = _HELLO.unpack_from(body)
        start = _HELLO.size + count
        end = start + size
        if size > MAX_PRIVATE_DATA or end + _FEATURES.size > len(body):
            raise ProtocolError(f"its hello claims {size} bytes of private data")
        transports, data = _known_among(body[_HELLO.size : start]), body[start:end]
        (features,) = _FEATURES.unpack_from(body, end)
        has_secret, has_ssl = bool(flags & 1), bool(flags & 2)
        return cls(
            has_secret, nonce, max_size, window, transports, data, oldest, newest, features, has_ssl
        )


class Terms:
    """What each side says first inside TLS."""

    NOWHERE: ClassVar = bytes(16)

    def __init__(self, allows_clear: bool, place: bytes, peer_address: str) -> None:
        self.allows_clear, self.place, self.peer_address = allows_clear, place, peer_address

    def encode(self) -> bytes:
        return encode_note(self.allows_clear, self.place + self.peer_address.encode())

    @classmethod
    def decode(cls, body: bytes) -> "Terms":
        flags, data = decode_note(body)
        size = len(cls.NOWHERE)
        if len(data) < size:
            raise ProtocolError(f"its terms have only {len(data)} bytes")
        return cls(bool(flags & 1), data[:size], printable(data[size:]))


def versions_in(hello: bytes) -> tuple[int, int]:
    """The oldest and the newest. Check them before decoding, since they decide the layout."""
    if len(hello) < 2:
        raise ProtocolError(f"its hello has only {len(hello)} bytes")
    return hello[0], hello[1]


def describe_versions(oldest: int, newest: int) -> str:
    return f"wire version {oldest}" if oldest == newest else f"wire versions {oldest} to {newest}"


_KINDS = {kind.value: kind for kind in Kind}
_NAMES = {code: name for name, code in TRANSPORT_CODES.items()}


@functools.cache
def _codes_of(transports: tuple[str, ...]) -> bytes:
    return bytes(TRANSPORT_CODES[name] for name in transports)


@functools.lru_cache(maxsize=16)
def _known_among(codes: bytes) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_NAMES[code] for code in codes if code in _NAMES))


def encode_note(code: int, data: bytes = b"") -> bytes:
    """The body of every record but HELLO and CERTIFY: a code, and data of a stated size."""
    return _HEADER.pack(code, len(data)) + data


def decode_note(body: bytes) -> tuple[int, bytes]:
    code, size = _HEADER.unpack(body[: _HEADER.size].ljust(_HEADER.size, b"\xff"))
    if size > min(len(body) - _HEADER.size, MAX_PRIVATE_DATA):
        raise ProtocolError(f"a record of its handshake has {len(body)} bytes and claims more")
    return code, body[_HEADER.size : _HEADER.size + size]


def transport_named(code: int) -> str:
    if code not in _NAMES:
        raise ProtocolError(f"it named the unknown transport {code}")
    return _NAMES[code]


class Codec:
    """One side's view of the handshake's bytes. What is said inside TLS has one of its own."""

    def __init__(self, *, is_server: bool) -> None:
        self.unread = bytearray()
        self._is_server = is_server
        self._magic_sent = self._magic_seen = False
        self._hellos = [b"", b""]

    def transcript(self) -> bytes:
        return b"".join(hashlib.sha256(hello).digest() for hello in self._hellos)

    def token(self, label: bytes) -> bytes:
        """Known only to those who have seen the nonces of both hellos."""
        return hmac.digest(self.transcript(), b"token " + label, "sha256")

    def encode(self, kind: Kind, body: bytes = b"") -> bytes:
        if kind is HELLO:
            self._hellos[self._is_server] = body
        magic, self._magic_sent = b"" if self._magic_sent else MAGIC, True
        return magic + _HEADER.pack(kind, len(body)) + body

    def decode(self) -> tuple[Kind, bytes] | None:
        """The next record in `unread`, or None if it is not all there."""
        unread = self.unread
        if not unread:
            return None
        if not self._magic_seen:
            if not unread.startswith(MAGIC):
                if MAGIC.startswith(unread):
                    return None
                start = printable(bytes(unread), 16)
                raise ProtocolError(f"it does not speak ferrule; it began with '{start}'")
            del unread[: len(MAGIC)]
            self._magic_seen = True
        if len(unread) < _HEADER.size:
            return None
        code, size = _HEADER.unpack_from(unread)
        kind, end = _KINDS.get(code), _HEADER.size + size
        if size > MAX_BODY or kind is None:
            raise ProtocolError(f"its handshake has a record of kind {code} and {size} bytes")
        if len(unread) < end:
            return None
        body = bytes(unread[_HEADER.size : end])
        del unread[:end]
        if kind is HELLO and not self._hellos[not self._is_server]:
            self._hellos[not self._is_server] = body
        return kind, body
