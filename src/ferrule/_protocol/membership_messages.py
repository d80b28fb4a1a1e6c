"""The bytes that members exchange to agree on their next group. docs/wire-protocol.md has them."""

import enum
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ferrule._base.errors import ProtocolError

MAX_NEWCOMERS = 64
MAX_NEWCOMER_SIZE = 512

_HEADER = struct.Struct("<BQ")
_BALLOT = struct.Struct("<QI")
_NUMBER = struct.Struct("<I")
_NEWCOMER = struct.Struct("<IH")


class Kind(enum.IntEnum):
    ENTER = 1  # I take part, on these terms
    ALIVE = 2
    REPORT = 3  # I follow you, and no lower rank any more
    PROPOSE = 4
    ACCEPT = 5
    DECIDE = 6
    LEAVE = 7  # expect nothing more of me in this attempt
    EXCLUDE = 8  # the same, because somebody excluded you


class Newcomer(NamedTuple):
    sponsor: int  # the member that it dialed
    details: bytes


class Roster(NamedTuple):
    members: tuple[int, ...] = ()
    newcomers: tuple[Newcomer, ...] = ()


class Ballot(NamedTuple):
    attempt: int = 0  # attempts count from 1, so the default is before every proposal
    leader: int = 0


class Message(NamedTuple):
    kind: Kind
    attempt: int
    min_size: int = 0  # ENTER
    ranks: frozenset[int] = frozenset()  # ENTER: to exclude. REPORT: out of the sender's reach
    ballot: Ballot = Ballot()  # REPORT: when the sender accepted `roster`
    roster: Roster = Roster()  # ENTER: the sender and its newcomers


_FIELDS = {
    Kind.ENTER: ("min_size", "ranks", "roster"),
    Kind.REPORT: ("ranks", "ballot", "roster"),
    Kind.PROPOSE: ("roster",),
    Kind.DECIDE: ("roster",),
}


def max_message_size(size: int) -> int:
    newcomers = _NUMBER.size + MAX_NEWCOMERS * (_NEWCOMER.size + MAX_NEWCOMER_SIZE)
    return _HEADER.size + _BALLOT.size + 2 * _bitmap_size(size) + newcomers


def pack(message: Message, size: int) -> bytes:
    parts = [_HEADER.pack(message.kind, message.attempt)]
    fields = _FIELDS.get(message.kind, ())
    if "min_size" in fields:
        parts.append(_NUMBER.pack(message.min_size))
    if "ranks" in fields:
        parts.append(_bitmap(message.ranks, size))
    if "ballot" in fields:
        parts.append(_BALLOT.pack(*message.ballot))
    if "roster" in fields:
        members, newcomers = message.roster
        parts += _bitmap(members, size), _NUMBER.pack(len(newcomers))
        for sponsor, details in newcomers:
            parts += _NEWCOMER.pack(sponsor, len(details)), details
    return b"".join(parts)


def parse(data: bytes, sender: int, size: int) -> Message:
    """Raises ProtocolError unless a member of that rank, in a group of that size, may send it."""
    reader = _Reader(data, size)
    code, attempt = reader.unpack(_HEADER)
    _require(code in tuple(Kind) and attempt > 0, "has an unknown kind or attempt")
    kind = Kind(code)
    fields = _FIELDS.get(kind, ())
    min_size = reader.unpack(_NUMBER)[0] if "min_size" in fields else 0
    ranks = frozenset(reader.ranks() if "ranks" in fields else ())
    ballot = Ballot(*reader.unpack(_BALLOT)) if "ballot" in fields else Ballot()
    roster = reader.roster() if "roster" in fields else Roster()
    _require(reader.offset == len(data), "is too long")
    if kind is Kind.ENTER:
        _require(1 <= min_size <= size and roster.members == (sender,), "has impossible terms")
    elif kind is Kind.REPORT:
        _require(ballot.attempt <= attempt and ballot.leader < size, "has an impossible ballot")
        _require(bool(ballot.attempt) == bool(roster.members), "has half of a proposal")
        _require(sender not in ranks, "has its sender out of its own reach")
    elif fields:
        _require(bool(roster.members), "names no member")
    return Message(kind, attempt, min_size, ranks, ballot, roster)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ProtocolError(f"its message about the group's members {fault}")


def _bitmap_size(size: int) -> int:
    return (size + 7) // 8


def _bitmap(ranks: Iterable[int], size: int) -> bytes:
    return sum(1 << rank for rank in ranks).to_bytes(_bitmap_size(size), "little")


class _Reader:
    def __init__(self, data: bytes, size: int) -> None:
        self.data = data
        self.size = size
        self.offset = 0

    def take(self, count: int) -> bytes:
        self.offset += count
        _require(self.offset <= len(self.data), "is cut short")
        return bytes(self.data[self.offset - count : self.offset])

    def unpack(self, layout: struct.Struct) -> Sequence[int]:
        return layout.unpack(self.take(layout.size))

    def ranks(self) -> tuple[int, ...]:
        bits = int.from_bytes(self.take(_bitmap_size(self.size)), "little")
        _require(bits.bit_length() <= self.size, "names a rank outside the group")
        return tuple(rank for rank, bit in enumerate(reversed(f"{bits:b}")) if bit == "1")

    def roster(self) -> Roster:
        members = self.ranks()
        (count,) = self.unpack(_NUMBER)
        _require(count <= MAX_NEWCOMERS, "has too many newcomers")
        newcomers = []
        for _ in range(count):
            sponsor, length = self.unpack(_NEWCOMER)
            _require(sponsor in members and length <= MAX_NEWCOMER_SIZE, "has a bad newcomer")
            newcomers.append(Newcomer(sponsor, self.take(length)))
        return Roster(members, tuple(newcomers))
