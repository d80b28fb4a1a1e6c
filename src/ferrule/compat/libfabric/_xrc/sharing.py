"""What connections share: the host's XRC domain, and a sending queue pair to each other host."""

import contextlib
import mmap
import os
from collections import deque
from typing import NamedTuple, Protocol

from ferrule._base.errors import PeerLost, TransportUnavailable
from ferrule._base.operation import Operation
from ferrule._runtime.reactor import READABLE, Reactor, log
from ferrule._runtime.tasks import Pause
from ferrule._transports.rdma import verbs, xrc
from ferrule._transports.rdma.endpoints import Endpoint

# libfabric's, since its peers expect one domain for all the processes of a host.
DOMAIN_VARIABLE, DOMAIN_FILE = "FI_VERBS_XRCD_FILENAME", "/tmp/verbs_xrcd"
# A pair is connected only when some application accepts, which may first need this connection.
SHARING_PATIENCE = 2.0
_DEPTH = 64
_SLOT_SIZE = 1024
_LARGE_IN_FLIGHT = 4  # each is registered, so this bounds the locked memory


def require(*devices: verbs.Device) -> None:
    if not any(map(xrc.supports, devices)):
        names = ", ".join(device.name for device in devices)
        raise TransportUnavailable(
            f"{names} cannot make XRC queue pairs; use an adapter that can, or leave xrc off"
        )


def open_domain(device: verbs.Device) -> xrc.XrcDomain:
    require(device)
    path = os.environ.get(DOMAIN_VARIABLE) or DOMAIN_FILE
    try:
        with contextlib.ExitStack() as stack:
            fd = os.open(path, os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
            stack.callback(os.close, fd)
            return xrc.XrcDomain(device, fd)
    except OSError as error:
        raise TransportUnavailable(
            f"cannot open the XRC domain of {device.name} through {path} ({error.strerror}); "
            f"{DOMAIN_VARIABLE} names another file"
        ) from None


class User(Protocol):
    def sent(self) -> None:
        """Its oldest send has completed."""

    def lose(self, error: OSError) -> None: ...


class Send(NamedTuple):
    user: User
    queue: int
    data: memoryview


class SharedPair:
    """It owns the memory of its sends: revoking that under the device would break it for all."""

    def __init__(self, pairs: "SharedPairs", endpoint: Endpoint) -> None:
        self.route = _route_of(endpoint)
        self.target = 0  # the number of the peer's queue pair, once connected
        self.settled: Operation[None] = Operation()  # it is connected, or never will be
        self.error: OSError | None = None
        self.holders = 1
        self.users: set[User] = set()
        self._pairs, self._reactor = pairs, endpoint.reactor
        self._waiting: deque[Send] = deque()
        self._posted: deque[tuple[User, verbs.Memory | None]] = deque()
        self._next_slot = self._large = 0
        self._slots = mmap.mmap(-1, _DEPTH * _SLOT_SIZE)
        with contextlib.ExitStack() as undo:
            domain = undo.enter_context(contextlib.closing(verbs.Domain(endpoint.device)))
            self._memory = verbs.Memory(domain, self._slots, 0)
            undo.callback(self._memory.close)
            undo.callback(self._forget_posted)
            self.pair = xrc.SendingPair(domain, _DEPTH)
            undo.callback(self.pair.close)
            self._undo = undo.pop_all()

    def connected(self, target: int) -> None:
        self.target = target
        self._pairs.by_route.setdefault(self.route, self)
        self._reactor.watch(self.pair.fd, READABLE, self._serve)
        self.pair.arm()
        self.settled.succeed(None)

    def retire(self) -> None:
        """No further connection will share it."""
        if self._pairs.by_route.get(self.route) is self:
            del self._pairs.by_route[self.route]
        self.settled.succeed(None)

    def close(self) -> None:
        """Once for each holder."""
        self.holders -= 1
        if not self.holders:
            self.retire()
            self._reactor.unwatch(self.pair.fd)
            self._undo.close()

    def send(self, send: Send) -> None:
        self._waiting.append(send)
        self._reactor.call_soon(self._pump)

    def withdraw(self, user: User) -> None:
        self.users.discard(user)
        self._waiting = deque(send for send in self._waiting if send.user is not user)

    def _pump(self) -> None:
        while self._waiting and len(self._posted) < _DEPTH and self._large < _LARGE_IN_FLIGHT:
            send = self._waiting.popleft()
            try:
                self._post(send)
            except OSError as error:
                send.user.lose(PeerLost(f"cannot send to {self.route[1]}: {error}"))

    def _post(self, send: Send) -> None:
        size = len(send.data)
        if size <= _SLOT_SIZE:
            offset = self._next_slot * _SLOT_SIZE
            self._slots[offset : offset + size] = send.data
            self.pair.send(send.queue, self._memory, offset, size)
            self._next_slot = (self._next_slot + 1) % _DEPTH
            self._posted.append((send.user, None))
            return
        with contextlib.ExitStack() as undo:
            memory = verbs.Memory(self.pair.domain, send.data, 0)
            undo.callback(memory.close)
            self.pair.send(send.queue, memory, 0, size)
            undo.pop_all()
        self._large += 1
        self._posted.append((send.user, memory))

    def _serve(self) -> None:
        self.pair.drain()
        self.pair.arm()
        for _, status, _ in self.pair.poll():
            if not self.holders:  # a user has closed it on hearing of an earlier send
                return
            user, memory = self._posted.popleft()
            if memory:
                self._large -= 1
                memory.close()
            if status:
                self._fail(verbs.status_text(status))
            elif user in self.users:
                user.sent()
        self._pump()

    def _fail(self, reason: str) -> None:
        self.retire()
        self.error = self.error or PeerLost(
            f"lost the XRC queue pair to {self.route[1]}, and every connection on it: {reason}"
        )
        for user in list(self.users):
            user.lose(self.error)

    def _forget_posted(self) -> None:
        for _, memory in self._posted:
            if memory:
                memory.close()
        self._posted.clear()


class SharedPairs:
    """The process's sending queue pairs. Get it with `reactor.service`."""

    def __init__(self, reactor: Reactor) -> None:
        self.by_route: dict[tuple[str, str], SharedPair] = {}

    async def join(self, endpoint: Endpoint) -> SharedPair:
        """The pair for this endpoint's route. If it has no target, the caller must connect it."""
        route = _route_of(endpoint)
        while (pair := self.by_route.get(route)) and not pair.target:
            await Pause(operation=pair.settled, delay=SHARING_PATIENCE)
            if not pair.settled.finished:
                log.debug("%s: not waiting any longer to share a queue pair", route[1])
                break
        if pair and pair.target:
            pair.holders += 1
            return pair
        pair = SharedPair(self, endpoint)
        self.by_route.setdefault(route, pair)
        return pair


def _route_of(endpoint: Endpoint) -> tuple[str, str]:
    return endpoint.local_address.host, endpoint.peer_address.host
