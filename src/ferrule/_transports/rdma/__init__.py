"""The RDMA transport: the only code that is linked to rdma-core, and loads it on first need."""

import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import TransportUnavailable
from ferrule._base.options import Options
from ferrule._protocol.rdma_headers import FerruleHeader
from ferrule._protocol.stream import Stream
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor
from ferrule._transports.opening import HandshakeInfo, Invitation, Opened
from ferrule._transports.rdma import sysfs

C = TypeVar("C")

MAX_CONNECT_DATA = FerruleHeader.room.connect


def obstacle(options: Options) -> str | None:
    return _obstacle(software=options.takes_software_rdma)


def require() -> None:
    """Raises TransportUnavailable unless the rest of this package can be imported and used."""
    if reason := _obstacle(software=True):
        raise TransportUnavailable(f"RDMA is not available: {reason}")


async def invite(handshake: HandshakeInfo) -> Invitation:
    require()
    from ferrule._transports.rdma import upgrade

    return await upgrade.invite(handshake)


async def join(handshake: HandshakeInfo, details: bytes) -> Stream:
    require()
    from ferrule._transports.rdma import upgrade

    return await upgrade.join(handshake, details)


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: bytes,
    options: Options,
    set_step: Callable[[str], None],
) -> Opened:
    require()
    from ferrule._transports.rdma import direct

    return await direct.dial(reactor, address, source, private_data, options, set_step)


async def listen(
    reactor: Reactor,
    address: Address,
    backlog: int,
    options: Options,
    finish: Callable[[Opened], C],
    discard: Callable[[C], None],
) -> Listener[C]:
    require()
    from ferrule._transports.rdma import direct

    return await direct.listen(reactor, address, backlog, options, finish, discard)


def devices() -> list[dict[str, Any]]:
    """Each device's name, whether it is software, its ports, and its abilities if it opens."""
    return [{**sysfs.describe(name), "abilities": _abilities(name)} for name in sysfs.names()]


def _abilities(name: str) -> dict[str, Any]:
    if _missing_libraries():
        return {}
    from ferrule._transports.rdma.verbs import Device

    try:
        device = Device(name)
        _, max_message = device.port(1)
    except OSError:
        return {}
    return {
        "iwarp": device.iwarp,
        "sidr": not device.iwarp,
        "xrc": device.has_xrc,
        "shared_receive_queue": device.max_shared_queues > 0,
        "max_queue_pairs": device.max_queue_pairs,
        "max_read_depth": device.max_initiator_depth,
        "max_transfer": max_message,
    }


def _obstacle(*, software: bool) -> str | None:
    names = sysfs.names()
    if not names:
        reason = (
            "this machine has no RDMA device; without an adapter, make a software one with "
            "`sudo rdma link add rxe0 type rxe netdev eth0`"
        )
        missing = _missing_libraries() if software else None
        return f"{reason}. Also, {missing}" if missing else reason
    if not (names := [name for name in names if not _is_efa(name)]):
        return (
            f"{', '.join(sysfs.names())}: AWS's EFA has no reliable connected queue pairs and no "
            "connection manager; use TCP"
        )
    if not software and all(map(sysfs.is_software, names)):
        return sysfs.software_passed_over(", ".join(names))
    if not os.path.exists("/dev/infiniband/rdma_cm"):
        return (
            "/dev/infiniband/rdma_cm is absent; run `sudo modprobe rdma_ucm`, "
            "or pass /dev/infiniband into the container"
        )
    return _missing_libraries()


def _is_efa(name: str) -> bool:
    return os.path.basename(os.path.realpath(f"{sysfs.DEVICES}/{name}/device/driver")) == "efa"


def _missing_libraries() -> str | None:
    try:
        importlib.import_module(f"{__name__}.cm")
    except ModuleNotFoundError:
        return (
            "ferrule was built without RDMA; install librdmacm-dev, libibverbs-dev and "
            "ibverbs-providers (on Fedora, rdma-core-devel), then build ferrule again"
        )
    except ImportError as error:
        return (
            f"rdma-core cannot be loaded ({error}); install librdmacm1, libibverbs1 and "
            "ibverbs-providers (on Fedora, librdmacm and libibverbs)"
        )
    return None
