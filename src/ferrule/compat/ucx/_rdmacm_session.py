"""UCX's handshake on the RDMA connection manager. Its queue pair only supplies a number."""

from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._base.options import Options
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor
from ferrule._transports.rdma import cm, starting, verbs
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.listener import RdmaListener, RdmaRequest
from ferrule._transports.rdma.private_data import Checked, for_device
from ferrule._transports.rdma.rdmacm import Cause
from ferrule._transports.rdma.tuning import Tuning
from ferrule._transports.rdma.ucx_header import UcxHeader
from ferrule.compat.ucx._session import Session, SessionRequest


class RdmaSession(Session):
    transport = "rdma"

    def __init__(self, endpoint: Endpoint, *, confirmed: bool) -> None:
        addresses = endpoint.local_address, endpoint.peer_address
        super().__init__(endpoint.reactor, *addresses, endpoint.private_data, confirmed=confirmed)
        self.peer_fabric_address = endpoint.fabric_address
        self._endpoint = endpoint
        endpoint.when_ended(self._endpoint_ended)

    def send_confirm(self) -> None:
        self._endpoint.confirm()

    def send_disconnect(self) -> None:
        self._endpoint.disconnect()

    def release(self) -> None:
        self._endpoint.close()

    def _endpoint_ended(self) -> None:
        clean = self._endpoint.machine.cause is Cause.DISCONNECTED
        self.end(None if clean else self._endpoint.error)


class RdmaSessionRequest(RdmaRequest[Session], SessionRequest):
    def __init__(self, listener: RdmaListener[Session], endpoint: Endpoint) -> None:
        super().__init__(listener, endpoint)
        self.device = endpoint.device.name, endpoint.port_number
        self.peer_fabric_address = endpoint.fabric_address


class UcxListener(RdmaListener[Session]):
    def make_request(self, endpoint: Endpoint) -> RdmaSessionRequest:
        return RdmaSessionRequest(self, endpoint)


async def open_listener(
    reactor: Reactor, address: Address, options: Options, backlog: int
) -> Listener[Session]:
    async def accept(endpoint: Endpoint, private_data: bytes) -> Session:
        await endpoint.accept(private_data, _parameters(endpoint), options.handshake_timeout)
        return RdmaSession(endpoint, confirmed=True)

    passive = await starting.listen(reactor, address, UcxHeader(), backlog)
    return UcxListener(passive, backlog, accept, lambda session: session.end())


async def dial(
    reactor: Reactor,
    address: Address,
    tuning: Tuning,
    private_data: Checked,
    source: Address | None,
    set_step: Callable[[str], None],
) -> Session:
    async def ask(endpoint: Endpoint) -> Session:
        data = await for_device(private_data, endpoint.device.name, UcxHeader.room.connect)
        await endpoint.connect(data, _parameters(endpoint))
        return RdmaSession(endpoint, confirmed=False)

    return await starting.dial(reactor, address, source, UcxHeader(), ask, set_step, tuning=tuning)


def _parameters(endpoint: Endpoint) -> cm.Parameters:
    """A number that no other connection has. iWARP insists on a queue pair that it can connect."""
    iwarp = endpoint.device.iwarp
    domain = endpoint.hold(verbs.Domain(endpoint.device))
    pair = endpoint.hold(verbs.QueuePair(domain, 1, 1, datagram=not iwarp))
    if iwarp:
        endpoint.attach(pair)
    return cm.Parameters(qp_num=pair.number)
