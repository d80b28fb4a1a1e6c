"""Addresses: what users may write, and what they get back."""

import contextlib
import functools
import operator
import re
from typing import Any, SupportsIndex, TypeAlias

SCHEMES = ("tcp", "shm", "rdma")


class Address:
    """Where a listener or a peer is. Its `str()` can be passed to `connect`."""

    __slots__ = ("_host", "_port", "_scheme")
    __module__ = "ferrule"

    def __init__(self, host: str, port: int, scheme: str | None = None) -> None:
        self._host, self._port, self._scheme = host, port, scheme

    @property
    def host(self) -> str:
        return self._host

    @property
    def port(self) -> int:
        return self._port

    @property
    def scheme(self) -> str | None:
        """The transport that this address demands, if any."""
        return self._scheme

    def __str__(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"{self._scheme}://{host}:{self._port}" if self._scheme else f"{host}:{self._port}"

    def __repr__(self) -> str:
        return f"<Address {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


AddressLike: TypeAlias = Address | str | tuple[str, SupportsIndex | str]


def parse_address(value: AddressLike) -> Address:
    """Raises ValueError naming the part at fault."""
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, Address):
        return _checked(value, value.scheme, value.host, value.port)
    if not isinstance(value, tuple | list):
        raise TypeError(f"an address is a string or (host, port), not {type(value).__name__}")
    if len(value) != 2:
        raise ValueError(f"address {value!r} must have two items, a host and a port")
    return _checked(value, None, *value)


@functools.lru_cache(maxsize=256)
def _parse_text(value: str) -> Address:
    return _checked(value, *_split(value))


def _checked(value: object, scheme: str | None, host: object, port: object) -> Address:
    if scheme is not None and scheme not in SCHEMES:
        raise ValueError(f"address {value!r} has the scheme {scheme!r}; use tcp, shm or rdma")
    number = _checked_port(port, value)
    return Address(_checked_host(host, value), number, scheme)


def _checked_port(port: Any, value: object) -> int:
    if isinstance(port, str):
        port = int(port) if re.fullmatch(r"\s*[0-9]{1,5}\s*", port) else port
    elif not isinstance(port, bool):
        with contextlib.suppress(TypeError):
            port = operator.index(port)
    if type(port) is not int or not 0 <= port <= 65535:
        raise ValueError(f"address {value!r} has the port {port!r}; use a number up to 65535")
    return port


def parse_destination(value: AddressLike) -> Address:
    """An address to dial."""
    address = parse_address(value)
    if address.port == 0:
        raise ValueError(f"address {value!r} has the port 0; dial the port that the listener got")
    return address


def parse_source(value: AddressLike | None) -> Address | None:
    """An address to dial from, whose port may be left out."""
    if isinstance(value, str):
        bare = value.strip().strip("[]")
        if ":" not in bare or _is_ipv6(bare):
            value = (bare, 0)
    return None if value is None else parse_address(value)


def for_rdma(address: Address) -> Address:
    """Without its scheme, for the modules that have no other transport."""
    if address.scheme not in (None, "rdma"):
        raise ValueError(f"address {str(address)!r} is not for RDMA; write host:port")
    return Address(address.host, address.port)


def _split(value: str) -> tuple[str | None, str, int]:
    scheme, marked, rest = value.strip().rpartition("://")
    host, colon, port = rest.removesuffix("/").rpartition(":")
    if not colon or not port or port.endswith("]"):
        raise ValueError(f"address {value!r} has no port; write host:port")
    if not re.fullmatch(r"[0-9]{1,5}", port):
        raise ValueError(f"address {value!r} has the port {port!r}; use a number up to 65535")
    if ":" in host and not host.startswith("["):
        raise ValueError(f"address {value!r} needs brackets around an IPv6 host, as in [::1]:80")
    return scheme.lower() if marked else None, host, int(port)


def _checked_host(host: object, value: object) -> str:
    if host == "":
        raise ValueError(f"address {value!r} has no host; for every interface write 0.0.0.0")
    if host == "*":
        raise ValueError(f"address {value!r} has the host '*'; for every interface write 0.0.0.0")
    if isinstance(host, str):
        bare = host[1:-1] if host[0] + host[-1] == "[]" else host
        if _is_ipv6(bare):
            return bare
        # The resolver would read "0" as every interface, and "10.1" as 10.0.0.1.
        if re.fullmatch(r"[0-9.]+", host):
            if _is_numeric(host, ipv6=False):
                return host
        elif re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", host):
            return host
    raise ValueError(f"address {value!r} has the host {host!r}, which is no name or IP address")


def _is_ipv6(host: str) -> bool:
    return _is_numeric(host.partition("%")[0], ipv6=True)


def _is_numeric(host: str, *, ipv6: bool) -> bool:
    import socket  # here, to keep `import ferrule` light

    try:
        socket.inet_pton(socket.AF_INET6 if ipv6 else socket.AF_INET, host)
    except TimeoutError:  # an alarm's handler raised it
        raise
    except (OSError, ValueError):
        return False
    return True
