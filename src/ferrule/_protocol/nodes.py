"""Which of the connections between two nodes is the one that they share.

Addresses mislead, so nodes know each other by a random id, which they learn only once a connection
is made. Every such connection is a candidate. The node with the higher id chooses, and numbers its
choices; the two exchange notes on the candidate itself. docs/wire-protocol.md has the bytes.
"""

import enum
import itertools
import logging
import struct
from typing import NamedTuple, Protocol

from ferrule._base.errors import ProtocolError
from ferrule._protocol.simultaneous import Verdict, judge

log = logging.getLogger("ferrule")

ID_SIZE = SALT_SIZE = 16
NOTE_TAG = 0x4E  # among the reserved tags, which start at 2**63
REMEMBERED_PEERS = 4096

_MARKER = b"ferrule-node\x01"
_NOTE = struct.Struct("<BQ")
NOTE_SIZE = _NOTE.size


def pack_hello(node_id: bytes, salt: bytes = b"") -> bytes:
    return _MARKER + node_id + salt


def certified_id(salt: bytes, certificate: bytes) -> bytes:
    """An id that only the holder of this certificate can claim."""
    import hashlib  # it loads OpenSSL

    return hashlib.sha256(_MARKER + salt + certificate).digest()[:ID_SIZE]


def is_certified(hello: bytes, certificate: bytes | None) -> bool:
    salt = hello[len(_MARKER) + ID_SIZE :][:SALT_SIZE]
    if certificate is None or len(salt) != SALT_SIZE:
        return False
    return parse_hello(hello) == certified_id(salt, certificate)


def parse_hello(private_data: bytes) -> bytes | None:
    """The id, or None if this is not a node. What follows the id is not looked at."""
    node_id = private_data[len(_MARKER) :][:ID_SIZE]
    return node_id if private_data.startswith(_MARKER) and len(node_id) == ID_SIZE else None


class Kind(enum.IntEnum):
    KEEP = 1  # this is our connection number n
    HAVE = 2  # we have connection n already
    ENDED = 3  # connection n is over


class Note(NamedTuple):
    kind: Kind
    number: int

    def pack(self) -> bytes:
        return _NOTE.pack(*self)

    @classmethod
    def parse(cls, data: bytes) -> "Note":
        if len(data) != NOTE_SIZE or data[0] not in tuple(Kind) or not any(data[1:]):
            raise ProtocolError(f"it sent the malformed note {data[:NOTE_SIZE].hex()}")
        kind, number = _NOTE.unpack(data)
        return cls(Kind(kind), number)


class State(enum.Enum):
    NEW = "new"
    WAITING = "waiting for the peer's choice"
    DEFERRED = "waiting for the connection that the peer named"
    SPARE = "spare"  # the chooser holds it, in case the connection that it named is stale
    SPARE_TOLD = "spare, for a connection that has ended"
    KEPT = "kept"
    ENDED = "ended"


# Every state may also move to ENDED.
TRANSITIONS = {
    State.NEW: {State.WAITING, State.SPARE, State.KEPT},
    State.WAITING: {State.DEFERRED, State.KEPT},
    State.DEFERRED: {State.WAITING},
    State.SPARE: {State.SPARE_TOLD},
    State.SPARE_TOLD: {State.SPARE, State.KEPT},
    State.KEPT: set(),
    State.ENDED: set(),
}


class Peer(NamedTuple):
    """A node that dials itself is two peers: the end that dialed, and the end that accepted."""

    id: bytes
    we_choose: bool


class Candidate:
    def __init__(self, name: object, peer: Peer, *, dialed: bool) -> None:
        self.name = name  # for people to read
        self.peer = peer
        self.dialed = dialed
        self.state = State.NEW
        self.number = 0  # its own once kept; before that, the one that a HAVE named

    @property
    def undecided(self) -> bool:
        """While this holds, its notes are to be read."""
        return self.state not in (State.KEPT, State.ENDED)


class Driver(Protocol):
    """The connections and the application, as `Referee` sees them. No call may re-enter it."""

    def is_open(self, candidate: Candidate) -> bool: ...

    def tell(self, candidate: Candidate, note: Note) -> None: ...

    def keep(self, candidate: Candidate) -> None:
        """From now on it belongs to the application."""

    def drop(self, candidate: Candidate, instead: Candidate) -> None:
        """Closes it. No application has seen it, on either side."""


class Referee:
    def __init__(self, node_id: bytes, driver: Driver) -> None:
        self.node_id = node_id
        self.driver = driver
        self._choices = 0
        self._current: dict[Peer, Candidate] = {}
        self._undecided: dict[Peer, list[Candidate]] = {}
        self._latest: dict[Peer, int] = {}  # the highest number that each chooser has told us

    def peer(self, node_id: bytes, *, dialed: bool) -> Peer:
        return Peer(node_id, not dialed if node_id == self.node_id else self.node_id > node_id)

    def current(self, peer: Peer) -> Candidate | None:
        """The open connection to this peer, as far as this side knows."""
        kept = self._current.get(peer)
        if kept is not None and not self.driver.is_open(kept):
            self.ended(kept)
            return None
        return kept

    def established(self, candidate: Candidate) -> None:
        self._undecided.setdefault(candidate.peer, []).append(candidate)
        self._judge(candidate)

    def heard(self, candidate: Candidate, note: Note) -> None:
        """Raises ProtocolError, after which the caller ends the candidate."""
        state, named = candidate.state, note.number == candidate.number
        if state is State.WAITING and note.kind is Kind.KEEP:
            self._chosen(candidate, note.number)
        elif state is State.WAITING and note.kind is Kind.HAVE and candidate.dialed:
            candidate.number = note.number
            self._move(candidate, State.DEFERRED)
            self._answer(candidate)
        elif note.kind is not Kind.ENDED or not named:
            raise ProtocolError(f"it sent the note {note.kind.name} {note.number} out of turn")
        elif state is State.DEFERRED:
            self._ask_again(candidate)
        elif state in (State.SPARE, State.SPARE_TOLD):
            self._move_on(candidate)
        # Otherwise the two ENDEDs crossed, and ours has asked already.

    def ended(self, candidate: Candidate) -> None:
        """May be repeated."""
        if candidate.state is State.ENDED:
            return
        self._move(candidate, State.ENDED)
        if self._current.get(candidate.peer) is not candidate:
            return
        del self._current[candidate.peer]
        # The peer may be closing a spare this moment, so it is kept only if the peer asks.
        for spare in self._in_state(candidate.peer, State.SPARE):
            self._move(spare, State.SPARE_TOLD)
            self.driver.tell(spare, Note(Kind.ENDED, spare.number))

    def forget_all(self) -> None:
        """Lets go of the connections that were kept. No more will be."""
        self._current.clear()

    def _judge(self, candidate: Candidate) -> None:
        # Only the chooser's view counts: it may know that our open connection is lost.
        higher = candidate.peer.we_choose
        current = self.current(candidate.peer) if higher else None
        verdict = judge(higher=higher, settled=current is not None)
        if verdict is Verdict.HOLD:
            self._move(candidate, State.WAITING)
        elif verdict is Verdict.KEEP:
            self._choices += 1
            self.driver.tell(candidate, Note(Kind.KEEP, self._choices))
            self._current[candidate.peer] = candidate
            self._keep(candidate, self._choices)
        else:
            assert current is not None
            self._turn_down(candidate, current)

    def _turn_down(self, candidate: Candidate, current: Candidate) -> None:
        if candidate.dialed:
            self._drop(candidate, current)
        else:  # the peer may have dialed because it knows that the current one is over
            candidate.number = current.number
            self._move(candidate, State.SPARE)
            self.driver.tell(candidate, Note(Kind.HAVE, current.number))

    def _move_on(self, spare: Candidate) -> None:
        if spare.state is State.SPARE:  # so the connection that it names is still the current one
            self._move(spare, State.SPARE_TOLD)
            self.ended(self._current[spare.peer])
        self._judge(spare)

    def _chosen(self, candidate: Candidate, number: int) -> None:
        peer = candidate.peer
        if number > self._latest.get(peer, 0):  # notes on different connections may overtake
            self._latest.pop(peer, None)
            self._latest[peer] = number
            self._current[peer] = candidate
            self._forget_old_peers()
        self._keep(candidate, number)
        for deferred in self._in_state(peer, State.DEFERRED):
            self._answer(deferred)

    def _answer(self, candidate: Candidate) -> None:
        if self._latest.get(candidate.peer, 0) < candidate.number:
            return  # its KEEP is on the way, or else the chooser will say that it has ended
        if current := self.current(candidate.peer):
            self._drop(candidate, current)
        else:
            self._ask_again(candidate)

    def _ask_again(self, candidate: Candidate) -> None:
        self._move(candidate, State.WAITING)
        self.driver.tell(candidate, Note(Kind.ENDED, candidate.number))

    def _keep(self, candidate: Candidate, number: int) -> None:
        candidate.number = number
        self._move(candidate, State.KEPT)
        self.driver.keep(candidate)

    def _drop(self, candidate: Candidate, instead: Candidate) -> None:
        self._move(candidate, State.ENDED)
        self.driver.drop(candidate, instead)

    def _forget_old_peers(self) -> None:
        """A forgotten peer costs only time: we wait until it has noticed a loss by itself."""
        if (excess := len(self._latest) - len(self._current) - REMEMBERED_PEERS) > 0:
            gone = (peer for peer in self._latest if peer not in self._current)
            for peer in list(itertools.islice(gone, excess)):
                del self._latest[peer]

    def _in_state(self, peer: Peer, state: State) -> list[Candidate]:
        return [other for other in self._undecided.get(peer, ()) if other.state is state]

    def _move(self, candidate: Candidate, state: State) -> None:
        old, was_undecided = candidate.state, candidate.undecided
        assert state is State.ENDED or state in TRANSITIONS[old], (old, state)
        log.debug("node at %s: %s -> %s", candidate.name, old.value, state.value)
        candidate.state = state
        if was_undecided and not candidate.undecided:
            self._undecided[candidate.peer].remove(candidate)
            if not self._undecided[candidate.peer]:
                del self._undecided[candidate.peer]
