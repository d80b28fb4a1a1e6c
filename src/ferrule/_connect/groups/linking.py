"""Connecting each member of a new group to every other. The lower of two ranks dials."""

import math
import time
from collections.abc import Iterable, Mapping

from ferrule._base.options import Options
from ferrule._connect import opening
from ferrule._connect.groups.door import Request
from ferrule._connect.groups.mesh import Mesh
from ferrule._progress.channel import Channel
from ferrule._protocol.group_messages import Link, pack

_WITNESS_INTERVAL = 0.05


def patience_for(options: Options) -> float:
    """For members that are known to be about to connect."""
    return 3 * options.handshake_timeout


async def link(
    mesh: Mesh,
    witnesses: Mapping[int, Channel],
    absent: Iterable[int] = (),
    patience: float = math.inf,
) -> Mesh:
    """Until each member is connected or given up, which leaves the group broken.

    `witnesses` are older connections to them, which they keep until they have dialed.
    """
    deadline, accepting = time.monotonic() + patience, set()

    def on_request(rank: int, request: Request) -> None:
        if rank < mesh.rank and rank in mesh.unlinked and rank not in accepting:
            accepting.add(rank)
            mesh.jobs.spawn(_accept(mesh, rank, request))
        else:
            request.reject(b"that rank is not awaited")

    try:
        mesh.give_up(absent, "did not confirm the new group")
        mesh.door.expect(mesh.name, on_request)
        for rank in sorted(rank for rank in mesh.unlinked if rank > mesh.rank):
            mesh.jobs.spawn(_dial(mesh, rank))
        while mesh.unlinked and not mesh.fate.closed:
            await mesh.jobs.change(_WITNESS_INTERVAL)
            awaited = (mesh.unlinked - accepting) & witnesses.keys()
            gone = [rank for rank in awaited if rank < mesh.rank and witnesses[rank].closed]
            mesh.give_up(gone, "left before it had connected")
            if time.monotonic() > deadline:
                mesh.give_up(mesh.unlinked, f"did not connect within {patience:g} s")
    except BaseException:
        mesh.shut_down()
        raise
    return mesh


async def _dial(mesh: Mesh, rank: int) -> None:
    hello, options = pack(Link(mesh.name, mesh.rank)), mesh.door.options
    try:
        channel = await opening.dial(
            mesh.reactor, mesh.addresses[rank], None, hello, options, lambda step: None
        )
    except OSError as error:
        mesh.give_up([rank], f"cannot be reached from rank {mesh.rank} ({error})")
    else:
        mesh.add(rank, channel)


async def _accept(mesh: Mesh, rank: int, request: Request) -> None:
    try:
        channel = await request.run_accept(b"")
    except OSError as error:
        mesh.give_up([rank], f"could not connect to rank {mesh.rank} ({error})")
    else:
        mesh.add(rank, channel)
