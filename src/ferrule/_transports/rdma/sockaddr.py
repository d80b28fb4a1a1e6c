"""Between addresses and the bytes of a `struct sockaddr`."""

import socket
import struct

from ferrule._base.address import Address
from ferrule._runtime import sockets
from ferrule._runtime.resolving import family_of, sockaddr_of

_FAMILY = struct.Struct("=H")
_SCOPE = struct.Struct("=I")


def pack(numeric: Address) -> bytes:
    family, (host, port, *extra) = family_of(numeric), sockaddr_of(numeric)
    start: bytes = _FAMILY.pack(family) + port.to_bytes(2, "big")
    packed = socket.inet_pton(family, host)
    if family == socket.AF_INET:
        return start + packed + bytes(8)
    return start + bytes(4) + packed + _SCOPE.pack(extra[1])


def unpack(raw: bytes, scheme: str | None) -> Address:
    (family,) = _FAMILY.unpack_from(raw)
    port = int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET6:
        host = socket.inet_ntop(family, raw[8:24])
        scope = _SCOPE.unpack_from(raw, 24)[0] if host.startswith("fe80:") else 0
        return sockets.address_of((host, port, 0, scope), scheme)
    return Address(socket.inet_ntop(socket.AF_INET, raw[4:8]), port, scheme)


def as_gid(raw: bytes) -> bytes:
    """The host, in the form that RoCE gives an IP address."""
    if _FAMILY.unpack_from(raw)[0] == socket.AF_INET6:
        return raw[8:24]
    return bytes(10) + b"\xff\xff" + raw[4:8]


def without_port(packed: bytes) -> bytes:
    return packed[:2] + bytes(2) + packed[4:]
