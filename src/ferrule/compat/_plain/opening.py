"""Starts listening and connecting, from any thread. Only the jobs load rdma-core."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ferrule._base.address import (
    Address,
    AddressLike,
    for_rdma,
    parse_address,
    parse_destination,
    parse_source,
)
from ferrule._base.options import Buffer, check_count
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor, get_reactor
from ferrule._runtime.tasks import Job, Task
from ferrule._transports import rdma
from ferrule._transports.rdma.private_data import Checked, Chooser, check
from ferrule.compat._plain.settings import Settings

if TYPE_CHECKING:
    from ferrule._transports.rdma.plain import PlainConnection


def start_listen(
    address: AddressLike, backlog: int, settings: Settings
) -> "Task[Listener[PlainConnection]]":
    local, backlog = for_rdma(parse_address(address)), check_count("backlog", backlog)
    reactor = get_reactor()
    job: Job[Listener[PlainConnection]] = Job(
        reactor, f"binding {local}", undo=lambda listener: listener.shutdown()
    )
    return job.start(_listen(reactor, local, backlog, settings))


def start_connect(
    address: AddressLike,
    private_data: Buffer | Chooser,
    source: AddressLike | None,
    settings: Settings,
) -> "Task[PlainConnection]":
    target, origin = for_rdma(parse_destination(address)), parse_source(source)
    data = check(private_data, settings.header.room.connect)
    reactor = get_reactor()
    job: Job[PlainConnection] = Job(
        reactor, f"connecting to {target}", undo=lambda connection: connection.abort()
    )
    set_step = functools.partial(setattr, job, "step")
    return job.start(_connect(reactor, target, origin, data, settings, set_step))


async def _listen(
    reactor: Reactor, address: Address, backlog: int, settings: Settings
) -> "Listener[PlainConnection]":
    rdma.require()
    from ferrule.compat._plain import handshake
    from ferrule.compat.libfabric._xrc import listening

    listen = listening.listen if settings.xrc else handshake.listen
    return await listen(reactor, address, backlog, settings)


async def _connect(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: Checked,
    settings: Settings,
    set_step: Callable[[str], None],
) -> "PlainConnection":
    rdma.require()
    from ferrule.compat._plain import handshake
    from ferrule.compat.libfabric._xrc import listening

    connect = listening.connect if settings.xrc else handshake.connect
    return await connect(reactor, address, source, private_data, settings, set_step)
