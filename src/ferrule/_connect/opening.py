"""Listening and connecting, whichever way the two sides meet. The results are channels.

Each way of meeting is loaded on first need, which keeps `import ferrule` light.
"""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from ferrule._base.address import (
    Address,
    AddressLike,
    parse_address,
    parse_destination,
    parse_source,
)
from ferrule._base.options import (
    MAX_PRIVATE_DATA,
    Buffer,
    OptionArguments,
    Options,
    check_count,
    check_private_data,
    parse_options,
)
from ferrule._progress.channel import Channel
from ferrule._progress.steward import Steward
from ferrule._runtime.listening import Door
from ferrule._runtime.reactor import Reactor, get_reactor, log
from ferrule._runtime.tasks import Job, Task
from ferrule._transports.opening import Opened

if TYPE_CHECKING:
    from ferrule._connect.client import Early

_load = functools.cache(importlib.import_module)
_DIALING = "ferrule._connect.client"
_RDMA = "ferrule._transports.rdma"
_loaded: set[tuple[str, ...]] = set()  # choices of transports, with TCP, that have been dialed


def _new_channel(reactor: Reactor, options: Options, opened: Opened) -> Channel:
    try:
        steward = reactor.service(Steward)
        channel = Channel(opened, options, steward, reactor.call_soon)
    except BaseException:
        opened.link.close()
        raise
    steward.admit(channel)
    return channel


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: bytes,
    options: Options,
    set_step: Callable[[str], None],
    early: "Early | None" = None,
) -> Channel:
    """In a job. `set_step` is told what a timeout should name."""
    arguments = reactor, address, source, private_data, options, set_step
    if address.scheme == "rdma":
        opened = await _load(_RDMA).dial(*arguments)
    else:
        opened = await _load(_DIALING).dial(*arguments, early)
        if "tcp" in options.transports:
            _loaded.add(options.transports)
    return _new_channel(reactor, options, opened)


async def open_door(
    reactor: Reactor, address: Address, backlog: int, options: Options
) -> Door[Channel]:
    """In a job."""
    from ferrule._connect import server

    listen = _load(_RDMA).listen if address.scheme == "rdma" else server.open_tcp_door
    finish = functools.partial(_new_channel, reactor, options)
    reactor.service(Steward)  # now, while there are descriptors to be had
    door: Door[Channel] = await listen(reactor, address, backlog, options, finish, Channel.abort)
    log.debug("listening on %s", door.address)
    return door


def start_connect(
    address: AddressLike, private_data: Buffer, source: AddressLike | None, given: OptionArguments
) -> Task[Channel]:
    target, origin = parse_destination(address), None if source is None else parse_source(source)
    options = parse_options(target, given)
    limit = _load(_RDMA).MAX_CONNECT_DATA if target.scheme == "rdma" else MAX_PRIVATE_DATA
    data = check_private_data(private_data, limit)
    reactor, sock = get_reactor(), None
    job: Job[Channel] | None = None
    try:
        # Only if the hello will follow at once, since a crowded listener drops silent callers.
        if origin is None and options.transports in _loaded and reactor.idle():
            sock = _load("ferrule._runtime.sockets").dial_early(reactor, target)
        early = sock and _load(_DIALING).greet_early(reactor, sock, data, options)
        job = Job(reactor, f"connecting to {target!s}", undo=Channel.abort)
        set_step = functools.partial(setattr, job, "step")
        return job.start(dial(reactor, target, origin, data, options, set_step, early))
    except BaseException:  # whose traceback would keep the socket open
        if job is not None:
            job.abandon()
        if sock is not None:
            reactor.call_soon(sock.close)
        raise


def start_listen(address: AddressLike, backlog: int, given: OptionArguments) -> Task[Door[Channel]]:
    local = parse_address(address)
    options, backlog = parse_options(local, given), check_count("backlog", backlog)
    reactor = get_reactor()
    job: Job[Door[Channel]] = Job(reactor, f"binding {local}", undo=lambda door: door.shutdown())
    return job.start(open_door(reactor, local, backlog, options))
