"""Makes a connection's stream, which dials its rails when it needs them."""

import functools
from collections.abc import Callable

from ferrule._base.options import Options
from ferrule._transports.rdma import pairing, sysfs, verbs
from ferrule._transports.rdma.bundle import Bundle
from ferrule._transports.rdma.dialer import Dialer
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.pairing import AMPLE, FRUGAL, WIDE
from ferrule._transports.rdma.starting import closed_on_error
from ferrule._transports.rdma.stream import SEND_DEPTH


async def connect(
    endpoint: Endpoint,
    private_data: bytes,
    options: Options,
    check_answer: Callable[[bytes], None] = lambda answer: None,
) -> Bundle:
    """From then on, closing the stream closes the endpoint."""
    with closed_on_error(_prepare(endpoint, options, client=True)) as stream:
        await pairing.connect(
            endpoint, stream, private_data, options.handshake_timeout, check_answer
        )
        return stream


async def accept(endpoint: Endpoint, private_data: bytes, options: Options) -> Bundle:
    with closed_on_error(_prepare(endpoint, options, client=False)) as stream:
        await pairing.accept(endpoint, stream, private_data, options.handshake_timeout)
        return stream


def _prepare(endpoint: Endpoint, options: Options, *, client: bool) -> Bundle:
    lease = pairing.lease_for(endpoint)
    # Soft-iWARP hands an unsignalled send of a whole page to TCP uncopied, and completes it.
    # Soft-RoCE's bursts would overrun the network's queues.
    choices = (AMPLE,) if sysfs.is_software(endpoint.device.name) else (WIDE, AMPLE)
    room = lease.domain.lock_limit() // 16 - verbs.registered_bytes()
    dialer = Dialer(endpoint, options, client=client)
    stream = pairing.prepare(
        functools.partial(Bundle, lease.registrar.pins),
        endpoint,
        lease,
        next((choice for choice in choices if choice.memory <= room), FRUGAL),
        send_depth=SEND_DEPTH,
        client=client,
        peer_timeout=options.peer_timeout,
        release=dialer.close,
    )
    dialer.stream, stream.dialer = stream, dialer
    return stream
