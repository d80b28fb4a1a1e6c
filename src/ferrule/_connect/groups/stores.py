"""Finding rank 0 by way of a store. Its calls may block, so each has a thread."""

import contextlib
import fcntl
import socket
import struct
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import AuthenticationError, TransportUnavailable
from ferrule._base.operation import Operation
from ferrule._connect.encryption import place
from ferrule._connect.groups.talking import address_in
from ferrule._progress.channel import Channel
from ferrule._protocol.group_messages import Meeting, pack, parse
from ferrule._runtime.reactor import Reactor
from ferrule._runtime.tasks import Job, outcome, sleep

T = TypeVar("T")

KEY = "ferrule/group"
EVERYWHERE = Address("0.0.0.0", 0)
_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR
_FIRST_RETRY, _LONGEST_RETRY = 0.002, 0.1
_RIVAL_INTERVAL = 0.25
_DIAL_TIME = 3.0  # for each of several addresses


def in_thread(function: Callable[[], T], operation: Operation[T]) -> Operation[T]:
    def run() -> None:
        try:
            operation.succeed(function())
        except Exception as error:
            operation.fail(error)

    threading.Thread(target=run, name="ferrule-group", daemon=True).start()
    return operation


def _own_hosts() -> list[str]:
    hosts = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                found = fcntl.ioctl(sock, _GET_INTERFACE_ADDRESS, struct.pack("40s", name.encode()))
                hosts.append(socket.inet_ntoa(found[20:24]))
    return [host for host in hosts if not host.startswith("127.")]


async def publish(store: Any, address: Address, token: str) -> None:
    hosts = ["127.0.0.1", *_own_hosts()] if address.host == EVERYWHERE.host else [address.host] * 2
    addresses = [str(Address(host, address.port, address.scheme)) for host in hosts]
    value = pack(Meeting(place().hex(), addresses, token))
    await outcome(in_thread(lambda: store.set(KEY, value), Operation()))


def _read(store: Any) -> Any:
    """PyTorch's stores have `check`, and their `get` would outlast our timeout."""
    if hasattr(store, "check") and not store.check([KEY]):
        return None
    try:
        return store.get(KEY)
    except KeyError:
        return None


async def _fetch(store: Any) -> Meeting | None:
    value = await outcome(in_thread(lambda: _read(store), Operation()))
    return parse(bytes(value), Meeting) if value else None


async def wait_for_rival(store: Any, token: str) -> None:
    """Until another rank 0 has written to the store."""
    while True:
        await sleep(_RIVAL_INTERVAL)
        if (meeting := await _fetch(store)) and meeting.token != token:
            return


async def find(
    reactor: Reactor,
    store: Any,
    dial: Callable[[Address, str], Coroutine[Any, None, Channel]],
    set_step: Callable[[str], None],
) -> Channel:
    """The store may still hold the address of an earlier group, so it is read for each try.

    `set_step` is told why rank 0 has not been found.
    """
    delay = _FIRST_RETRY
    set_step("the store does not have its address")
    while True:
        if meeting := await _fetch(store):
            near = meeting.place == place().hex()
            addresses = meeting.addresses[:1] if near else meeting.addresses[1:]
            set_step("its host has no IPv4 address; give it `host`")
            for address in map(address_in, addresses):
                job: Job[Channel] = Job(reactor, f"connecting to {address}", undo=Channel.abort)
                try:
                    job.start_now(dial(address, meeting.token))
                    return await outcome(job, _DIAL_TIME if addresses[1:] else None)
                except (AuthenticationError, TransportUnavailable):
                    raise
                except OSError as error:
                    set_step(str(error))
        await sleep(delay)
        delay = min(2 * delay, _LONGEST_RETRY)
