"""One member's side of one group: a connection to every other, and what breaks the group.

Whoever learns of a break tells everyone before any of its own calls fails. So a survivor that then
exits is never taken for the cause. A break spares the calls that can still succeed: a member that
has finished a call may leave while others are finishing it.
"""

import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Any

from ferrule._base.address import Address
from ferrule._base.errors import Closed, Error, PeerLost, ProtocolError
from ferrule._base.operation import Operation
from ferrule._connect.groups.door import Door
from ferrule._connect.groups.fate import LATER, Fate
from ferrule._connect.groups.talking import Jobs, tell
from ferrule._progress.channel import Channel
from ferrule._progress.collectives import Runner
from ferrule._progress.execution import Trouble
from ferrule._progress.receives import start_reserved_receive
from ferrule._protocol.group_messages import (
    CONTROL,
    HEADER,
    Agreement,
    Answer,
    Ask,
    Notice,
    describe_call,
    kind_of,
    name_ranks,
    number_of,
    parse,
    quoted,
)
from ferrule._protocol.membership import Membership, Sends
from ferrule._protocol.schedules import Flow, Kind, row_span
from ferrule._runtime.reactor import READABLE, log
from ferrule._runtime.tasks import Job, Pause, outcome, when_finished

_GRACE = 0.5  # after a death, for the calls that had been entered
_SURVEY_TIME = 1.0  # for members to say which call they are in
_CLOSED = "the group is closed"
_MAX_TOLD = 3  # deaths that a message describes
_BATCH = 64  # messages from one member in a turn


class Mesh:
    def __init__(
        self, door: Door, name: str, rank: int, addresses: list[Address], timeout: float
    ) -> None:
        self.door, self.reactor, self.name, self.timeout = door, door.reactor, name, timeout
        self.rank, self.size, self.addresses = rank, len(addresses), addresses
        self.fate = Fate()
        self.runner = Runner(rank, self.size, timeout, door.options.spin, self.fate.explain)
        self.membership = Membership(rank, self.size)
        self.jobs = Jobs(self.reactor)
        self.channels: dict[int, Channel] = {}
        self.unlinked = set(range(self.size)) - {rank}
        self.ended: dict[int, str] = {}  # why, by rank
        self.answers: dict[int, int] = {}
        self.transfers: set[Operation[Any]] = set()  # between two members; any thread changes it
        self._receives: dict[int, Operation[bytearray]] = {}
        self._answering: dict[int, Operation[Any]] = {}
        self._dead: list[int] = []
        self._reported: set[int] = set()  # to the others, as lost
        self._has_fault = False
        self.reactor.watch(self.runner.fd, READABLE, self._on_alarm)
        door.retain()

    def add(self, rank: int, channel: Channel) -> None:
        if rank not in self.unlinked:
            channel.abort()
            return
        self.unlinked.remove(rank)
        self.channels[rank] = channel
        self.runner.connect(rank, channel)
        if self.fate.cause:
            tell(channel, self.fate.cause)
            tell(channel, self.fate.cause._replace(lost=sorted(self._reported)))
        self._read(rank)

    def give_up(self, ranks: Iterable[int], why: str) -> None:
        if ranks := sorted(self.unlinked.intersection(ranks)):
            self.unlinked.difference_update(ranks)
            for rank in ranks:
                self.ended[rank] = why
                self.send_agreement(self.membership.lose(rank))
            self.break_off(f"{name_ranks(ranks)} {why}", lost=ranks)
            self._report(ranks)

    # Messages

    def _read(self, rank: int) -> None:
        """Handles whatever that member has said, and then the end of its connection."""
        channel = self.channels[rank]
        try:
            for _ in range(_BATCH):
                if self.fate.closed or rank in self.ended:
                    return
                if (receive := self._receives.get(rank)) is None:
                    receive = self._receives[rank] = start_reserved_receive(channel, CONTROL)
                    when_finished(self.reactor, receive, lambda: self._read(rank))
                if not receive.finished:
                    return
                del self._receives[rank]
                self._handle(rank, parse(receive.result(), Notice, Ask, Answer, Agreement))
            self.reactor.call_soon(self._read, rank)
        except (OSError, MemoryError) as error:
            self._on_end(rank, error)

    def _handle(self, rank: int, message: tuple[Any, ...]) -> None:
        if isinstance(message, Notice):
            lost, late = sorted(set(message.lost)), sorted(set(message.late))
            if not message.first or max([0, *lost, *late]) >= self.size:
                raise ProtocolError("it named a call or a rank that does not exist")
            self._break(message._replace(text=quoted(message.text), lost=lost, late=late))
            self.give_up(lost, "was lost")
        elif isinstance(message, Ask):
            # Answers must not pile up for a member that asks and never reads.
            if rank not in self._answering or self._answering[rank].finished:
                self._answering[rank] = tell(self.channels[rank], Answer(self.runner.entered))
        elif isinstance(message, Answer):
            self.answers[rank] = message.entered
        elif isinstance(message, Agreement):
            try:
                data = bytes.fromhex(message.data)
            except ValueError:
                raise ProtocolError("its message about the group's members is garbled") from None
            self.send_agreement(self.membership.receive(rank, data))
        self.jobs.note_change()

    def _on_end(self, rank: int, error: BaseException) -> None:
        if isinstance(error, Closed):
            self.ended[rank] = "has left"
        else:
            reason = error.reason if isinstance(error, PeerLost) else ""
            self.ended[rank] = f"gave up: {quoted(reason)}" if reason else f"was lost ({error})"
            self.channels[rank].abort()
            self._dead.append(rank)
            if len(self._dead) == 1:
                self._break_for_deaths()
            self._report([rank])
        self.send_agreement(self.membership.lose(rank))
        self.jobs.note_change()

    def _break_for_deaths(self) -> None:
        """This one may only be the first that was noticed, so it hears the others first."""
        for rank, channel in list(self.channels.items()):
            channel.refresh()
            self._read(rank)
        text = "; ".join(f"rank {rank} {self.ended[rank]}" for rank in self._dead[:_MAX_TOLD])
        self.break_off(text, lost=self._dead)
        self._report(self._dead)

    def _report(self, lost: list[int]) -> None:
        """Even after the first cause, since a newcomer may still be waiting for them to dial."""
        if (cause := self.fate.cause) and not self._reported.issuperset(lost):
            self._reported.update(lost)
            for channel in self.channels.values():
                tell(channel, cause._replace(lost=lost))

    def send_agreement(self, sends: Sends) -> None:
        for rank, data in sends:
            if rank in self.channels:
                tell(self.channels[rank], Agreement(data.hex()))

    def ask_all(self) -> None:
        self.answers.clear()
        for channel in self.channels.values():
            tell(channel, Ask())

    # Breaking

    def break_off(
        self,
        text: str,
        first: int = LATER,
        *,
        lost: Iterable[int] = (),
        late: Iterable[int] = (),
        mismatch: int = 0,
    ) -> None:
        self._break(Notice(first, text, sorted(lost), sorted(late), mismatch))

    def blame(self, rank: int, first: int = LATER) -> Error:
        """For a call that the connection to this member has failed."""
        if rank in self.channels:
            self._read(rank)
        self.break_off(f"rank {rank} {self.ended.get(rank, 'was lost')}", first, lost=[rank])
        return self.fate.explain()

    def _break(self, notice: Notice) -> None:
        """The first cause stands. A later notice can only fail more calls."""
        known, first = self.fate.cause, min(notice.first, self.runner.entered + 1)
        if self.fate.closed or (known and known.first <= first):
            return
        cause = (known or notice)._replace(first=first)
        for channel in self.channels.values():
            tell(channel, cause)
        self.fate.cause = cause
        self._reported.update(cause.lost)
        self.runner.refuse_from(first)
        self._fail_calls()
        if not known:
            log.info("rank %d: the group is broken: %s", self.rank, cause.text)
            self._cancel_transfers()
            if cause.lost:
                self.jobs.spawn(self._end_grace())
        self.jobs.note_change()

    async def _end_grace(self) -> None:
        await Pause(delay=_GRACE)
        if self.runner.last_call() is not None:
            self.break_off("", 1)

    def _fail_calls(self) -> None:
        self.runner.fail_refused()
        if self.runner.needs_reaping:
            self.reactor.defer(self.runner.reap)

    def _cancel_transfers(self) -> None:
        """Not here, since that may wait for a device."""
        for transfer in self.transfers.copy():
            self.reactor.defer(transfer.cancel)

    def _on_alarm(self) -> None:
        if (found := self.runner.take_fault()) and not self._has_fault:
            self._has_fault = True
            self.jobs.spawn(self._diagnose(*found))
        self._fail_calls()
        if (call := self.runner.claim_stalled()) is not None:
            turn = threading.Thread(
                target=call.turn_and_hand_over, name="ferrule-group", daemon=True
            )
            try:
                turn.start()
            except RuntimeError as error:
                self.break_off(
                    f"rank {self.rank} could not copy for a device: {error}", call.number
                )

    async def _diagnose(
        self, fault: dict[str, int], ours: bytes, theirs: bytes, limit: float
    ) -> None:
        trouble, peer, number = fault["trouble"], fault["peer"], number_of(ours)
        call, we = describe_call(ours), f"rank {self.rank}"
        if trouble == Trouble.ENDED:
            self.blame(peer, number)
        elif trouble == Trouble.EXPIRED:
            lost, late = await self._survey(number)
            text = f"{we} timed out after {limit:g} s in call {number}, {call}"
            text += f", which {name_ranks(late)} had not entered" if late else ""
            text += f"; {name_ranks(lost)} had left" if lost else ""
            self.break_off(text, number, lost=lost, late=late)
        elif trouble == Trouble.TOO_LARGE:
            text = f"{call} needs a message of {fault['size']} bytes, over rank {peer}'s "
            self.break_off(text + "max_message_size", number)
        elif trouble == Trouble.NO_MEMORY:
            self.break_off(f"{we} ran out of memory in {call}", number)
        elif trouble == Trouble.ABANDONED:
            self.break_off(f"{we} cancelled a call, or was interrupted in one", number)
        elif fault["flow"] != Flow.ROLL_CALL and kind_of(ours) <= Kind.ALLGATHER:
            # The roll call settled all sizes, so the peer has withdrawn a message before this one.
            await self._await_cause()
            self.break_off(f"rank {peer} gave up call {number}, {call}", number)
        else:
            text = await self._describe_mismatch(fault, call, theirs)
            self.break_off(f"the members differ in call {number}: {text}", number, mismatch=number)

    async def _describe_mismatch(self, fault: dict[str, int], call: str, theirs: bytes) -> str:
        peer, size, expected = fault["peer"], fault["size"], fault["expected"]
        if fault["flow"] != Flow.ROLL_CALL:
            sent, wanted = (  # a full leg may be followed by more
                f"at least {count}" if count and count % row_span(self.size) == 0 else count
                for count in (size, expected)
            )
            return (
                f"in {call}, rank {peer} sent {sent} bytes to rank {self.rank}, "
                f"which expected {wanted}"
            )
        if size > expected:
            with contextlib.suppress(OSError):
                receive = start_reserved_receive(self.channels[peer], Flow.ROLL_CALL)
                theirs = bytes((await outcome(receive, _SURVEY_TIME))[: HEADER.size])
        calls = {self.rank: call, peer: describe_call(theirs.ljust(HEADER.size, b"\0"))}
        return ", but ".join(f"rank {rank} called {calls[rank]}" for rank in sorted(calls))

    async def _await_cause(self) -> None:
        """Long enough for a member that makes a survey before it tells."""
        deadline = time.monotonic() + 3 * _SURVEY_TIME
        while not self.fate.cause and (left := deadline - time.monotonic()) > 0:
            await self.jobs.change(left)

    async def _survey(self, number: int) -> tuple[set[int], set[int]]:
        """Those that have left, and those that are not known to have entered this call."""
        deadline = time.monotonic() + _SURVEY_TIME
        self.ask_all()
        while not self.fate.cause and (left := deadline - time.monotonic()) > 0:
            if self.answers.keys() | self.ended.keys() >= self.channels.keys():
                break
            await self.jobs.change(left)
        others = self.channels.keys() - self.ended.keys()
        return set(self.ended), {rank for rank in others if self.answers.get(rank, 0) < number}

    # Closing

    async def drain(self) -> None:
        """Lets the calls that are under way end."""
        while (call := self.runner.last_call()) is not None:
            await Pause(operation=call)

    async def close(self, failure: str | None = None) -> None:
        """Waits until the others hold what was sent, unless the group is broken."""
        try:
            if failure is None and not self.fate.cause:
                await self.drain()
        finally:
            broken, channels = self.fate.cause is not None, list(self.channels.values())
            self.shut_down(failure)
        for closing in [] if broken else [channel.close() for channel in channels]:
            if not closing.finished:
                await Pause(operation=closing)

    def shut_down(self, failure: str | None = None, why: str = _CLOSED) -> None:
        if self.fate.closed:
            return
        self.fate.last_call, self.fate.closed = self.runner.entered, why
        self.door.groups.pop(self.name, None)
        self.door.release()
        self.reactor.unwatch(self.runner.fd)
        self.runner.close()
        self._fail_calls()
        self.jobs.cancel()
        self.jobs.note_change()
        self._receives.clear()
        for channel in self.channels.values():
            channel.close_unattended(failure)

    def close_unattended(self, failure: str | None = None, why: str = _CLOSED) -> None:
        async def close() -> None:
            if failure is None:
                await self.drain()
            self.shut_down(failure, why)

        Job[None](self.reactor, "").start_now(close())

    def abort(self, reason: str) -> None:
        text = f"rank {self.rank} aborted" + (f": {quoted(reason)}" if reason else "")
        self.break_off(text, 1, lost=[self.rank])
        self.shut_down("it aborted")
        self.fate.last_call = LATER
