"""The options of `listen` and `connect`, and checks for the other arguments."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

from ferrule._base.address import Address
from ferrule._base.errors import MessageTooLarge

# Anything with the buffer protocol. Before Python 3.12 no type describes that, NumPy included.
Buffer: TypeAlias = Any

TRANSPORTS = ("shm", "rdma", "tcp")
MAX_PRIVATE_DATA = 4096
CONNECT_TIMEOUT = 30.0
CLOSE_TIMEOUT = 10.0
BACKLOG = 1024


class OptionArguments(TypedDict, total=False):
    transports: Sequence[str] | None
    secret: bytes | str | None
    peer_timeout: float
    handshake_timeout: float
    max_message_size: int
    max_buffered: int
    spin: float


class Options(NamedTuple):
    transports: tuple[str, ...] = TRANSPORTS
    secret: bytes | None = None
    peer_timeout: float = 20.0
    handshake_timeout: float = 10.0
    max_message_size: int = 8 << 30
    max_buffered: int = 64 << 20
    spin: float = 50e-6

    @property
    def takes_software_rdma(self) -> bool:
        """Soft-RoCE and Soft-iWARP are slower than TCP, so they have to be asked for."""
        return self.transports == ("rdma",)

    def __repr__(self) -> str:
        return "<Options>"  # keeps the secret out of tracebacks and logs


_DEFAULTS = {name: Options((name,) if name else TRANSPORTS) for name in (None, *TRANSPORTS)}


def parse_options(address: Address, given: OptionArguments) -> Options:
    if not given:
        return _DEFAULTS[address.scheme]
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _CHECKS:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(_CHECKS)}")
        values[name] = _CHECKS[name](name, value)
    if address.scheme is not None:
        if address.scheme not in values.get("transports", TRANSPORTS):
            raise ValueError(f"{address} demands {address.scheme}, which transports leaves out")
        values["transports"] = (address.scheme,)
    if address.scheme == "rdma" and values.get("secret"):
        raise ValueError(
            "rdma:// has no room for proving a secret; "
            'use host:port with transports=["rdma"], which meets over TCP'
        )
    return Options(**values)


def check_private_data(data: Buffer, limit: int) -> bytes:
    view = memoryview(data)
    if view.nbytes > limit:
        raise MessageTooLarge(
            f"private data has {view.nbytes} bytes but at most {limit} fit; "
            "send the rest as a message"
        )
    return view.tobytes()


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1, not {value}")
    return operator.index(value)


def check_seconds(name: str, value: Any, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name} must be a finite, positive number of seconds, not {value}")
    return float(value)


def _check_transports(name: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return TRANSPORTS
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a list of names, such as [{value!r}]")
    names = tuple(dict.fromkeys(value))
    if not names or not set(names) <= set(TRANSPORTS):
        raise ValueError(f"{name} must list some of shm, rdma and tcp, not {value!r}")
    return names


def _check_secret(name: str, value: Any) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"{name} must be bytes or a string, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} is empty; pass None to do without one")
    return value.encode() if isinstance(value, str) else bytes(value)


_CHECKS: dict[str, Any] = {
    "transports": _check_transports,
    "secret": _check_secret,
    "peer_timeout": check_seconds,
    "handshake_timeout": check_seconds,
    "max_message_size": check_count,
    "max_buffered": lambda name, value: check_count(name, value, 0),
    "spin": lambda name, value: check_seconds(name, value, zero=True),
}
