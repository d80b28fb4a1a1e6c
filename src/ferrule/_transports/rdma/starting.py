"""Listening and dialing with any header, in jobs, past the mishaps that another try cures."""

import contextlib
import errno
import functools
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import TransportUnavailable
from ferrule._protocol.rdma_headers import Busy, Header
from ferrule._runtime.reactor import ClosableT, Reactor, log
from ferrule._runtime.resolving import is_loopback, resolve
from ferrule._runtime.routes import ATTEMPT_DELAY, Route, routes_to
from ferrule._runtime.sockets import NOT_OF_THIS_HOST
from ferrule._runtime.tasks import sleep
from ferrule._transports.rdma import sockaddr
from ferrule._transports.rdma.endpoints import Endpoint, Passive
from ferrule._transports.rdma.rdmacm import Cause, PortSpace
from ferrule._transports.rdma.tuning import DEFAULT_TUNING, Tuning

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
    tuning: Tuning = DEFAULT_TUNING,
) -> Passive:
    """Listens at each address of the name that has a device. An error keeps its errno.

    Set its `on_request` before awaiting anything else.
    """
    numerics = sorted(await resolve(address), key=is_loopback)

    def listen_at(local: Address) -> Passive:
        passive = Passive(reactor, header, port_space, scheme, tuning=tuning)
        with closed_on_error(passive):
            passive.bind(sockaddr.pack(local))
            passive.listen(backlog)
            return passive

    for _ in range(PORT_TRIES):
        try:
            return _listen_at_all(numerics, listen_at)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or address.port:
                raise
    raise TransportUnavailable(
        f"no RDMA device can listen on any port of {address.host}; "
        "use the address of an interface that `rdma link` shows"
    )


def _listen_at_all(numerics: list[Address], listen_at: Callable[[Address], Passive]) -> Passive:
    first: Passive | None = None
    with contextlib.ExitStack() as on_error:
        for numeric in numerics:
            try:
                if first is None:
                    first = listen_at(numeric)
                    on_error.callback(first.close)
                elif not is_loopback(numeric):  # to the kernel that means every address
                    first.include(listen_at(Address(numeric.host, first.local_address.port)))
            except OSError as error:
                elsewhere = (
                    isinstance(error, TransportUnavailable) or error.errno in NOT_OF_THIS_HOST
                )
                if not elsewhere or (first is None and numeric is numerics[-1]):
                    raise
                log.info("not listening on %s: %s", numeric, error)
        on_error.pop_all()
    assert first is not None
    return first


async def reach(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    new_endpoint: Callable[[], Endpoint],
    use: Callable[[Endpoint], Awaitable[T]],
    set_step: Callable[[str], None] = lambda step: None,
) -> T:
    """Hands `use` an endpoint that has its route, and closes it if that fails.

    The name's addresses race only to find a route. Requests go one at a time, since two could
    both reach the application.
    """

    async def find(route: Route) -> Endpoint:
        with closed_on_error(new_endpoint()) as endpoint:
            await endpoint.resolve(route.target, route.source, routes.set_step)
            return endpoint

    set_step(f"resolving {address.host}")
    routes = await routes_to(reactor, address, source, set_step)
    delay = math.inf if source and source.port else ATTEMPT_DELAY  # ids cannot share a port
    while True:
        route, endpoint = await routes.race(find, Endpoint.close, delay)
        try:
            with closed_on_error(endpoint):
                return await use(endpoint)
        except OSError as error:
            # A service-id request with no answer may have been served all the same.
            machine = endpoint.machine
            silent = machine.cause is Cause.UNREACHABLE and machine.port_space is PortSpace.TCP
            if not silent and type(error) is not ConnectionRefusedError:
                raise
            routes.record(route, error)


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
    tuning: Tuning = DEFAULT_TUNING,
) -> T:
    """As `reach`, but like TCP it keeps asking a listener that says its backlog is full."""
    new_endpoint = functools.partial(Endpoint, reactor, header, port_space, scheme, tuning=tuning)
    clashes, delay = 0, 0.02
    while True:
        try:
            return await reach(reactor, address, source, new_endpoint, connect, set_step)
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
