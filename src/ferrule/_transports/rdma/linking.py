"""Makes a stream out of an endpoint: the queue pair, the slots, and the hellos."""

import mmap
import time
from collections.abc import Callable
from typing import NamedTuple

from ferrule._base.errors import PeerLost
from ferrule._base.operation import Operation
from ferrule._base.options import Options
from ferrule._protocol.rdma_headers import FerruleHeader
from ferrule._runtime.reactor import READABLE
from ferrule._runtime.tasks import Pause
from ferrule._transports.rdma import cm, sysfs, verbs
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.memory import SEND_DEPTH, attach
from ferrule._transports.rdma.stream import RdmaStream

PARAMETERS = cm.Parameters(
    responder_resources=16, initiator_depth=16, flow_control=1, retry_count=7, rnr_retry_count=7
)
_NUDGE_INTERVAL = 0.25


class Slots(NamedTuple):
    receive: int
    send: int
    size: int

    @property
    def memory(self) -> int:
        return (self.receive + self.send) * self.size


WIDE = Slots(32, 16, 32 << 10)
AMPLE = Slots(32, 16, 4096)
FRUGAL = Slots(16, 8, 1024)  # about 300 connections fit in the usual limit of 8 MiB


class Pace(NamedTuple):
    piece_size: int  # for each completion
    read_size: int


ON_ADAPTER = Pace(4 << 20, 4 << 20)
# Soft-RoCE starts a read when at most 128 packets are due, and answers it in one burst, which can
# overrun the network's queues. So reads are short, and many are posted together to spare wake-ups.
IN_SOFTWARE = Pace(512 << 10, 64 << 10)


def header_for(options: Options) -> FerruleHeader:
    return FerruleHeader(options.max_message_size, options.max_buffered)


async def connect(
    endpoint: Endpoint,
    private_data: bytes,
    options: Options,
    check_answer: Callable[[bytes], None] = lambda answer: None,
) -> RdmaStream:
    """From then on, closing the stream closes the endpoint."""
    stream = _prepare(endpoint, options, client=True)
    check_answer(await endpoint.connect(private_data, PARAMETERS))
    endpoint.confirm()
    # Soft-iWARP overlooks bytes that reach a server in the middle of its accept, until more come.
    nudging = endpoint.device.iwarp and sysfs.is_software(endpoint.device.name)
    await _exchange_hellos(endpoint, stream, options.handshake_timeout, nudging=nudging)
    return stream


async def accept(endpoint: Endpoint, private_data: bytes, options: Options) -> RdmaStream:
    stream = _prepare(endpoint, options, client=False)
    await endpoint.accept(private_data, PARAMETERS, options.handshake_timeout)
    await _exchange_hellos(endpoint, stream, options.handshake_timeout)
    return stream


def _prepare(endpoint: Endpoint, options: Options, *, client: bool) -> RdmaStream:
    limit = verbs.locked_memory_limit()
    software = sysfs.is_software(endpoint.device.name)
    # Soft-iWARP hands an unsignalled send of a whole page to TCP uncopied, and completes it.
    # Soft-RoCE's bursts would overrun the network's queues.
    choices = (AMPLE,) if software else (WIDE, AMPLE)
    room = limit // 16 - verbs.registered_bytes()
    slots = next((choice for choice in choices if choice.memory <= room), FRUGAL)
    domain = endpoint.hold(verbs.Domain(endpoint.device))
    # Probes read these slots, which hold nothing that the peer has not sent or been sent.
    access = verbs.LOCAL_WRITE | verbs.REMOTE_READ
    if endpoint.device.iwarp:
        access |= verbs.REMOTE_WRITE
    memory = endpoint.hold(verbs.Memory(domain, mmap.mmap(-1, slots.memory), access))
    pair = endpoint.attach(endpoint.hold(verbs.QueuePair(domain, SEND_DEPTH, slots.receive)))
    pace = IN_SOFTWARE if software else ON_ADAPTER
    stream = RdmaStream(
        pair,
        memory,
        endpoint.reactor.deferred(endpoint.close),
        client=client,
        software=software,
        slots=slots.receive,
        slot_size=slots.size,
        peer_timeout=options.peer_timeout,
    )
    attach(stream, min(pace.piece_size, endpoint.max_transfer), pace.read_size)
    return stream


async def _exchange_hellos(
    endpoint: Endpoint, stream: RdmaStream, timeout: float, *, nudging: bool = False
) -> None:
    ended: Operation[None] = Operation()

    def on_end() -> None:
        assert endpoint.machine.cause is not None
        stream.end(endpoint.machine.cause.value)
        ended.succeed(None)

    endpoint.when_ended(on_end)
    deadline = time.monotonic() + timeout
    stream.begin()
    nudge_at = time.monotonic() + _NUDGE_INTERVAL
    while stream.await_hello():
        if (left := deadline - time.monotonic()) <= 0:
            raise PeerLost(f"{endpoint.peer_address} sent no hello within {timeout:g} s")
        if nudging and time.monotonic() >= nudge_at:
            stream.nudge()
            nudge_at = time.monotonic() + _NUDGE_INTERVAL
        await Pause(stream.fd, READABLE, ended, min(left, _NUDGE_INTERVAL))
    if not stream.ready:
        raise PeerLost(f"lost {endpoint.peer_address} before its hello: {stream.ended}")
