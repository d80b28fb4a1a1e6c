"""The bytes of UCX's TCP transport and of its socket connection manager.

UCX sends integers in its host's order. These are the layouts of little-endian hosts.
"""

import enum
import ipaddress
import struct
import uuid
from typing import NamedTuple, TypeAlias

from ferrule._base.errors import ProtocolError

MAGIC = struct.pack("<Q", 0xCAFEBABE12345678)
MAX_MESSAGE = 65536  # one byte more aborts a real peer

_CONTROL, _PUT, _PUT_ACK, _KEEPALIVE = 32, 33, 34, 35
_HEADER = struct.Struct("<BI")
_REQUEST = struct.Struct("<IBQ")
_PUT_BODY = struct.Struct("<QQI")
_U32 = struct.Struct("<I")
_REQUEST_EVENT = 1
_TO_ENDPOINT = 1
_BODY_SIZES = {
    _CONTROL: range(_U32.size, 256),
    _PUT: range(_PUT_BODY.size, _PUT_BODY.size + 1),
    _PUT_ACK: range(_U32.size, _U32.size + 1),
    _KEEPALIVE: range(1),
}

_IPV4, _IPV6 = 2, 10
_HOST_SIZE = {_IPV4: 4, _IPV6: 16}
_SOCKADDR_SIZE = {_IPV4: 16, _IPV6: 28}
_HOST_OFFSET = {_IPV4: 4, _IPV6: 8}
_LOOPBACK_HOST = {_IPV4: "127.0.0.1", _IPV6: "::1"}
_LOOPBACK = 1
_ROOT_NAMESPACE = 0xF0000080


class Sockaddr(NamedTuple):
    """A listening address as Linux lays it out. UCX matches on all of it, padding included."""

    raw: bytes

    @classmethod
    def of(cls, host: str, port: int) -> "Sockaddr":
        packed = ipaddress.ip_address(host).packed
        family = _IPV4 if len(packed) == 4 else _IPV6
        start = family.to_bytes(2, "little") + port.to_bytes(2, "big")
        raw = start.ljust(_HOST_OFFSET[family], b"\0") + packed
        return cls(raw.ljust(_SOCKADDR_SIZE[family], b"\0"))

    @property
    def family(self) -> int:
        return int.from_bytes(self.raw[:2], "little")

    @property
    def port(self) -> int:
        return int.from_bytes(self.raw[2:4], "big")

    @property
    def packed_host(self) -> bytes:
        return self.raw[_HOST_OFFSET[self.family] :][: _HOST_SIZE[self.family]]

    @property
    def host(self) -> str:
        return str(ipaddress.ip_address(self.packed_host))

    @property
    def rank(self) -> tuple[int, bytes, int]:
        """UCX's order of addresses."""
        return self.family, self.packed_host, self.port

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.family == _IPV6 else f"{self.host}:{self.port}"


def loopback_id(boot_id: str, namespace: int) -> bytes:
    """Tells this host's loopback device in this network namespace from all others."""
    boot = uuid.UUID(boot_id)
    low = boot.time_low + (boot.time_mid << 32) + (boot.time_hi_version << 48)
    high = int.from_bytes(boot.bytes[8:10], "big") + (
        int.from_bytes(boot.bytes[10:], "little") << 16
    )
    # UCX 1.13 reads eight bytes of namespace, and later versions ignore the last four.
    if namespace == _ROOT_NAMESPACE:
        return struct.pack("<QQ", (low ^ high) & ~(1 << 63), 0)
    return struct.pack("<QQ", (low ^ high) | (1 << 63), namespace)


def is_loopback(address: Sockaddr) -> bool:
    return address.host == _LOOPBACK_HOST[address.family]


def is_foreign_loopback(device: bytes, own_device: bytes) -> bool:
    return bool(device[0] & own_device[0] & _LOOPBACK) and not own_device.startswith(device)


def pack_device(address: Sockaddr, loopback: bytes | None) -> bytes:
    if loopback is not None:
        return bytes([_LOOPBACK, address.family]) + loopback
    return bytes([0, address.family]) + address.packed_host


def pack_iface(address: Sockaddr) -> bytes:
    return address.port.to_bytes(2, "big")


def pack_endpoint(address: Sockaddr, key: int) -> bytes:
    return pack_iface(address) + key.to_bytes(8, "little")


def parse_iface(device: bytes, iface: bytes) -> Sockaddr:
    """Raises ValueError naming the part at fault, as `parse_endpoint` does."""
    if len(iface) != 2 or not any(iface):
        raise ValueError(f"an iface address is a port in two bytes, not {iface[:32].hex()!r}")
    return Sockaddr.of(_parse_device(device), int.from_bytes(iface, "big"))


def parse_endpoint(device: bytes, endpoint: bytes) -> tuple[Sockaddr, int]:
    if len(endpoint) != 10:
        raise ValueError(f"an endpoint address has 10 bytes, not {len(endpoint)}")
    return parse_iface(device, endpoint[:2]), int.from_bytes(endpoint[2:], "little")


def _parse_device(device: bytes) -> str:
    if len(device) > 2 and device[1] in _HOST_SIZE:
        if device[0] & _LOOPBACK:
            if len(device) in (14, 18):
                return _LOOPBACK_HOST[device[1]]
        elif len(device) == 2 + _HOST_SIZE[device[1]]:
            return str(ipaddress.ip_address(device[2:]))
    raise ValueError(f"{device[:32].hex()!r} is not a device address of UCX's TCP transport")


class Magic(NamedTuple):
    pass


class Message(NamedTuple):
    id: int
    payload: bytes


class Request(NamedTuple):
    sender: Sockaddr
    number: int  # of the connection, or the key of the receiver's endpoint
    flags: int = 0

    @classmethod
    def for_endpoint(cls, sender: Sockaddr, key: int) -> "Request":
        return cls(sender, key, _TO_ENDPOINT)

    @property
    def to_endpoint(self) -> bool:
        return bool(self.flags & _TO_ENDPOINT)

    @property
    def unknown_flags(self) -> int:
        return self.flags & ~_TO_ENDPOINT


class Signal(enum.IntEnum):
    ACK = 2
    ACK_WITH_REQUEST = 3
    FIN = 4


class UnknownSignal(NamedTuple):
    event: int


class Flush(NamedTuple):
    """On the wire, an empty PUT to address 0."""

    serial: int


class Flushed(NamedTuple):
    serial: int


class Keepalive(NamedTuple):
    pass


Frame: TypeAlias = Magic | Message | Request | Signal | UnknownSignal | Flush | Flushed | Keepalive


def pack(frame: Frame) -> bytes:
    match frame:
        case Message(id, body):
            pass
        case Magic():
            return MAGIC
        case Request(sender, number, flags):
            id, body = _CONTROL, _REQUEST.pack(_REQUEST_EVENT, flags, number) + sender.raw
        case Signal():
            id, body = _CONTROL, _U32.pack(frame)
        case UnknownSignal(event):
            id, body = _CONTROL, _U32.pack(event)
        case Flush(serial):
            id, body = _PUT, _PUT_BODY.pack(0, 0, serial)
        case Flushed(serial):
            id, body = _PUT_ACK, _U32.pack(serial)
        case Keepalive():
            id, body = _KEEPALIVE, b""
    return _HEADER.pack(id, len(body)) + body


def is_message(packed: bytes) -> bool:
    return packed[0] < _CONTROL


class Parser:
    """Cuts a stream into frames. A bad header is refused before its body is waited for."""

    def __init__(self, *, expect_magic: bool) -> None:
        self._expect_magic = expect_magic
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """None if more bytes are needed. Raises ProtocolError."""
        buffer = self._buffer
        if self._expect_magic:
            return self._next_magic()
        if len(buffer) < _HEADER.size:
            return None
        id, size = _HEADER.unpack_from(buffer)
        _check_header(id, size)
        if len(buffer) < (end := _HEADER.size + size):
            return None
        body = bytes(buffer[_HEADER.size : end])
        del buffer[:end]
        return Message(id, body) if id < _CONTROL else _parse_body(id, body)

    def _next_magic(self) -> Magic | None:
        start = self._buffer[: len(MAGIC)]
        if not MAGIC.startswith(start):
            raise ProtocolError(f"it began with {start.hex()}, which is not UCX's magic number")
        if start != MAGIC:
            return None
        del self._buffer[: len(MAGIC)]
        self._expect_magic = False
        return Magic()


def _check_header(id: int, size: int) -> None:
    if id < _CONTROL:
        if size > MAX_MESSAGE:
            raise ProtocolError(f"it sent a message of {size} bytes; the limit is {MAX_MESSAGE}")
    elif id not in _BODY_SIZES:
        raise ProtocolError(f"it sent a frame with the unknown id {id}")
    elif size not in _BODY_SIZES[id]:
        raise ProtocolError(f"it sent a frame with id {id} and the wrong length, {size}")


def _parse_body(id: int, body: bytes) -> Frame:
    if id == _KEEPALIVE:
        return Keepalive()
    if id == _PUT_ACK:
        return Flushed(*_U32.unpack(body))
    if id == _PUT:
        address, size, serial = _PUT_BODY.unpack(body)
        if address or size:
            raise ProtocolError(
                f"it sent a PUT of {size} bytes to address {address:#x}; "
                "only active messages and flushes are served"
            )
        return Flush(serial)
    (event,) = _U32.unpack_from(body)
    if event == _REQUEST_EVENT:
        sender = Sockaddr(body[_REQUEST.size :])
        if len(sender.raw) != _SOCKADDR_SIZE.get(sender.family):
            raise ProtocolError(f"it sent a request of {len(body)} bytes with no whole address")
        _, flags, number = _REQUEST.unpack_from(body)
        return Request(sender, number, flags)
    if event not in tuple(Signal):
        return UnknownSignal(event)
    if len(body) != _U32.size:
        raise ProtocolError(f"it sent {Signal(event).name} with the wrong length, {len(body)}")
    return Signal(event)


SOCKCM_HEADER = struct.Struct("<Qb7x")  # the length of the private data, and a status
SOCKCM_MAX_DATA = 2064
SOCKCM_REJECTED = -23


def pack_sockcm(private_data: bytes = b"", status: int = 0) -> bytes:
    return SOCKCM_HEADER.pack(len(private_data), status) + private_data
