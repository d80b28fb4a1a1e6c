"""Between addresses and the bytes of a `struct sockaddr`."""

import errno
import socket
import struct

from ferrule._base.address import Address
from ferrule._runtime import sockets

_FAMILY = struct.Struct("=H")
_SCOPE = struct.Struct("=I")


def pack(endpoint: sockets.Endpoint) -> bytes:
    family, (host, port, *extra) = endpoint
    start: bytes = _FAMILY.pack(family) + port.to_bytes(2, "big")
    packed = socket.inet_pton(family, host.partition("%")[0])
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


async def resolve_pair(address: Address, source: Address | None) -> tuple[bytes, bytes | None]:
    """In a job: a destination, and a source of the same family."""
    targets = await sockets.resolve(address)
    if source is None:
        return pack(targets[0]), None
    sources = dict(await sockets.resolve(source))
    for family, target in targets:
        if family in sources:
            return pack((family, target)), pack((family, sources[family]))
    raise OSError(
        errno.EAFNOSUPPORT,
        f"cannot connect to {address}: source {source} is not of that address family",
    )


def without_port(packed: bytes) -> bytes:
    return packed[:2] + bytes(2) + packed[4:]
