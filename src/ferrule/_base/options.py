"""The options of `listen` and `connect`, and checks for the other arguments."""

import math
import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict

from ferrule._base import tensors
from ferrule._base.address import Address
from ferrule._base.contexts import Contexts, check_hostname, check_sides, check_ssl
from ferrule._base.errors import MessageTooLarge

if TYPE_CHECKING:
    from ssl import SSLContext

# Anything with the buffer protocol. Before Python 3.12 no type describes that, NumPy included.
Buffer: TypeAlias = Any
Integers: TypeAlias = Any  # a list, an array or a tensor of them

TRANSPORTS = ("shm", "rdma", "tcp")
MAX_PRIVATE_DATA = 4096
MAX_PING_REPLY = 128  # fits an accept on every fabric
CONNECT_TIMEOUT = 30.0
CLOSE_TIMEOUT = 10.0
RESOLVE_TIMEOUT = 5.0
BACKLOG = 1024
MAX_SPIN = 1.0  # a larger number was meant as microseconds
SECRET_VARIABLE = "FERRULE_SECRET"
TRANSPORTS_VARIABLE = "FERRULE_TRANSPORTS"


class OptionArguments(TypedDict, total=False):
    transports: Sequence[str] | None
    secret: bytes | str | Literal[False] | None
    ssl: "SSLContext | tuple[SSLContext, SSLContext] | bool | None"
    server_hostname: str | None
    encrypt: bool | None
    peer_timeout: float
    silence_timeout: float | None
    handshake_timeout: float
    max_message_size: int
    max_buffered: int
    spin: float
    dualstack_ipv6: bool
    ping_reply: Buffer
    traffic_class: int | None


class Options(NamedTuple):
    transports: tuple[str, ...] = TRANSPORTS
    secret: bytes | None = None
    peer_timeout: float = 20.0
    handshake_timeout: float = 10.0
    max_message_size: int = 8 << 30
    max_buffered: int = 64 << 20
    spin: float = 50e-6
    silence_timeout: float | None = None
    dualstack_ipv6: bool = True
    ping_reply: bytes = b""
    ssl: Contexts | None = None
    server_hostname: str | None = None
    encrypt: bool = True
    traffic_class: int | None = None
    resolve_timeout: float = RESOLVE_TIMEOUT  # which only `compat.ucx` lets its caller choose

    @property
    def uses_tls(self) -> bool:
        return self.secret is not None or self.ssl is not None

    @property
    def takes_software_rdma(self) -> bool:
        """Soft-RoCE and Soft-iWARP are slower than TCP, so they have to be asked for."""
        return self.transports == ("rdma",)

    def __repr__(self) -> str:
        return "<Options>"  # keeps the secret out of tracebacks and logs


def parse_options(
    address: Address, given: OptionArguments, *, listens: bool = False, dials: bool = False
) -> Options:
    """The environment is read here, once for a listener, a node or a connection."""
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _CHECKS:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(_CHECKS)}")
        if value is not None or name not in _NONE_MEANS_DEFAULT:
            values[name] = _CHECKS[name](name, value)
    if "secret" not in values:
        values["secret"] = _secret_from_environment()
    if "transports" not in values and address.scheme is None:
        values["transports"] = _transports_from_environment()
    options = Options(**values)
    check_sides(options.ssl, options.server_hostname, listens=listens, dials=dials)
    if values.get("encrypt") and not options.uses_tls:
        raise ValueError("encryption needs a secret or ssl")
    return options_for(address, options)


def options_for(address: Address, options: Options) -> Options:
    """Narrows them to what the address's scheme demands."""
    if address.scheme is None:
        return options
    if address.scheme not in options.transports:
        raise ValueError(f"{address} demands {address.scheme}, which transports leaves out")
    if address.scheme == "rdma" and options.secret:
        raise ValueError(
            'rdma:// has no room for proving a secret; use host:port with transports=["rdma"], '
            f"or do without one: pass secret=False or unset {SECRET_VARIABLE}"
        )
    if address.scheme == "rdma" and options.ssl:
        raise ValueError('rdma:// has no room for ssl; use host:port with transports=["rdma"]')
    if address.scheme == "rdma" and not options.dualstack_ipv6:
        raise ValueError("rdma:// cannot turn dualstack_ipv6 off; name the address to listen on")
    return options._replace(transports=(address.scheme,))


def _secret_from_environment() -> bytes | None:
    secret = os.environ.get(SECRET_VARIABLE)
    if secret == "":  # what a script exports when it fails to read the real one
        raise ValueError(f"{SECRET_VARIABLE} is empty; unset it to do without a secret")
    return None if secret is None else os.fsencode(secret)


def _transports_from_environment() -> tuple[str, ...]:
    names = os.environ.get(TRANSPORTS_VARIABLE, "").replace(",", " ").split()
    return _check_transports(TRANSPORTS_VARIABLE, names) if names else TRANSPORTS


def check_private_data(data: Buffer, limit: int) -> bytes:
    source: Buffer = tensors.view_of(data, writable=False)
    view = memoryview(source)
    if view.nbytes > limit:
        raise MessageTooLarge(
            f"private data has {view.nbytes} bytes but at most {limit} fit; "
            "send the rest as a message"
        )
    return view.tobytes()


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= (number := operator.index(value)) < 2**63:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1, not {number}")
    return number


def check_seconds(name: str, value: Any, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name} must be a finite, positive number of seconds, not {value}")
    return float(value)


def check_traffic_class(name: str, value: Any) -> int:
    if hasattr(value, "__index__") and not 0 <= value <= 255:
        raise ValueError(f"{name} must be from 0 to 255, four times the DSCP, not {value}")
    return check_count(name, value, 0)


def _check_transports(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a list of names, such as [{value!r}]")
    names = tuple(dict.fromkeys(value))
    if not names or not set(names) <= set(TRANSPORTS):
        raise ValueError(f"{name} must list some of shm, rdma and tcp, not {value!r}")
    return names


def _check_secret(name: str, value: Any) -> bytes | None:
    if value is False:
        return None
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"{name} must be bytes or a string, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} is empty; pass False to do without one")
    return value.encode() if isinstance(value, str) else bytes(value)


def _check_spin(name: str, value: Any) -> float:
    if (seconds := check_seconds(name, value, zero=True)) > MAX_SPIN:
        raise ValueError(
            f"{name} is in seconds, up to {MAX_SPIN:g}; "
            f"for {seconds:g} microseconds write {seconds:g}e-6"
        )
    return seconds


def _check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


_NONE_MEANS_DEFAULT = (
    "transports",
    "secret",
    "ssl",
    "server_hostname",
    "encrypt",
    "silence_timeout",
    "traffic_class",
)
_CHECKS: dict[str, Any] = {
    "transports": _check_transports,
    "secret": _check_secret,
    "ssl": check_ssl,
    "server_hostname": check_hostname,
    "encrypt": _check_flag,
    "peer_timeout": check_seconds,
    "silence_timeout": check_seconds,
    "handshake_timeout": check_seconds,
    "max_message_size": check_count,
    "max_buffered": lambda name, value: check_count(name, value, 0),
    "spin": _check_spin,
    "dualstack_ipv6": _check_flag,
    "ping_reply": lambda name, value: check_private_data(value, MAX_PING_REPLY),
    "traffic_class": check_traffic_class,
}
