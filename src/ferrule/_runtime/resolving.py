"""From a name to its numeric addresses, without blocking the service thread."""

import itertools
import socket
import threading
from typing import Any

from ferrule._base.address import Address
from ferrule._base.operation import Operation
from ferrule._runtime.tasks import outcome


async def resolve(address: Address) -> list[Address]:
    """In a job: each address once, IPv4 first and the families in turn.

    It does not pause if the host is numeric.
    """
    if address.host.replace(".", "").isdecimal() and address.host.isascii():
        return [address]
    try:
        return _look_up(address, socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        answer: Operation[list[Address]] = Operation()

    def look_up_name() -> None:
        try:
            answer.succeed(_look_up(address, 0))
        except (OSError, UnicodeError) as error:
            code, reason = getattr(error, "errno", 0), getattr(error, "strerror", None) or error
            answer.fail(socket.gaierror(code, f"cannot resolve {address.host!r}: {reason}"))

    threading.Thread(target=look_up_name, name="ferrule-resolve", daemon=True).start()
    return await outcome(answer)


def family_of(numeric: Address) -> int:
    return socket.AF_INET6 if ":" in numeric.host else socket.AF_INET


def sockaddr_of(numeric: Address) -> tuple[Any, ...]:
    """As the socket module takes it. A scope must be a number, as `resolve` gives it."""
    if family_of(numeric) == socket.AF_INET:
        return numeric.host, numeric.port
    host, _, scope = numeric.host.partition("%")
    return host, numeric.port, 0, int(scope or 0)


def is_loopback(numeric: Address) -> bool:
    return numeric.host == "::1" or numeric.host.removeprefix("::ffff:").startswith("127.")


def _look_up(address: Address, flags: int) -> list[Address]:
    name = address.host.encode() if address.host.isascii() else address.host
    rows: list[Any] = socket.getaddrinfo(name, address.port, type=socket.SOCK_STREAM, flags=flags)
    ipv4, ipv6 = [], []
    for family, *_, (host, port, *rest) in rows:
        if family == socket.AF_INET:
            ipv4.append(Address(host, port, address.scheme))
        elif family == socket.AF_INET6:
            scope = f"%{rest[1]}" if rest and rest[1] else ""
            ipv6.append(Address(host.partition("%")[0] + scope, port, address.scheme))
    if not ipv4 and not ipv6:
        raise socket.gaierror(socket.EAI_NONAME, "it has no IP address")
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(ipv4, ipv6))
    return list(dict.fromkeys(filter(None, in_turn)))
