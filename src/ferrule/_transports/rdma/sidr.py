"""Service-id requests: private data out and back, on an id that has no queue pair."""

import contextlib

from ferrule._base.address import Address
from ferrule._base.errors import TransportUnavailable
from ferrule._protocol.rdma_headers import Header
from ferrule._runtime.reactor import Reactor
from ferrule._transports.rdma import cm, starting, sysfs
from ferrule._transports.rdma.endpoints import Endpoint, Passive
from ferrule._transports.rdma.rdmacm import PortSpace

_KERNEL_BACKLOG = 65535  # all that it gives, since requests come in bursts
NO_QUEUE_PAIR = cm.Parameters()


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


def reply(request: Endpoint, data: bytes, parameters: cm.Parameters = NO_QUEUE_PAIR) -> None:
    """Accepts with these very bytes, and closes. One that fails is like one that is lost."""
    with contextlib.closing(request), contextlib.suppress(OSError):
        request.id.accept(data, parameters)


async def ask(endpoint: Endpoint, data: bytes) -> bytes:
    if endpoint.device.iwarp:
        raise _no_sidr(endpoint.device.name)
    return await endpoint.connect(data, NO_QUEUE_PAIR)


def _no_sidr(names: str) -> TransportUnavailable:
    return TransportUnavailable(
        f"{names}: iWARP has no service-id requests (SIDR); "
        "use an InfiniBand or RoCE device, or a connection"
    )
