"""Connects and accepts with one reliable connected queue pair, in jobs."""

import contextlib
from collections.abc import Callable, Iterator

from ferrule._base.address import Address
from ferrule._base.errors import TransportUnavailable
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor
from ferrule._transports.rdma import cm, starting
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.listener import RdmaListener
from ferrule._transports.rdma.plain import PlainConnection
from ferrule._transports.rdma.private_data import Checked, for_device
from ferrule._transports.rdma.receives import Receives, SharedReceives
from ferrule.compat._plain.settings import Settings


async def listen(
    reactor: Reactor, address: Address, backlog: int, settings: Settings
) -> Listener[PlainConnection]:
    async def accept(endpoint: Endpoint, private_data: bytes) -> PlainConnection:
        with prepared(endpoint, settings) as connection:
            await endpoint.accept(private_data, parameters(settings), settings.handshake_timeout)
        return connection.start()

    passive = await starting.listen(
        reactor, address, settings.header, backlog, scheme=None, tuning=settings.tuning
    )
    return RdmaListener(passive, backlog, accept, PlainConnection.abort)


async def connect(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: Checked,
    settings: Settings,
    set_step: Callable[[str], None],
) -> PlainConnection:
    async def ask(endpoint: Endpoint) -> PlainConnection:
        data = await for_device(private_data, endpoint.device.name, header.room.connect)
        with prepared(endpoint, settings) as connection:
            await endpoint.connect(data, parameters(settings))
            endpoint.confirm()
        return connection.start()

    header = settings.header
    return await starting.dial(
        reactor, address, source, header, ask, set_step, scheme=None, tuning=settings.tuning
    )


@contextlib.contextmanager
def prepared(endpoint: Endpoint, settings: Settings) -> Iterator[PlainConnection]:
    """The peer can fill shared receives before the handshake fails. Aborting posts them again."""
    shape = endpoint.device, settings.receive_depth, settings.max_message_size
    if settings.qp_num is not None:
        if endpoint.device.iwarp:
            raise TransportUnavailable(f"{endpoint.device.name} is iWARP, which takes no qp_num")
        receives = None
    elif settings.shared_receive_queue:
        receives = endpoint.reactor.service(SharedReceives).join(*shape)
    else:
        receives = Receives(*shape, shared=False)
    connection = PlainConnection(endpoint, receives, settings.max_buffered)
    try:
        yield connection
    except BaseException:
        connection.abort()
        raise


def parameters(settings: Settings) -> cm.Parameters:
    return cm.Parameters(
        settings.responder_resources,
        settings.initiator_depth,
        int(settings.flow_control),
        settings.retry_count,
        settings.rnr_retry_count,
        int(settings.shared_receive_queue),
        settings.qp_num or 0,
    )
