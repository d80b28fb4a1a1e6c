"""Both ends of a one-shot request, in jobs. Importing this loads rdma-core."""

import contextlib
from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor
from ferrule._transports.rdma import sidr, starting
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.listener import RdmaListener
from ferrule._transports.rdma.private_data import Checked, for_device
from ferrule._transports.rdma.rdmacm import PortSpace
from ferrule._transports.rdma.tuning import Tuning
from ferrule.sidr._protocol import RequestHeader


async def open_listener(reactor: Reactor, address: Address, backlog: int) -> Listener[None]:
    async def accept(request: Endpoint, data: bytes) -> None:
        await request.accept(data, sidr.NO_QUEUE_PAIR)
        request.close()

    passive = await sidr.listen(reactor, address, RequestHeader())
    return RdmaListener(passive, backlog, accept, lambda _: None)


async def request(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    tuning: Tuning,
    data: Checked,
    set_step: Callable[[str], None],
) -> bytes:
    async def ask_once(endpoint: Endpoint) -> bytes:
        with contextlib.closing(endpoint):
            chosen = await for_device(data, endpoint.device.name, RequestHeader.room.connect)
            return await sidr.ask(endpoint, chosen)

    return await starting.dial(
        reactor,
        address,
        source,
        RequestHeader(),
        ask_once,
        set_step,
        port_space=PortSpace.UDP,
        scheme=None,
        tuning=tuning,
    )
