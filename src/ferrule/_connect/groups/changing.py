"""The groups that come from a group: by `split`, `shrink` and `admit`. Each has new connections."""

import array
import hashlib
import math
import operator
import time
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from ferrule._base.address import Address
from ferrule._base.errors import GroupBroken
from ferrule._connect.groups.door import Newcomer
from ferrule._connect.groups.linking import link, patience_for
from ferrule._connect.groups.mesh import Mesh
from ferrule._connect.groups.talking import address_in, tell
from ferrule._progress.collectives import Collective
from ferrule._protocol.group_messages import Purpose, Welcome, name_ranks
from ferrule._protocol.membership import SILENT_TICKS, Failure, Outcome, Reason
from ferrule._protocol.schedules import Kind
from ferrule._runtime.tasks import Job, outcome

_LEAST_PATIENCE = 10.0  # or a short peer_timeout would leave out a member that is only busy


def _successor(old: Mesh, event: object, members: Sequence[int], added: list[Address]) -> Mesh:
    """Its name is the same at every member, and no other group's."""
    name = hashlib.sha256(repr((old.name, event, members)).encode()).hexdigest()[:16]
    addresses = [old.addresses[rank] for rank in members] + added
    return Mesh(old.door, name, members.index(old.rank), addresses, old.timeout)


async def _link(old: Mesh, new: Mesh, members: Sequence[int], absent: Iterable[int] = ()) -> Mesh:
    witnesses = {at: old.channels[rank] for at, rank in enumerate(members) if rank in old.channels}
    return await link(new, witnesses, absent, patience_for(old.door.options))


def _start(mesh: Mesh, step: str, steps: Coroutine[Any, None, Any]) -> Job[Any]:
    def undo(made: Mesh | None) -> None:
        if made is not None and made is not mesh:
            made.shut_down()

    return Job(mesh.reactor, step, undo=undo).start(steps)


def start_split(mesh: Mesh, color: int | None, timeout: float | None) -> Job[Mesh | None]:
    own = array.array("q", (0, 0) if color is None else (1, operator.index(color)))
    colors = array.array("q", bytes(16 * mesh.size))
    call = mesh.runner.start(Kind.ALLGATHER, own, colors, None, 0, timeout, purpose=Purpose.SPLIT)

    async def split() -> Mesh | None:
        await outcome(call)
        if color is None:
            return None
        if mesh.fate.closed:
            raise mesh.fate.explain()
        members = [rank for rank in range(mesh.size) if colors[2 * rank : 2 * rank + 2] == own]
        return await _link(mesh, _successor(mesh, call.number, members, []), members)

    return _start(mesh, "splitting the group", split())


def start_shrink(
    mesh: Mesh, exclude: Iterable[int], min_size: int | None, limit: float
) -> Job[Mesh]:
    excluded = [mesh.runner.check_rank(rank, "a rank to exclude") for rank in exclude]
    if min_size is not None and not 1 <= operator.index(min_size) <= mesh.size:
        raise ValueError(f"min_size must be from 1 to {mesh.size}, not {min_size}")
    return _start(mesh, "shrinking the group", _shrink(mesh, excluded, min_size, limit))


async def _shrink(old: Mesh, exclude: list[int], min_size: int | None, limit: float) -> Mesh:
    old.break_off(f"rank {old.rank} has called shrink()")
    new = await _replace(old, await _agree(old, exclude, min_size, [], limit), "shrink")
    if len(new.channels) + 1 == new.size:
        return new
    # More have died meanwhile. Members that did not notice will come here after their next call.
    try:
        return await _shrink(new, [], min_size and min(min_size, new.size), limit)
    finally:
        new.shut_down()


def start_admit(mesh: Mesh, limit: float) -> Job[Mesh]:
    waiting = array.array("q", [len(mesh.door.newcomers())])
    call = mesh.runner.start(Kind.ALLREDUCE, waiting, None, "sum", 0, limit, purpose=Purpose.ADMIT)
    return _start(mesh, "admitting newcomers", _admit(mesh, call, waiting, limit))


async def _admit(old: Mesh, call: Collective, waiting: Sequence[int], limit: float) -> Mesh:
    await outcome(call)
    if not waiting[0]:
        return old
    try:
        agreed = await _agree(old, [], None, old.door.newcomers(), limit)
    except BaseException:
        old.break_off(f"rank {old.rank} could not finish admit()")
        raise
    broken = old.fate.cause is not None or len(agreed.members) < old.size
    new = await _replace(old, agreed, "admit")
    if broken:  # some members may have come by `shrink`, and so be a call behind
        new.break_off("the group before it broke during admit()")
    return new


async def _replace(old: Mesh, agreed: Outcome, call: str) -> Mesh:
    details = [newcomer.details for newcomer in agreed.newcomers]
    added = [address_in(each.partition(b" ")[2].decode("ascii", "replace")) for each in details]
    new = _successor(old, details, agreed.members, added)
    absent = [agreed.members.index(rank) for rank in agreed.absent]
    for newcomer in old.door.newcomers():
        if newcomer.details in details:
            rank = len(agreed.members) + details.index(newcomer.details)
            tell(newcomer.channel, Welcome(new.name, rank, list(map(str, new.addresses)), absent))
            old.door.take(newcomer)
            newcomer.channel.close_unattended()
    try:
        return await _link(old, new, agreed.members, absent)
    finally:
        old.close_unattended(why=f"this group has given way to the one that {call}() returned")


async def _agree(
    mesh: Mesh, exclude: list[int], min_size: int | None, newcomers: list[Newcomer], limit: float
) -> Outcome:
    """A member that answers but has not entered is waited for, for most of the time allowed."""
    membership, started = mesh.membership, time.monotonic()
    patience = min(limit, max(mesh.door.options.peer_timeout, _LEAST_PATIENCE))
    interval = patience / (2 * SILENT_TICKS + 2)
    next_tick = started + interval
    if mesh.fate.closed:
        raise mesh.fate.explain()
    details = [newcomer.details for newcomer in newcomers]
    mesh.send_agreement(membership.start(exclude=exclude, min_size=min_size, newcomers=details))
    try:
        while membership.result is None:
            await mesh.jobs.change(max(0.0, next_tick - time.monotonic()))
            if mesh.fate.closed:
                raise mesh.fate.explain()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + interval
                if math.isinf(limit) or now - started < limit / 3:
                    for rank in mesh.answers:
                        membership.hear(rank)
                    mesh.ask_all()
                mesh.send_agreement(membership.tick())
    finally:
        mesh.send_agreement(membership.abandon())
    if isinstance(membership.result, Failure):
        raise _failure(mesh, membership.result, exclude)
    return membership.result


def _failure(mesh: Mesh, failure: Failure, excluded: list[int]) -> GroupBroken:
    text = f"rank {mesh.rank} has no place in a new group: {failure.reason.value}"
    if failure.reason is not Reason.TOO_FEW:
        return GroupBroken(text, lost=tuple(mesh.fate.cause.lost if mesh.fate.cause else ()))
    text += f", since it needs {failure.min_size} of {mesh.size} (min_size)"
    if failure.missing:
        text += f", and lacks {name_ranks(failure.missing)}"
    return GroupBroken(text, lost=tuple(sorted(failure.missing.difference(excluded))))
