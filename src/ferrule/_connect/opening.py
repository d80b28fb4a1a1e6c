"""Listening and connecting, over TCP or the RDMA connection manager. The results are channels.

Each handshake is loaded on first need, which keeps `import ferrule` light.
"""

import functools
import importlib
from collections.abc import Awaitable, Callable

from ferrule._base.address import (
    Address,
    AddressLike,
    parse_address,
    parse_destination,
    parse_source,
)
from ferrule._base.errors import Rejected
from ferrule._base.options import (
    MAX_PRIVATE_DATA,
    Buffer,
    OptionArguments,
    Options,
    check_count,
    check_private_data,
    parse_options,
)
from ferrule._connect import health
from ferrule._progress.channel import Channel
from ferrule._progress.service import Channels
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor, get_reactor, log
from ferrule._runtime.tasks import Job, Task, sleep
from ferrule._transports.opening import Opened

_load = functools.cache(importlib.import_module)
_DIALING = "ferrule._connect.client"
_RDMA = "ferrule._transports.rdma"
_FIRST_RETRY, _LONGEST_RETRY = 0.01, 0.25


def _new_channel(reactor: Reactor, options: Options, opened: Opened) -> Channel:
    try:
        channels = reactor.service(Channels)
        channel = Channel(opened, options, reactor)
    except BaseException:
        opened.stream.close()
        raise
    channels.admit(channel)
    return channel


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: bytes,
    options: Options,
    set_step: Callable[[str], None],
) -> Channel:
    """In a job. `set_step` is told what a timeout should name."""
    connect = _load(_RDMA if address.scheme == "rdma" else _DIALING).dial
    opened = await connect(reactor, address, source, private_data, options, set_step)
    return _new_channel(reactor, options, opened)


async def open_listener(
    reactor: Reactor, address: Address, backlog: int, options: Options
) -> Listener[Channel]:
    """In a job."""
    from ferrule._connect import server

    listen = _load(_RDMA).listen if address.scheme == "rdma" else server.open_tcp_listener
    finish = functools.partial(_new_channel, reactor, options)
    reactor.service(Channels)  # now, while there are descriptors to be had
    listener: Listener[Channel] = await listen(
        reactor, address, backlog, options, finish, Channel.abort
    )
    listener.answer_itself = functools.partial(health.answer, options.ping_reply)
    log.debug("listening on %s", listener.address)
    return listener


async def once_listening(
    attempt: Callable[[], Awaitable[Channel]], address: Address, set_step: Callable[[str], None]
) -> Channel:
    delay = _FIRST_RETRY
    while True:
        try:
            return await attempt()
        except ConnectionRefusedError as error:
            if isinstance(error, Rejected):
                raise
        set_step(f"waiting for {address}, where nobody is listening")
        await sleep(delay)
        delay = min(2 * delay, _LONGEST_RETRY)


def start_connect(
    address: AddressLike,
    private_data: Buffer,
    source: AddressLike | None,
    given: OptionArguments,
    wait: bool = False,
) -> Task[Channel]:
    target, origin = parse_destination(address), parse_source(source)
    options = parse_options(target, given, dials=True)
    limit = _load(_RDMA).MAX_CONNECT_DATA if target.scheme == "rdma" else MAX_PRIVATE_DATA
    data = check_private_data(private_data, limit)
    reactor = get_reactor()
    job: Job[Channel] = Job(reactor, f"connecting to {target}", undo=Channel.abort)
    set_step = functools.partial(setattr, job, "step")
    attempt = functools.partial(dial, reactor, target, origin, data, options, set_step)
    try:
        return job.start(once_listening(attempt, target, set_step) if wait else attempt())
    except BaseException:  # Ctrl-C, which leaves nobody to wait for the job
        job.abandon()
        raise


def start_listen(
    address: AddressLike, backlog: int, given: OptionArguments
) -> Task[Listener[Channel]]:
    local = parse_address(address)
    options, backlog = parse_options(local, given, listens=True), check_count("backlog", backlog)
    reactor = get_reactor()
    job: Job[Listener[Channel]] = Job(
        reactor, f"binding {local}", undo=lambda listener: listener.shutdown()
    )
    return job.start(open_listener(reactor, local, backlog, options))
