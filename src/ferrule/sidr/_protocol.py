"""What travels in service-id requests, and how a message that comes twice is recognised."""

import enum
import errno
import math
import struct
from typing import NamedTuple

from ferrule._base.errors import PeerLost, ProtocolError
from ferrule._protocol.rdma_headers import Busy, Header, Room, payload_of
from ferrule._transports.rdma.ucx_header import UcxHeader

SIDR_ROOM = Room(180, 136, 136)
# As the length in UCX's header its first byte is too large, so neither passes for the other.
MAGIC = b"\xfe\x01"
_MESSAGE = struct.Struct(">2sBB8sIHH")
MAX_PAYLOAD = SIDR_ROOM.connect - _MESSAGE.size
IDS = 32
WINDOW = 4096  # how far a stream may run ahead of its oldest message in flight
MAX_STREAMS = 65536
MAX_LIFETIME = 3600
_LAST_SEQUENCE = 2**32 - 1
_LONGEST_WAIT = 8  # as a multiple of the first


def _dropped(peer: object) -> PeerLost:
    return PeerLost(f"{peer} dropped the request unanswered: it has died, or is overloaded")


class RequestHeader(UcxHeader):
    """UCX's two bytes, before a one-shot request and before its answer."""

    room = Room(*(size - 2 for size in SIDR_ROOM))
    _NO_RESOURCE = bytes([0, -2 & 0xFF])

    def pack_busy(self) -> bytes:
        return self._NO_RESOURCE

    def refusal(self, raw: bytes, peer: object) -> OSError:
        if not any(raw[:2]):  # its kernel answered for it
            return _dropped(peer)
        if raw.startswith(self._NO_RESOURCE):
            return Busy(errno.ECONNREFUSED, f"the backlog of {peer} is full")
        return super().refusal(raw, peer)


class MessageHeader(Header):
    """Messages and receipts are packed whole, and a messenger rejects only what is no message."""

    room = SIDR_ROOM

    def pack_reject(self, payload: bytes) -> bytes:
        return RequestHeader().pack_reject(payload)

    def refusal(self, raw: bytes, peer: object) -> OSError:
        return _no_messenger(peer) if any(raw) else _dropped(peer)


def _no_messenger(peer: object) -> ProtocolError:
    return ProtocolError(f"{peer} is no ferrule Messenger, or one of another version")


class Message(NamedTuple):
    id: int
    payload: bytes
    stream: bytes
    sequence: int
    floor: int  # the sender has finished with every sequence number below this
    lifetime: int  # for how many seconds it may go on repeating

    def pack(self) -> bytes:
        stamp = self.stream, self.sequence, self.sequence - self.floor, self.lifetime
        return _MESSAGE.pack(MAGIC, self.id, len(self.payload), *stamp) + self.payload

    @classmethod
    def unpack(cls, raw: bytes, peer: object) -> "Message":
        if len(raw) < _MESSAGE.size or not raw.startswith(MAGIC):
            raise _no_messenger(peer)
        _, id, length, stream, sequence, lead, lifetime = _MESSAGE.unpack_from(raw)
        if id >= IDS or lead >= WINDOW or lead > sequence or lifetime > MAX_LIFETIME:
            raise ProtocolError(f"{peer} sent a header that makes no sense: {raw[:20].hex()}")
        payload = payload_of(raw, _MESSAGE.size, length, peer)
        return cls(id, payload, stream, sequence, sequence - lead, lifetime)


class Receipt(enum.IntEnum):
    """The reply to a message."""

    HANDLED = 0
    BUSY = 1  # ask again
    NO_HANDLER = 2
    CLOSED = 3

    def pack(self) -> bytes:
        return MAGIC + bytes([self])

    @classmethod
    def unpack(cls, raw: bytes, peer: object) -> "Receipt":
        if len(raw) < 3 or not raw.startswith(MAGIC) or raw[2] >= len(cls):
            raise _no_messenger(peer)
        return cls(raw[2])


class Retries(NamedTuple):
    """Waits grow, or a receiver that had fallen behind would only ever answer stale tries."""

    first_wait: float
    limit: int

    def wait(self, tries_before: int) -> float:
        return self.first_wait * min(1 << min(tries_before, _LONGEST_WAIT), _LONGEST_WAIT)

    @property
    def lifetime(self) -> int:
        """With a minute to spare, for resolving addresses and for delays on either side."""
        longest = (self.limit + 1) * self.first_wait * _LONGEST_WAIT
        return math.ceil(min(longest + 60, MAX_LIFETIME))


class Stream:
    """Numbers the messages from one messenger to one address.

    Its name is random, so a sender that restarts is never taken for its former self.
    """

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.floor = 0
        self._next = 0
        self._ended: set[int] = set()

    @property
    def exhausted(self) -> bool:
        """Further messages need a new stream, so that one straggler holds up nothing."""
        return self._next - self.floor >= WINDOW or self._next > _LAST_SEQUENCE

    def begin(self) -> int:
        self._next += 1
        return self._next - 1

    def end(self, sequence: int) -> None:
        self._ended.add(sequence)
        while self.floor in self._ended:
            self._ended.remove(self.floor)
            self.floor += 1


class _Seen(NamedTuple):
    floor: int
    bits: int  # one for each sequence number from the floor up, so at most WINDOW
    needed_until: float


class Ledger:
    """Which messages a receiver has taken. It forgets none that may still be repeated."""

    def __init__(self, capacity: int = MAX_STREAMS) -> None:
        self.capacity = capacity
        self.streams: dict[bytes, _Seen] = {}
        self._next_sweep = -math.inf

    def is_repeat(self, message: Message, now: float) -> bool:
        if message.stream not in self.streams:
            return False
        floor, bits, _ = self._refresh(message, now)
        return message.sequence < floor or bool(bits >> (message.sequence - floor) & 1)

    def has_room(self, message: Message, now: float) -> bool:
        if len(self.streams) >= self.capacity and now >= self._next_sweep:
            self._next_sweep = now + 1
            self.streams = {
                name: seen for name, seen in self.streams.items() if seen.needed_until > now
            }
        return message.stream in self.streams or len(self.streams) < self.capacity

    def record(self, message: Message, now: float) -> None:
        """For a message that is no repeat, and for which there is room."""
        seen = self._refresh(message, now)
        bits = seen.bits | 1 << (message.sequence - seen.floor)
        self.streams[message.stream] = seen._replace(bits=bits)

    def _refresh(self, message: Message, now: float) -> _Seen:
        floor, bits, _ = self.streams.get(message.stream, (0, 0, 0))
        rise = max(0, message.floor - floor)
        seen = _Seen(floor + rise, bits >> rise, now + message.lifetime)
        self.streams[message.stream] = seen
        return seen
