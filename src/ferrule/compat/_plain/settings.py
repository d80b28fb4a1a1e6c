"""The options of the two modules, checked before anything is started."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from ferrule._base.options import RESOLVE_TIMEOUT, Options, check_seconds, check_traffic_class
from ferrule._protocol.rdma_headers import Header
from ferrule._transports.rdma.tuning import Tuning


class CommonOptions(TypedDict, total=False):
    max_message_size: int
    receive_depth: int
    shared_receive_queue: bool
    max_buffered: int
    handshake_timeout: float
    resolve_timeout: float
    traffic_class: int | None


class VerbsOptions(CommonOptions, total=False):
    responder_resources: int
    initiator_depth: int
    flow_control: bool
    retry_count: int
    rnr_retry_count: int
    qp_num: int | None


class Settings(NamedTuple):
    """The defaults are the parameters that libfabric connects with."""

    header: Header
    max_message_size: int = 64 << 10
    receive_depth: int = 16
    shared_receive_queue: bool = False
    max_buffered: int = Options().max_buffered
    handshake_timeout: float = Options().handshake_timeout
    responder_resources: int = 255  # cut to what the device can do
    initiator_depth: int = 255
    flow_control: bool = True
    retry_count: int = 7
    rnr_retry_count: int = 7  # for ever
    qp_num: int | None = None
    xrc: bool = False
    resolve_timeout: float = RESOLVE_TIMEOUT
    traffic_class: int | None = None

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.traffic_class, self.resolve_timeout)


_RANGES = {
    "max_message_size": (1, 1 << 31),
    "receive_depth": (1, 1 << 20),
    "max_buffered": (0, 2**63 - 1),
    "responder_resources": (0, 255),
    "initiator_depth": (0, 255),
    "retry_count": (0, 7),
    "rnr_retry_count": (0, 7),
    "qp_num": (1, 2**24 - 1),
}


def for_verbs(given: VerbsOptions) -> Settings:
    return parse(Header(), given, VerbsOptions.__annotations__)


def check_range(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return operator.index(value)


def parse(header: Header, given: Mapping[str, Any], known: Mapping[str, object]) -> Settings:
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(known)}")
        if name in ("handshake_timeout", "resolve_timeout"):
            values[name] = check_seconds(name, value)
        elif name == "traffic_class":
            values[name] = None if value is None else check_traffic_class(name, value)
        elif name not in _RANGES:
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
            values[name] = value
        elif value is not None or name != "qp_num":
            values[name] = check_range(name, value, *_RANGES[name])
    return Settings(header, **values)
