"""What ferrule puts before the private data of the RDMA connection manager.

InfiniBand and RoCE pad private data with zeros, so only a header can give its true length.
"""

import errno
from typing import NamedTuple

from ferrule._base.errors import PeerLost, ProtocolError, rejected
from ferrule._protocol.handshake import FEATURES, VERSION, VERSION_REMEDY, VersionMismatch


class Room(NamedTuple):
    """How many bytes fit in each message."""

    connect: int
    accept: int
    reject: int


# InfiniBand's. iWARP carries more, but a program that relied on that would not run elsewhere.
CONNECTION_ROOM = Room(56, 196, 148)


class Header:
    """No header at all, as in a plain librdmacm program: the receiver sees the padding too.

    Each protocol that has one derives from this.
    """

    room = CONNECTION_ROOM  # for the payload

    def pack(self, payload: bytes) -> bytes:
        """For a request or an accept."""
        return payload

    def pack_reject(self, payload: bytes) -> bytes:
        return self.pack(payload)

    def pack_busy(self) -> bytes:
        """For a request that finds the backlog full."""
        return self.pack_reject(b"")

    def unpack(self, raw: bytes, peer: object) -> bytes:
        """Raises ProtocolError, or the failure that the header's status reports."""
        return raw

    def refusal(self, raw: bytes, peer: object) -> OSError:
        """The error for a reject that came with these bytes."""
        try:
            return rejected(peer, self.unpack(raw, peer))
        except ProtocolError as error:
            return error


class Busy(ConnectionRefusedError):
    """The listener's backlog is full, so it is worth asking again."""


class FerruleHeader(Header):
    """Magic (2), version and status (1), length (1), two limits (5 each), features (2)."""

    SIZE = 16
    MAGIC = b"\xfe\x52"
    room = Room(*(size - 16 for size in CONNECTION_ROOM))
    _OK, _REJECTED, _BUSY = range(3)
    _LARGEST_LIMIT = (1 << 40) - 1

    def __init__(self, max_message_size: int, max_buffered: int) -> None:
        self._limits = b"".join(
            min(limit, self._LARGEST_LIMIT).to_bytes(5, "big")
            for limit in (max_message_size, max_buffered)
        )

    @staticmethod
    def limits(raw: bytes) -> tuple[int, int]:
        """The peer's max_message_size and max_buffered, from bytes that `unpack` took."""
        return int.from_bytes(raw[4:9], "big"), int.from_bytes(raw[9:14], "big")

    @staticmethod
    def features(raw: bytes) -> int:
        return int.from_bytes(raw[14:16], "big")

    def pack(self, payload: bytes) -> bytes:
        return self._pack(self._OK, payload)

    def pack_reject(self, payload: bytes) -> bytes:
        return self._pack(self._REJECTED, payload)

    def pack_busy(self) -> bytes:
        return self._pack(self._BUSY, b"")

    def unpack(self, raw: bytes, peer: object) -> bytes:
        status, payload = self._unpack(raw, peer)
        if status != self._OK or not self.limits(raw)[0]:
            raise ProtocolError(f"{peer} sent a header that makes no sense: {raw[:16].hex()}")
        return payload

    def refusal(self, raw: bytes, peer: object) -> OSError:
        if not any(raw):  # its kernel answered for it
            return PeerLost(f"{peer} dropped the request: it has died, or is no ferrule listener")
        try:
            status, payload = self._unpack(raw, peer)
        except ProtocolError as error:
            return ProtocolError(*error.args)  # applications see only the public class
        if status == self._BUSY:
            return Busy(errno.ECONNREFUSED, f"the backlog of {peer} is full")
        return rejected(peer, payload)

    def _pack(self, status: int, payload: bytes) -> bytes:
        fields = bytes([VERSION << 4 | status, len(payload)])
        return self.MAGIC + fields + self._limits + FEATURES.to_bytes(2, "big") + payload

    def _unpack(self, raw: bytes, peer: object) -> tuple[int, bytes]:
        ours = raw.startswith(self.MAGIC)
        if ours and len(raw) > 2 and raw[2] >> 4 != VERSION:
            raise VersionMismatch(
                f"{peer} speaks wire version {raw[2] >> 4} and this side version {VERSION}; "
                f"{VERSION_REMEDY}"
            )
        if len(raw) < self.SIZE or not ours:
            raise ProtocolError(
                f"{peer} does not speak ferrule's protocol; ferrule.compat talks to other programs"
            )
        return raw[2] & 15, payload_of(raw, self.SIZE, raw[3], peer)


def payload_of(raw: bytes, start: int, length: int, peer: object) -> bytes:
    if start + length > len(raw):
        raise ProtocolError(
            f"{peer} claims {length} bytes of private data but {len(raw) - start} arrived"
        )
    return raw[start : start + length]
