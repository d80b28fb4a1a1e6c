"""Listening and dialing with any header, in jobs, past the mishaps that another try cures."""

import contextlib
import errno
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import TransportUnavailable
from ferrule._protocol.rdma_headers import Busy, Header
from ferrule._runtime import sockets
from ferrule._runtime.reactor import ClosableT, Reactor
from ferrule._runtime.tasks import sleep
from ferrule._transports.rdma import sockaddr
from ferrule._transports.rdma.endpoints import Endpoint, Passive
from ferrule._transports.rdma.rdmacm import PortSpace

T = TypeVar("T")

# The kernel picks an iWARP port without looking at TCP's, which Soft-iWARP then has to bind.
PORT_TRIES = 16


async def listen(
    reactor: Reactor,
    address: Address,
    header: Header,
    backlog: int,
    *,
    port_space: PortSpace = PortSpace.TCP,
    scheme: str | None = "rdma",
) -> Passive:
    """Set its `on_request` before awaiting anything else. An error keeps its errno."""
    packed = sockaddr.pack((await sockets.resolve(address))[0])
    for _ in range(PORT_TRIES):
        try:
            with closed_on_error(Passive(reactor, header, port_space, scheme)) as passive:
                passive.bind(packed)
                passive.listen(backlog)
                return passive
        except OSError as error:
            if error.errno != errno.EADDRINUSE or address.port:
                raise
    raise TransportUnavailable(
        f"no RDMA device can listen on any port of {address.host}; "
        "use the address of an interface that `rdma link` shows"
    )


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    header: Header,
    connect: Callable[[Endpoint], Awaitable[T]],
    set_step: Callable[[str], None] = lambda step: None,
    *,
    port_space: PortSpace = PortSpace.TCP,
    scheme: str | None = "rdma",
) -> T:
    """Hands `connect` an endpoint that has its route, and closes it if that fails.

    Like TCP, it keeps asking a listener that says its backlog is full.
    """
    clashes, delay = 0, 0.02
    while True:
        try:
            with closed_on_error(Endpoint(reactor, header, port_space, scheme)) as endpoint:
                await endpoint.resolve(address, source, set_step)
                return await connect(endpoint)
        except Busy:
            set_step(f"waiting for room in the backlog of {address}")
            await sleep(delay)
            delay = min(2 * delay, 1.0)
        except OSError as error:
            clashes += 1
            if error.errno != errno.EADDRINUSE or (source and source.port) or clashes > PORT_TRIES:
                raise


@contextlib.contextmanager
def closed_on_error(resource: ClosableT) -> Iterator[ClosableT]:
    """A job that is cancelled counts as an error."""
    try:
        yield resource
    except BaseException:
        resource.close()
        raise
