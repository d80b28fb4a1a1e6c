"""Makes a stream out of an endpoint: the queue pair, the slots, and the hellos."""

import mmap
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ferrule._base.errors import PeerLost
from ferrule._base.operation import Operation
from ferrule._runtime.reactor import READABLE
from ferrule._runtime.tasks import Pause
from ferrule._transports.rdma import cm, sysfs, verbs
from ferrule._transports.rdma.domains import Domains, Lease
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.stream import RdmaStream

S = TypeVar("S", bound=RdmaStream)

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


WIDE = Slots(32, 20, (32 << 10) + 64)  # a message of 32 KiB fits with its headers
AMPLE = Slots(32, 16, 4096)
FRUGAL = Slots(12, 8, 1024)  # about 400 connections fit in the usual limit of 8 MiB


def lease_for(endpoint: Endpoint) -> Lease:
    return endpoint.hold(endpoint.reactor.service(Domains).lease(endpoint.device))


def prepare(
    make: Callable[..., S],
    endpoint: Endpoint,
    lease: Lease,
    slots: Slots,
    *,
    scratch: int = 0,
    send_depth: int,
    client: bool,
    peer_timeout: float,
    release: Callable[[], object],
) -> S:
    access = verbs.LOCAL_WRITE
    if lease.blank_page is None:  # probes read the slots, which hold nothing that is not the peer's
        access |= verbs.REMOTE_READ
    if endpoint.device.iwarp:
        access |= verbs.REMOTE_WRITE
    pages = mmap.mmap(-1, slots.memory + scratch)
    memory = endpoint.hold(verbs.Memory(lease.domain, pages, access))
    pair = endpoint.attach(endpoint.hold(verbs.QueuePair(lease.domain, send_depth, slots.receive)))
    return make(
        pair,
        memory,
        lease.blank_page or memory,
        endpoint.reactor.deferred(release),
        client=client,
        slots=slots,
        peer_timeout=peer_timeout,
    )


async def connect(
    endpoint: Endpoint,
    stream: RdmaStream,
    private_data: bytes,
    timeout: float,
    check_answer: Callable[[bytes], None],
) -> None:
    check_answer(await endpoint.connect(private_data, PARAMETERS))
    endpoint.confirm()
    # Soft-iWARP overlooks bytes that reach a server in the middle of its accept, until more come.
    nudging = endpoint.device.iwarp and sysfs.is_software(endpoint.device.name)
    await _exchange_hellos(endpoint, stream, timeout, nudging=nudging)


async def accept(
    endpoint: Endpoint, stream: RdmaStream, private_data: bytes, timeout: float
) -> None:
    await endpoint.accept(private_data, PARAMETERS, timeout)
    await _exchange_hellos(endpoint, stream, timeout)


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
