"""What the members of a group tell each other beside their data. docs/wire-protocol.md has it."""

import enum
import json
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from ferrule._base.errors import ProtocolError, printable
from ferrule._base.items import OPERATORS
from ferrule._protocol.schedules import Kind

CONTROL = 1  # among the reserved tags
MAX_SIZE = 1 << 16  # of a group
MAX_TEXT = 1000
_MAX_MESSAGE = 8 << 20
_MAX_NAMED = 8  # ranks in a sentence


class Claim(NamedTuple):
    """Private data, to rank 0 while the group forms."""

    rank: int
    size: int
    token: str


class Link(NamedTuple):
    """Private data, to a member of a higher rank."""

    group: str
    rank: int


class Knock(NamedTuple):
    """Private data, from a newcomer."""


class Meeting(NamedTuple):
    """In a store: where rank 0 listens."""

    place: str  # names its host and network namespace
    addresses: list[str]  # the first is for members in the same place
    token: str


class Waiting(NamedTuple):
    missing: list[int]


class Refusal(NamedTuple):
    timed_out: bool
    text: str


class Listen(NamedTuple):
    host: str  # for a member that came by loopback


class Listening(NamedTuple):
    address: str


class Welcome(NamedTuple):
    group: str
    rank: int
    addresses: list[str]
    absent: list[int]


class Notice(NamedTuple):
    """The group is broken."""

    first: int  # the first call that cannot succeed
    text: str
    lost: list[int]
    late: list[int]
    mismatch: int  # the call in which members differed, or 0


class Ask(NamedTuple):
    """Which call have you entered?"""


class Answer(NamedTuple):
    entered: int


class Agreement(NamedTuple):
    data: str  # a message of `membership_messages`, in hexadecimal


_KINDS: tuple[Any, ...] = (
    *(Claim, Link, Knock, Meeting, Waiting, Refusal, Listen, Listening, Welcome),
    *(Notice, Ask, Answer, Agreement),
)
M = TypeVar("M", bound=tuple[Any, ...])


def pack(message: tuple[Any, ...]) -> bytes:
    return json.dumps([_KINDS.index(type(message)) + 1, *message], separators=(",", ":")).encode()


def parse(data: bytes | bytearray, *kinds: type[M]) -> M:
    """Raises ProtocolError unless it is one of these. RDMA pads private data with zeros."""
    try:
        code, *values = json.loads(data[:_MAX_MESSAGE].rstrip(b"\0"))
    except (ValueError, TypeError, RecursionError):
        raise ProtocolError("it sent something that is not for a group") from None
    for kind in kinds:
        types = list(kind.__annotations__.values())
        fits = len(values) == len(types) and all(map(_is_a, values, types))
        if fits and code == _KINDS.index(kind) + 1:
            return kind(*values)
    raise ProtocolError("it sent a group's message that is malformed or out of turn")


def _is_a(value: Any, kind: Any) -> bool:
    if kind in (list[int], list[str]):
        return type(value) is list and all(_is_a(item, kind.__args__[0]) for item in value)
    return type(value) is kind and (kind is not int or 0 <= value < 2**63)


def quoted(text: str) -> str:
    return printable(text.encode("utf-8", "replace"), MAX_TEXT)


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, sorted(ranks))
    if len(others) >= _MAX_NAMED:
        others, last = others[: _MAX_NAMED - 1], f"{len(others) + 2 - _MAX_NAMED} more"
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


class Purpose(enum.IntEnum):
    """Of a collective that is a step of another call."""

    TREE = 1
    SPLIT = 2
    ADMIT = 3


HEADER = struct.Struct("<QQQIBBH32s")


def number_of(header: bytes) -> int:
    return int.from_bytes(header[:8], "little")


def kind_of(header: bytes) -> int:
    kind: int = HEADER.unpack_from(header)[4]
    return kind


def describe_call(header: bytes | bytearray) -> str:
    """Whatever the bytes are."""
    _, count, digest, root, code, operator, purpose, dtype = HEADER.unpack_from(header)
    if purpose in (Purpose.SPLIT, Purpose.ADMIT):
        return f"{Purpose(purpose).name.lower()}()"
    if purpose:
        return f"broadcast(a tree, root={root})"
    if code not in tuple(Kind):
        return "an unknown call"
    kind, name = Kind(code), printable(dtype.rstrip(b"\0"))
    terms = (
        [] if kind is Kind.BARRIER else [f"{count} x {name}" if kind <= Kind.ALLGATHER else name]
    )
    if digest:
        terms.append(f"in unequal rows (digest {digest:x})")
    if Kind.ALLREDUCE <= kind <= Kind.REDUCE_SCATTER:
        terms.append(f"op={OPERATORS[operator % len(OPERATORS)]!r}")
    if kind in (Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER):
        terms.append(f"root={root}")
    return f"{kind.name.lower()}({', '.join(terms)})"
