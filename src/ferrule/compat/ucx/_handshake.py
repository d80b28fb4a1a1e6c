"""What the blocking and asyncio APIs of UCX's connection managers share: all but waiting."""

import functools

from ferrule._base.address import (
    Address,
    AddressLike,
    parse_address,
    parse_destination,
    parse_source,
)
from ferrule._base.operation import Operation, finished
from ferrule._base.options import Buffer, Options, check_count, check_seconds
from ferrule._runtime.listening import Listener, PendingRequest
from ferrule._runtime.reactor import get_reactor
from ferrule._runtime.tasks import Job, Task
from ferrule._transports.rdma.fabric_address import FabricAddress
from ferrule._transports.rdma.private_data import Chooser, check
from ferrule._transports.rdma.tuning import Tuning
from ferrule.compat.ucx._managers import manager_for
from ferrule.compat.ucx._session import Session, SessionRequest

DEFAULTS = Options()


def max_private_data(scheme: str) -> int:
    """How many bytes a request or an answer may carry with "tcp" or "rdma"."""
    if scheme not in ("tcp", "rdma"):
        raise ValueError(f'UCX has the connection managers "tcp" and "rdma", not {scheme!r}')
    return manager_for(Address("localhost", 0, scheme)).MAX_PRIVATE_DATA


def parse_timeouts(peer_timeout: float, handshake_timeout: float) -> Options:
    return Options(
        peer_timeout=check_seconds("peer_timeout", peer_timeout),
        handshake_timeout=check_seconds("handshake_timeout", handshake_timeout),
    )


def start_listen(address: AddressLike, backlog: int, options: Options) -> Task[Listener[Session]]:
    local, backlog = parse_address(address), check_count("backlog", backlog)
    manager, reactor = manager_for(local), get_reactor()
    job: Job[Listener[Session]] = Job(
        reactor, f"binding {local}", undo=lambda listener: listener.shutdown()
    )
    return job.start(manager.open_listener(reactor, local, options, backlog))


def start_connect(
    address: AddressLike,
    private_data: Buffer | Chooser,
    source: AddressLike | None,
    confirm: bool,
    peer_timeout: float,
    resolve_timeout: float,
) -> Task[Session]:
    target, origin = parse_destination(address), parse_source(source)
    manager, options = manager_for(target), parse_timeouts(peer_timeout, DEFAULTS.handshake_timeout)
    tuning = Tuning(resolve_timeout=check_seconds("resolve_timeout", resolve_timeout))
    data = check(private_data, manager.MAX_PRIVATE_DATA)
    reactor = get_reactor()

    async def connect() -> Session:
        session = await manager.dial(reactor, target, options, tuning, data, origin, set_step)
        if confirm:
            session.confirm_now()
        return session

    job: Job[Session] = Job(reactor, f"connecting to {target}", undo=Session.end)
    set_step = functools.partial(setattr, job, "step")
    return job.start(connect())


class UcxRequest:
    _request: PendingRequest[Session]

    @property
    def device(self) -> tuple[str, int] | None:
        """The name of the local RDMA device, and the number of its port. None with tcp://."""
        assert isinstance(self._request, SessionRequest)
        return self._request.device

    @property
    def peer_fabric_address(self) -> FabricAddress | None:
        """Where the client is on the RDMA fabric. None with tcp://."""
        assert isinstance(self._request, SessionRequest)
        return self._request.peer_fabric_address


class ConnectionBase:
    def __init__(self, session: Session) -> None:
        self._session = session

    def __del__(self) -> None:
        if not self._session.ended:
            self._session.reactor.call_soon(self._session.shutdown)

    def __repr__(self) -> str:
        return f"<UCX connection to {self.peer_address}, {'closed' if self.closed else 'open'}>"

    @property
    def private_data(self) -> bytes:
        """What the peer sent with its request or its acceptance."""
        return self._session.private_data

    @property
    def transport(self) -> str:
        """The connection manager: "tcp" or "rdma"."""
        return self._session.transport

    @property
    def local_address(self) -> Address:
        return self._session.local_address

    @property
    def peer_address(self) -> Address:
        return self._session.peer_address

    @property
    def peer_fabric_address(self) -> FabricAddress | None:
        """Where the peer is on the RDMA fabric. None with tcp://."""
        return self._session.peer_fabric_address

    @property
    def closed(self) -> bool:
        """Whether either side has disconnected or the peer is lost."""
        return self._session.ended

    def _start_close(self) -> Operation[None]:
        session = self._session
        return finished() if session.ended or session.reactor.inherited else session.close()
