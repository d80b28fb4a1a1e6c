"""rdma:// addresses, whose handshake goes through the RDMA connection manager."""

from collections.abc import Callable
from typing import TypeVar

from ferrule._base.address import Address
from ferrule._base.options import Options
from ferrule._protocol.rdma_headers import FerruleHeader
from ferrule._protocol.stream import Stream
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor
from ferrule._transports.opening import Opened
from ferrule._transports.rdma import linking, starting
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.invitations import header_for
from ferrule._transports.rdma.listener import RdmaListener
from ferrule._transports.rdma.tuning import Tuning

C = TypeVar("C")


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: bytes,
    options: Options,
    set_step: Callable[[str], None],
) -> Opened:
    async def open_one(endpoint: Endpoint) -> Opened:
        return _opened(endpoint, await linking.connect(endpoint, private_data, options))

    header, tuning = header_for(options), Tuning.of(options)
    return await starting.dial(reactor, address, source, header, open_one, set_step, tuning=tuning)


async def listen(
    reactor: Reactor,
    address: Address,
    backlog: int,
    options: Options,
    finish: Callable[[Opened], C],
    discard: Callable[[C], None],
) -> Listener[C]:
    async def open_one(endpoint: Endpoint, private_data: bytes) -> C:
        stream = await linking.accept(endpoint, private_data, options)
        with starting.closed_on_error(stream):
            return finish(_opened(endpoint, stream))

    header, tuning = header_for(options), Tuning.of(options)
    passive = await starting.listen(reactor, address, header, backlog, tuning=tuning)
    return RdmaListener(passive, backlog, open_one, discard)


def _opened(endpoint: Endpoint, stream: Stream) -> Opened:
    max_message_size, max_buffered = FerruleHeader.limits(endpoint.raw_private_data)
    return Opened(
        stream,
        endpoint.local_address,
        endpoint.peer_address,
        endpoint.private_data,
        max_message_size,
        max_buffered,
        passed_over={},
        peer_features=FerruleHeader.features(endpoint.raw_private_data),
    )
