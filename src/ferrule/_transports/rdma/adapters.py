"""This host's addresses that have an RDMA device, and which of them suits one of the peer."""

import contextlib
import ipaddress
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from ferrule._base.address import Address
from ferrule._protocol.rdma_headers import Header
from ferrule._runtime.reactor import Reactor
from ferrule._transports.rdma import interfaces, sockaddr, sysfs
from ferrule._transports.rdma.endpoints import Passive

_LIFETIME = 2.0  # of a listing


class Adapter(NamedTuple):
    host: str
    device: str


class Adapters:
    """Get it with `reactor.service(Adapters)`, on the service thread."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._listed: list[Adapter] = []
        self._listed_at = -_LIFETIME

    def usable(self, *, software: bool) -> list[Adapter]:
        """The best first. A device appears once for each of its addresses."""
        if time.monotonic() - self._listed_at >= _LIFETIME:
            self._listed, self._listed_at = self._ranked(), time.monotonic()
        return [each for each in self._listed if software or not sysfs.is_software(each.device)]

    def device_at(self, host: str) -> str | None:
        """Only the connection manager knows this for InfiniBand, RoCE and iWARP alike."""
        with contextlib.closing(Passive(self._reactor, Header())) as trial:
            with contextlib.suppress(OSError):
                trial.bind(sockaddr.pack(Address(host, 0)))
            return trial.device_name

    def _ranked(self) -> list[Adapter]:
        hosts = [sockaddr.unpack(raw, None).host for raw in interfaces.sockaddrs()]
        found = [
            Adapter(host, device)
            for host in hosts
            if is_dialable(host) and (device := self.device_at(host))
        ]
        # The processes of one host begin at different adapters.
        devices = sorted({each.device for each in found})
        turn = {name: (place + os.getpid()) % len(devices) for place, name in enumerate(devices)}
        return sorted(
            found,
            key=lambda each: (not sysfs.is_near(each.device), ":" in each.host, turn[each.device]),
        )


def is_dialable(host: str) -> bool:
    """Whether it can mean the same interface to another host."""
    ip = ipaddress.ip_address(host)
    scoped = ip.version == 6 and ip.is_link_local
    return not (ip.is_loopback or ip.is_unspecified or ip.is_multicast or scoped)


def one_for_each_device(adapters: Iterable[Adapter]) -> list[Adapter]:
    by_device: dict[str, Adapter] = {}
    for adapter in adapters:
        by_device.setdefault(adapter.device, adapter)
    return list(by_device.values())


def likeness(one: str, other: str) -> int:
    """The bits at the front that two addresses share, or -1 if their families differ."""
    ours, theirs = ipaddress.ip_address(one), ipaddress.ip_address(other)
    if ours.version != theirs.version:
        return -1
    return ours.max_prefixlen - (int(ours) ^ int(theirs)).bit_length()


def source_for(host: str, adapters: Iterable[Adapter]) -> Adapter | None:
    """The one that is likeliest to be on the same network."""
    usable = [each for each in adapters if likeness(each.host, host) >= 0]
    return max(usable, key=lambda each: likeness(each.host, host), default=None)
