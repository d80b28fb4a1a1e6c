"""Service-id requests: private data out and back, on an id that has no queue pair."""

import contextlib
from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._base.errors import TransportUnavailable
from ferrule._protocol.rdma_headers import Header
from ferrule._protocol.rdmacm import PortSpace
from ferrule._protocol.sidr import RequestHeader
from ferrule._runtime.listening import Door
from ferrule._runtime.reactor import Reactor
from ferrule._transports.rdma import cm, starting, sysfs
from ferrule._transports.rdma.doors import RdmaDoor
from ferrule._transports.rdma.endpoints import Endpoint, Passive

# The kernel's counts events that are still unread, and cannot tell the client to ask again.
_KERNEL_BACKLOG = 65535
_NO_QUEUE_PAIR = cm.Parameters()


def require(devices: list[str] | None = None) -> None:
    """Raises TransportUnavailable unless one of these devices, or of all, has SIDR."""
    names = devices or sysfs.names()
    if all(map(sysfs.is_iwarp, names)):
        raise _no_sidr(", ".join(names))


async def listen(reactor: Reactor, address: Address, header: Header) -> Passive:
    require()
    passive = await starting.listen(
        reactor, address, header, _KERNEL_BACKLOG, port_space=PortSpace.UDP, scheme=None
    )
    with starting.closed_on_error(passive):
        if passive.device_name:
            require([passive.device_name])
    return passive


async def open_door(reactor: Reactor, address: Address, backlog: int) -> Door[None]:
    async def accept(request: Endpoint, data: bytes) -> None:
        await request.accept(data, _NO_QUEUE_PAIR)
        request.close()

    passive = await listen(reactor, address, RequestHeader())
    return RdmaDoor(passive, backlog, accept, lambda _: None)


async def request(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    data: bytes,
    set_step: Callable[[str], None],
) -> bytes:
    async def ask_once(endpoint: Endpoint) -> bytes:
        with contextlib.closing(endpoint):
            return await ask(endpoint, data)

    return await starting.dial(
        reactor,
        address,
        source,
        RequestHeader(),
        ask_once,
        set_step,
        port_space=PortSpace.UDP,
        scheme=None,
    )


def reply(request: Endpoint, data: bytes, parameters: cm.Parameters = _NO_QUEUE_PAIR) -> None:
    """Accepts with these very bytes, and closes. One that fails is like one that is lost."""
    with contextlib.closing(request), contextlib.suppress(OSError):
        request.id.accept(data, parameters)


async def ask(endpoint: Endpoint, data: bytes) -> bytes:
    if endpoint.device.iwarp:
        raise _no_sidr(endpoint.device.name)
    return await endpoint.connect(data, _NO_QUEUE_PAIR)


def _no_sidr(names: str) -> TransportUnavailable:
    return TransportUnavailable(
        f"{names}: iWARP has no service-id requests (SIDR); "
        "use an InfiniBand or RoCE device, or a connection"
    )
