"""How the members of a group agree on the group that follows it, for `shrink` and `admit`.

Each member keeps one `Membership` for the life of its group. Every method returns the messages to
send, as (rank, bytes), and those to one rank must arrive in order.

    start(...)           begins an attempt; every member's nth attempt meets the others' nth
    receive(rank, data)  a message, during an attempt or between two
    lose(rank)           that connection has ended, and its last message has been passed in
    tick()               time has passed; a member that is silent for SILENT_TICKS is given up
    hear(rank)           that member is not silent, although it has yet to enter
    abandon()            the caller waits no longer
    result               None during an attempt, and then an `Outcome` or a `Failure`

An `Outcome` must be acted on, since others do. Another attempt may follow a `Failure`, or an
outcome that changes nothing.

This is Paxos for one value, where a ballot is an attempt and a leader's rank. A member follows the
lowest rank that it has not given up, and never goes back, so its REPORT is its promise. The leader
waits for every member that it has not given up, which must be `min_size` at least. If that is a
majority, any two leaders have a member in common, and the later one learns what the earlier may
have decided. It must then propose the same, even if that names a member that has died since.

Whoever learns the decision repeats it to all, so nobody has to stay behind for the others. It then
waits to hear the same from each member, and reports the rest as absent. So even below a majority,
where two halves may both go on, members that count each other as present have the same roster.
"""

import enum
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ferrule._base.errors import ProtocolError
from ferrule._protocol.membership_messages import (
    MAX_NEWCOMER_SIZE,
    MAX_NEWCOMERS,
    Ballot,
    Kind,
    Message,
    Newcomer,
    Roster,
    pack,
    parse,
)

log = logging.getLogger("ferrule")

SILENT_TICKS = 4

Sends = list[tuple[int, bytes]]


class Outcome(NamedTuple):
    members: tuple[int, ...]  # their old ranks, in order; this member is among them
    newcomers: tuple[Newcomer, ...]  # the ranks after those
    absent: frozenset[int]  # members that did not confirm: to this one, the new group has lost them


class Reason(enum.Enum):
    TOO_FEW = "too few members can reach each other"
    EXCLUDED = "this member was excluded"
    LEFT_OUT = "the others went on without this member"
    ABANDONED = "this member stopped waiting"


class Failure(NamedTuple):
    reason: Reason
    min_size: int  # the largest that any member asked for
    missing: frozenset[int]  # lost, excluded or silent
    withdrawn: frozenset[int]  # alive, but they failed first or gave this member up


class _Attempt:
    def __init__(self, peers: set[int], min_size: int) -> None:
        self.peers = peers  # that have not been given up
        self.withdrawn: set[int] = set()
        self.min_size = min_size
        self.silence = dict.fromkeys(peers, 0)
        self.newcomers: dict[int, tuple[Newcomer, ...]] = {}  # of each member that has entered
        self.leader = -1
        self.reports: dict[int, Message] = {}
        self.proposal: Roster | None = None  # this member's own, as the leader
        self.accepts: set[int] = set()
        self.decision: Roster | None = None
        self.confirmed: set[int] = set()

    def withdraw(self, peer: int) -> None:
        if peer in self.peers and peer not in self.confirmed:
            self.peers.remove(peer)
            self.withdrawn.add(peer)


class Membership:
    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.result: Outcome | Failure | None = None
        self.lost: set[int] = set()  # by `lose`, or for a malformed message
        self._unchanged = Roster(tuple(range(size)))
        self._number = 0
        self._attempt: _Attempt | None = None
        # It outlives a failed attempt, in which others may have decided on it.
        self._accepted = Ballot(), Roster()
        self._superseded = False
        # For each peer that is ahead, the messages of its latest attempt, one of each kind.
        self._early: dict[int, tuple[int, dict[Kind, Message]]] = {}
        self._sends: Sends = []

    def start(
        self,
        *,
        exclude: Iterable[int] = (),
        min_size: int | None = None,
        newcomers: Sequence[bytes] = (),
    ) -> Sends:
        """What any member excludes is excluded, and the largest `min_size` counts.

        `newcomers` describes those who wait at this member, each differently. An outcome takes in
        MAX_NEWCOMERS at most. Bad arguments raise ValueError, and begin nothing.
        """
        excluded = frozenset(exclude)
        if min_size is None:
            min_size = self.size // 2 + 1
        if not 1 <= min_size <= self.size:
            raise ValueError(f"min_size must be from 1 to {self.size}, not {min_size}")
        if strangers := excluded.difference(range(self.size)):
            raise ValueError(f"a group of {self.size} has no rank {min(strangers)} to exclude")
        if any(len(details) > MAX_NEWCOMER_SIZE for details in newcomers):
            raise ValueError(f"a newcomer's details take more than {MAX_NEWCOMER_SIZE} bytes")
        if self._attempt:
            raise RuntimeError("the members are already agreeing on their next group")

        self._number += 1
        self.result = None
        if self._accepted[1] == self._unchanged:
            self._accepted = Ballot(), Roster()
        attempt = self._attempt = _Attempt(self._reachable(), min_size)
        if self._superseded:
            self._fail(attempt, Reason.LEFT_OUT)
        elif self.rank in excluded:
            self._fail(attempt, Reason.EXCLUDED)
        elif len(attempt.peers - excluded) + 1 < min_size:
            # Without an ENTER, or a member that gives up on the majority would take it along.
            attempt.peers -= excluded
            self._fail(attempt, Reason.TOO_FEW)
        else:
            waiting = tuple(Newcomer(self.rank, each) for each in newcomers[:MAX_NEWCOMERS])
            roster = Roster((self.rank,), waiting)
            enter = Message(Kind.ENTER, self._number, min_size, excluded, roster=roster)
            self._send(attempt.peers, enter)
            self._on_enter(attempt, self.rank, enter)
            self._catch_up(attempt)
        return self._advance()

    def receive(self, peer: int, data: bytes) -> Sends:
        if peer in self.lost:
            return []
        try:
            message = parse(data, peer, self.size)
        except ProtocolError as error:
            log.warning("giving up rank %d: %s", peer, error)
            return self.lose(peer)
        attempt = self._attempt
        if attempt and message.attempt == self._number:
            self._handle(attempt, peer, message)
        elif message.kind is Kind.DECIDE and message.roster != self._unchanged:
            self._superseded = True
            if attempt and not attempt.decision:
                self._fail(attempt, Reason.LEFT_OUT)
        elif message.attempt > self._number:
            if self._early.get(peer, (0,))[0] != message.attempt:
                self._early[peer] = message.attempt, {}
            self._early[peer][1][message.kind] = message
            if attempt:
                attempt.withdraw(peer)
        return self._advance()

    def lose(self, peer: int) -> Sends:
        self.lost.add(peer)
        # One that has confirmed may close the old group's connections.
        if self._attempt and peer not in self._attempt.confirmed:
            self._attempt.peers.discard(peer)
        return self._advance()

    def tick(self) -> Sends:
        if attempt := self._attempt:
            awaited = attempt.peers - attempt.confirmed
            for peer in awaited:
                attempt.silence[peer] += 1
            silent = {peer for peer in awaited if attempt.silence[peer] >= SILENT_TICKS}
            self._give_up(attempt, silent, Kind.LEAVE)
            if not attempt.decision:
                self._send(attempt.peers, Message(Kind.ALIVE, self._number))
        return self._advance()

    def hear(self, peer: int) -> None:
        if self._attempt:
            self._attempt.silence[peer] = 0

    def abandon(self) -> Sends:
        """Ends the attempt now. If the decision is known, the result is still an `Outcome`."""
        if attempt := self._attempt:
            if attempt.decision:
                self._give_up(attempt, attempt.peers - attempt.confirmed, Kind.LEAVE)
            else:
                attempt.peers &= attempt.newcomers.keys()
                self._fail(attempt, Reason.ABANDONED)
        return self._advance()

    def _catch_up(self, attempt: _Attempt) -> None:
        for peer, (number, messages) in sorted(self._early.items()):
            if number > self._number:
                attempt.withdraw(peer)
                continue
            del self._early[peer]
            for message in messages.values():
                if self._attempt and number == self._number:
                    self._handle(attempt, peer, message)

    def _handle(self, attempt: _Attempt, peer: int, message: Message) -> None:
        attempt.silence[peer] = 0
        if message.kind is Kind.DECIDE:
            self._on_decide(attempt, peer, message.roster)
        elif message.kind is Kind.EXCLUDE and not attempt.decision:
            self._fail(attempt, Reason.EXCLUDED)
        elif message.kind in (Kind.LEAVE, Kind.EXCLUDE):
            attempt.withdraw(peer)
        elif attempt.decision:
            return
        elif message.kind is Kind.ENTER:
            self._on_enter(attempt, peer, message)
        elif message.kind is Kind.REPORT and peer in attempt.newcomers:
            attempt.reports[peer] = message
        elif message.kind is Kind.PROPOSE and peer == attempt.leader and peer in attempt.peers:
            self._accepted = Ballot(self._number, peer), message.roster
            self._send([peer], Message(Kind.ACCEPT, self._number))
        elif message.kind is Kind.ACCEPT and attempt.proposal:
            attempt.accepts.add(peer)

    def _on_enter(self, attempt: _Attempt, peer: int, message: Message) -> None:
        attempt.newcomers[peer] = message.roster.newcomers
        attempt.min_size = max(attempt.min_size, message.min_size)
        if self.rank in message.ranks:
            self._fail(attempt, Reason.EXCLUDED)
        else:
            self._give_up(attempt, attempt.peers & message.ranks, Kind.EXCLUDE)

    def _on_decide(self, attempt: _Attempt, peer: int, roster: Roster) -> None:
        if not attempt.decision:
            attempt.decision = roster
            self._superseded = roster != self._unchanged
            self._send(self._reachable(), Message(Kind.DECIDE, self._number, roster=roster))
            attempt.peers.intersection_update(roster.members)
        if roster == attempt.decision:
            attempt.confirmed.add(peer)
        else:
            attempt.peers.discard(peer)

    def _advance(self) -> Sends:
        attempt = self._attempt
        if attempt and not attempt.decision:
            if len(attempt.peers) + 1 < attempt.min_size:
                self._fail(attempt, Reason.TOO_FEW)
            else:
                self._follow(attempt)
                if attempt.leader == self.rank:
                    self._lead(attempt)
        if attempt and attempt.decision:
            self._finish(attempt, attempt.decision)
        sends, self._sends = self._sends, []
        return sends

    def _follow(self, attempt: _Attempt) -> None:
        if attempt.leader == self.rank or attempt.leader in attempt.peers:
            return
        attempt.leader = min(attempt.peers | {self.rank})
        if attempt.leader != self.rank:
            self._send([attempt.leader], self._report(attempt))

    def _report(self, attempt: _Attempt) -> Message:
        return Message(Kind.REPORT, self._number, 0, self._missing(attempt), *self._accepted)

    def _lead(self, attempt: _Attempt) -> None:
        if not attempt.proposal and attempt.reports.keys() >= attempt.peers:
            attempt.proposal = self._choose(attempt)
            if not attempt.proposal:
                self._fail(attempt, Reason.TOO_FEW)
                return
            self._accepted = Ballot(self._number, self.rank), attempt.proposal
            self._send(attempt.peers, Message(Kind.PROPOSE, self._number, roster=attempt.proposal))
        if attempt.proposal and attempt.accepts >= attempt.peers:
            self._on_decide(attempt, self.rank, attempt.proposal)

    def _choose(self, attempt: _Attempt) -> Roster | None:
        reports = {peer: attempt.reports[peer] for peer in attempt.peers}
        reports[self.rank] = self._report(attempt)
        latest = max(reports.values(), key=lambda report: report.ballot)
        if latest.ballot.attempt:
            return latest.roster
        members = fully_connected({rank: report.ranks for rank, report in reports.items()})
        if len(members) < attempt.min_size:
            return None
        newcomers: dict[bytes, Newcomer] = {}
        for rank in members:
            for newcomer in attempt.newcomers[rank]:
                newcomers.setdefault(newcomer.details, newcomer)
        return Roster(members, tuple(newcomers.values())[:MAX_NEWCOMERS])

    def _finish(self, attempt: _Attempt, decision: Roster) -> None:
        if self.rank not in decision.members:
            missing = frozenset(range(self.size)).difference(decision.members)
            self.result = Failure(Reason.LEFT_OUT, attempt.min_size, missing, frozenset())
        elif attempt.confirmed >= attempt.peers:
            self.result = Outcome(*decision, self._missing(attempt).intersection(decision.members))
        else:
            return
        self._attempt = None

    def _fail(self, attempt: _Attempt, reason: Reason) -> None:
        self._send(self._reachable(), Message(Kind.LEAVE, self._number))
        withdrawn = frozenset(attempt.withdrawn)
        missing = self._missing(attempt) - withdrawn
        self.result = Failure(reason, attempt.min_size, missing, withdrawn)
        self._attempt = None

    def _give_up(self, attempt: _Attempt, peers: set[int], kind: Kind) -> None:
        attempt.peers -= peers
        self._send(peers, Message(kind, self._number))

    def _reachable(self) -> set[int]:
        return set(range(self.size)) - self.lost - {self.rank}

    def _missing(self, attempt: _Attempt) -> frozenset[int]:
        return frozenset(range(self.size)) - attempt.peers - {self.rank}

    def _send(self, peers: Iterable[int], message: Message) -> None:
        data = pack(message, self.size)
        self._sends += ((peer, data) for peer in sorted(peers))


def fully_connected(unreachable: Mapping[int, frozenset[int]]) -> tuple[int, ...]:
    """Many of these ranks, of which none is out of another's reach.

    Finding the most is a vertex cover, so this is greedy. Of two equals, the lower rank stays.
    """
    cuts = {rank: unreachable.keys() & others for rank, others in unreachable.items()}
    for rank, others in cuts.items():
        for other in others:
            cuts[other].add(rank)
    while any(cuts.values()):
        # It never costs a member to keep a rank that has only one cut.
        candidates = [min(others) for others in cuts.values() if len(others) == 1] or list(cuts)
        worst = max(candidates, key=lambda rank: (len(cuts[rank]), rank))
        for other in cuts.pop(worst):
            cuts[other].remove(worst)
    return tuple(sorted(cuts))
