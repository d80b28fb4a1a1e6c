"""Moves the two ends of a TCP handshake to RDMA.

The server names its adapters' addresses, since hosts often meet on a network that has none.
"""

import time
from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._base.errors import ProtocolError, TransportUnavailable
from ferrule._protocol.stream import Stream
from ferrule._runtime.reactor import Reactor
from ferrule._transports.opening import HandshakeInfo
from ferrule._transports.rdma import linking, sysfs
from ferrule._transports.rdma.adapters import (
    Adapter,
    Adapters,
    likeness,
    one_for_each_device,
    source_for,
)
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.invitations import PLACE_SIZE, Invitation, Place, follow
from ferrule._transports.rdma.starting import closed_on_error

MAX_PLACES = 8
SLOW_FAILURE = 1.0
FAILURE_MEMORY = 60.0
_MAX_REMEMBERED = 4096


class Failures:
    """Hosts to which RDMA was slow to fail, as behind a filter. Each connect would wait anew."""

    def __init__(self, reactor: Reactor) -> None:
        self._hosts: dict[str, tuple[float, str]] = {}

    def check(self, host: str) -> None:
        when, reason = self._hosts.get(host, (-FAILURE_MEMORY, ""))
        if (age := time.monotonic() - when) < FAILURE_MEMORY:
            raise TransportUnavailable(f"it failed {age:.0f} s ago ({reason})")

    def note(self, host: str, reason: str) -> None:
        self._hosts.pop(host, None)
        self._hosts[host] = time.monotonic(), reason
        if len(self._hosts) > _MAX_REMEMBERED:
            del self._hosts[next(iter(self._hosts))]


async def invite(handshake: HandshakeInfo) -> Invitation[Stream]:
    options, met_at = handshake.options, handshake.local_address.host

    async def accept(request: Endpoint) -> Stream:
        return await linking.accept(request, handshake.server_token, options)

    invitation = Invitation(handshake.reactor, options, handshake.client_token, accept, _close)
    with closed_on_error(invitation):
        adapters = one_for_each_device(_adapters(handshake))[:MAX_PLACES]
        for adapter in adapters:
            try:
                await invitation.listen(adapter.host, known=adapter.host == met_at)
            except OSError:
                if not invitation.details and adapter is adapters[-1]:
                    raise
        return invitation


async def join(handshake: HandshakeInfo, details: bytes) -> Stream:
    options, peer = handshake.options, handshake.peer_address.host
    failures = handshake.reactor.service(Failures)
    if options.transports[-1] != "rdma":
        failures.check(peer)

    async def connect(endpoint: Endpoint, check_token: Callable[[bytes], None]) -> Stream:
        return await linking.connect(endpoint, handshake.client_token, options, check_token)

    began, reasons = time.monotonic(), []
    try:
        for there, source in _routes(handshake, details):
            try:
                return await follow(
                    handshake.reactor, options, there, source, handshake.server_token, connect
                )
            except OSError as error:
                reasons.append(str(error))
        raise TransportUnavailable(
            "; ".join(reasons) or "its adapters and ours have addresses of different families"
        )
    except (OSError, GeneratorExit):  # the second when it is given up on
        if time.monotonic() - began > SLOW_FAILURE:
            failures.note(peer, reasons[0] if reasons else "it got no answer")
        raise


def _adapters(handshake: HandshakeInfo) -> list[Adapter]:
    """The one on which the two ends met comes first."""
    service, software = handshake.reactor.service(Adapters), handshake.options.takes_software_rdma
    adapters, met_at = service.usable(software=software), handshake.local_address.host
    device = service.device_at(met_at)
    if device and (software or not sysfs.is_software(device)):
        return [Adapter(met_at, device), *adapters]
    if adapters:
        return adapters
    if device:
        raise TransportUnavailable(sysfs.software_passed_over(device))
    raise TransportUnavailable(
        "no RDMA device is on a running interface that has an IP address; on InfiniBand that "
        "takes IPoIB"
    )


def _routes(handshake: HandshakeInfo, details: bytes) -> list[tuple[Address, str]]:
    """Each place with the source to dial it from, the likeliest first."""
    if not 0 < len(details) <= MAX_PLACES * PLACE_SIZE:
        raise ProtocolError(f"it sent an RDMA invitation of {len(details)} bytes")
    adapters, met_at = _adapters(handshake), handshake.local_address.host
    routes = []
    for start in range(0, len(details), PLACE_SIZE):
        place = Place.unpack(details[start : start + PLACE_SIZE])
        there = Address(place.host or handshake.peer_address.host, place.port)
        if place.host is None and adapters[0].host == met_at:
            routes.append((1 << 8, there, met_at))
        elif source := source_for(there.host, adapters):
            # Whole bytes, so that among equals the server's order stands.
            routes.append((likeness(source.host, there.host) // 8, there, source.host))
    return [(there, source) for _, there, source in sorted(routes, key=lambda route: -route[0])]


def _close(stream: Stream) -> None:
    stream.close()
