"""The ids of the connection manager: passive ones that listen, and the ends of connections.

They follow the table in rdmacm.py, with any header and in either port space. Everything
here is for the service thread, and the coroutines run in jobs.
"""

import contextlib
import errno
import functools
import os
import threading
from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._base.errors import (
    Closed,
    Error,
    PeerLost,
    TransportUnavailable,
    fresh_copy,
    nobody_listening,
)
from ferrule._base.options import check_private_data
from ferrule._protocol.handshake import VersionMismatch
from ferrule._protocol.rdma_headers import Header
from ferrule._runtime.reactor import Closable, ClosableT, Reactor, log
from ferrule._runtime.tasks import Task, outcome
from ferrule._runtime.throttle import ThrottledWarning
from ferrule._transports.rdma import cm, sockaddr
from ferrule._transports.rdma.fabric_address import FabricAddress, fabric_address
from ferrule._transports.rdma.manager import Manager
from ferrule._transports.rdma.rdmacm import Call, Cause, Event, Machine, PortSpace, State
from ferrule._transports.rdma.tuning import ACK_TIMEOUT, DEFAULT_TUNING, Tuning
from ferrule._transports.rdma.verbs import Device, QueuePair

_NO_DEVICE = "`rdma link` shows the interfaces that have one, so use an address of theirs"


class Holder:
    """What both kinds share: an id, its state, and its local address."""

    def __init__(
        self,
        reactor: Reactor,
        header: Header,
        port_space: PortSpace = PortSpace.TCP,
        scheme: str | None = "rdma",
        request: cm.Id | None = None,
        *,
        tuning: Tuning = DEFAULT_TUNING,
    ) -> None:
        self.reactor, self.header, self.scheme, self.tuning = reactor, header, scheme, tuning
        self.manager = reactor.service(Manager)
        self.machine = Machine(port_space, State.REQUESTED if request else State.IDLE)
        self.device_name: str | None = None
        self.local_address = self.peer_address = Address("0.0.0.0", 0, scheme)
        self.error: OSError | None = None  # why it ended
        self.closed = False
        self._on_end: Callable[[], object] | None = None
        self.id = request or self.manager.create_id(self, port_space)
        self.manager.adopt(self, self.id)

    def bind(self, packed: bytes) -> None:
        """May be repeated until the id is put to use. If it fails, the old address stays."""
        if self.machine.state is not State.IDLE:
            raise Error(f"cannot bind an RDMA id that is {self.machine.state.value}")
        fresh = self.manager.create_id(self, self.machine.port_space)
        try:
            fresh.bind(packed)
            self.id, fresh = fresh, self.id
        except OSError as error:
            raise _bind_error(error, sockaddr.unpack(packed, self.scheme)) from None
        finally:
            self.manager.destroy_id(fresh)
        self._note_local_side()

    def when_ended(self, call: Callable[[], object]) -> None:
        """Calls `call` once, perhaps now, unless `close` comes first. It should lead to that."""
        if self.error:
            call()
        else:
            self._on_end = call

    def end(self, cause: Cause) -> None:
        if self.machine.end(cause):
            self._ended(self._explain(cause, State.CONNECTED, None))

    def handle(self, event: Event, report: cm.Report) -> None:
        before = self.machine.state
        if not self.machine.handle(event, report.status):
            log.debug("%s: ignoring %s while %s", self.peer_address, event.name, before.value)
            return
        after = self.machine.state
        log.debug("%s: %s, from %s to %s", self.peer_address, event.name, before.name, after.name)
        if self.machine.cause:
            self._ended(self._explain(self.machine.cause, before, report))
        else:
            self._advanced(before, report)

    def close(self) -> None:
        if not self.closed:
            self.closed, self._on_end = True, None
            self.end(Cause.CLOSED)
            self._free()

    def disown(self) -> None:
        """The id goes with the manager's descriptor."""

    def _begin(self, call: Call) -> None:
        before = self.machine.state
        if not self.machine.call(call):
            refusal = Error(f"cannot {call.name.lower()} on an RDMA id that is {before.value}")
            raise fresh_copy(self.error or refusal)
        log.debug("%s: from %s to %s", self.peer_address, before.name, self.machine.state.name)

    def _tune(self) -> None:
        if self.tuning.traffic_class is not None:
            self.id.set_traffic_class(self.tuning.traffic_class)
        if self.machine.port_space is PortSpace.TCP:
            with contextlib.suppress(OSError):  # an old kernel keeps its own
                self.id.set_ack_timeout(ACK_TIMEOUT)

    def _note_local_side(self) -> None:
        self.device_name = self.id.device_name
        if self.device_name:
            self.manager.note_device(self.device_name)
        self.local_address = sockaddr.unpack(self.id.local_address, self.scheme)

    def _advanced(self, before: State, report: cm.Report) -> None:
        """An event has moved it on."""

    def _explain(self, cause: Cause, before: State, report: cm.Report | None) -> OSError:
        return Closed(f"the listener at {self.local_address} has ended: {cause.value}")

    def _ended(self, error: OSError) -> None:
        self.error = error
        call, self._on_end = self._on_end, None
        if call:
            call()

    def _free(self) -> None:
        self.manager.destroy_id(self.id)


class Passive(Holder):
    """Hands over each request that it can make sense of, and rejects the others."""

    on_request: Callable[["Endpoint"], object]
    others: tuple["Passive", ...] = ()

    def include(self, other: "Passive") -> None:
        """Takes the requests of one that listens at another address, and closes it with itself."""
        self.others += (other,)
        other.on_request = lambda request: self.on_request(request)  # which may be set later
        other.when_ended(other.close)

    def _free(self) -> None:
        others, self.others = self.others, ()
        for other in others:
            other.close()
        super()._free()

    def listen(self, backlog: int) -> None:
        """Set `on_request` before this turn of the service thread ends."""
        self._begin(Call.LISTEN)
        self._version_warning = ThrottledWarning()
        try:
            self._tune()
            self.id.listen(min(backlog, 65535))
        except OSError as error:
            raise _bind_error(error, self.local_address) from None
        self._note_local_side()

    def handle(self, event: Event, report: cm.Report) -> None:
        if report.request is None:
            super().handle(event, report)
            return
        space = self.machine.port_space
        request = Endpoint(
            self.reactor, self.header, space, self.scheme, report.request, tuning=self.tuning
        )
        try:
            request.take_request(report)
            if self.error:
                raise fresh_copy(self.error)
        except (OSError, ValueError) as error:
            note = self._version_warning.log if isinstance(error, VersionMismatch) else log.info
            note("%s: rejected: %s", request.peer_address, error)
            request.reject()
        else:
            self.on_request(request)


class Endpoint(Holder):
    """One end of a connection, or of a service-id request. Whoever has it must close it.

    The queue pair is the caller's: `attach` one, or give any number in the parameters.
    """

    device: Device  # these are known once the route is, or the request has come
    port_number: int
    max_transfer: int
    peer_parameters: cm.Parameters  # and these once the peer has spoken
    fabric_address: FabricAddress | None = None
    private_data = b""
    raw_private_data = b""  # with its header; of a reject too

    pair: QueuePair | None = None
    _resolve: Callable[[int], None]  # the step that is under way,
    _timeouts: list[int]  # and the tries that it has left
    _held: tuple[Closable, ...] = ()
    _waiter: Task[None] | None = None
    _joined = False  # the peer may believe in this connection
    _dialing = False  # on iWARP, where destroying the id would block until the answer
    _in_call = False  # a thread is using the id
    _ethernet: bool

    def hold(self, resource: ClosableT) -> ClosableT:
        """Has `close` close this, before whatever was held earlier."""
        self._held = (resource, *self._held)
        return resource

    def attach(self, pair: QueuePair) -> QueuePair:
        """Readies the queue pair for posting receives, and later connects it."""
        self.pair = pair
        self._attempt(self.id.move, pair, cm.INIT)
        return pair

    async def resolve(
        self,
        address: Address,
        source: Address | None = None,
        set_step: Callable[[str], None] = lambda step: None,
    ) -> None:
        """Finds the device and the route. Both addresses are numeric."""
        self.peer_address = Address(address.host, address.port, self.scheme)
        set_step(f"resolving the address of {address}")
        if source:
            self.bind(sockaddr.pack(source))
        self._begin(Call.RESOLVE)
        self._attempt(self._tune)
        resolve_address = functools.partial(self.id.resolve_address, sockaddr.pack(address))
        self._start_resolving(resolve_address, self.tuning.address_timeouts())
        await self._leave(State.RESOLVING_ADDRESS)
        self._note_device()
        set_step(f"resolving the route to {address}")
        self._start_resolving(self.id.resolve_route, self.tuning.route_timeouts())
        await self._leave(State.RESOLVING_ROUTE)
        set_step(f"waiting for {address} to accept")

    async def connect(self, private_data: bytes, parameters: cm.Parameters) -> bytes:
        """Returns the server's private data. Then `confirm`, or close so that the server knows."""
        data = self.header.pack(check_private_data(private_data, self.header.room.connect))
        self._begin(Call.CONNECT)
        if self.device.iwarp:
            self._dial_in_thread(data, self._completed(parameters))
        else:
            self._attempt(self.id.connect, data, self._completed(parameters))
        await self._leave(State.CONNECTING)
        self.private_data = self.header.unpack(self.raw_private_data, self.peer_address)
        return self.private_data

    def confirm(self) -> None:
        """Does nothing on iWARP, where the server's accept is the last step."""
        if self.device.iwarp or self.machine.port_space is PortSpace.UDP:
            return
        if self.machine.state is State.RESPONDED:
            self._attempt(self._ready_pair, -1, -1)
            self._attempt(self.id.establish)
        self._begin(Call.CONFIRM)

    def take_request(self, report: cm.Report) -> None:
        self._tune()
        self._note_device()
        self._note_peer(report)
        self.private_data = self.header.unpack(report.data, self.peer_address)

    async def accept(
        self, private_data: bytes, parameters: cm.Parameters, timeout: float | None = None
    ) -> None:
        """Returns when the client has confirmed. Read depths are cut to what it asked for."""
        data = self.header.pack(check_private_data(private_data, self.header.room.accept))
        if self.machine.port_space is PortSpace.UDP:
            self._attempt(self.id.accept, data, parameters)
            self._begin(Call.REPLY)
            return
        asked = self.peer_parameters
        if not self.device.iwarp:  # whose drivers settle the depths themselves
            parameters = parameters._replace(
                responder_resources=min(parameters.responder_resources, asked.responder_resources),
                initiator_depth=min(parameters.initiator_depth, asked.initiator_depth),
            )
        parameters = self._completed(parameters)
        self._begin(Call.ACCEPT)
        self._attempt(self._ready_pair, parameters.responder_resources, parameters.initiator_depth)
        self._attempt(self.id.accept, data, parameters)
        self._joined = True
        try:
            await self._leave(State.ACCEPTING, timeout)
        except TimeoutError:
            raise PeerLost(f"{self.peer_address} did not confirm within {timeout:g} s") from None

    def reject(self, private_data: bytes = b"", *, busy: bool = False) -> None:
        """Also closes."""
        payload = check_private_data(private_data, self.header.room.reject)
        data = self.header.pack_busy() if busy else self.header.pack_reject(payload)
        if self.machine.state is State.REQUESTED:
            with contextlib.suppress(OSError):  # the client may have gone
                self.id.reject(data)
        self.close()

    def disconnect(self) -> None:
        """Tells the peer, which answers; that ends this side with Cause.DISCONNECTED."""
        if self._joined:
            self._joined = False
            with contextlib.suppress(OSError):  # it, or the device, may have gone
                self.id.disconnect()

    def handle(self, event: Event, report: cm.Report) -> None:
        unresolved = event in (Event.ADDR_ERROR, Event.ROUTE_ERROR)
        if unresolved and report.status == -errno.ETIMEDOUT and self._timeouts:
            with contextlib.suppress(OSError):  # which has ended it
                self._attempt(self._resolve, self._timeouts.pop(0))
            return
        if self.machine.state is State.CONNECTING:
            self.raw_private_data = report.data
        if self._dialing:
            self._dialing = False
            if self.closed:
                self._free()
                return
        super().handle(event, report)

    def disown(self) -> None:
        for resource in self._held:
            if isinstance(resource, QueuePair):
                resource.disown()

    def _start_resolving(self, resolve: Callable[[int], None], timeouts: list[int]) -> None:
        self._resolve, self._timeouts = resolve, timeouts
        self._attempt(resolve, timeouts.pop(0))

    def _completed(self, parameters: cm.Parameters) -> cm.Parameters:
        if self.pair is not None:
            shared = self.pair.shared is not None or parameters.srq
            parameters = parameters._replace(qp_num=self.pair.number, srq=int(shared))
        return parameters._replace(
            responder_resources=min(
                parameters.responder_resources, self.device.max_responder_resources
            ),
            initiator_depth=min(parameters.initiator_depth, self.device.max_initiator_depth),
        )

    def _ready_pair(self, responder_resources: int, initiator_depth: int) -> None:
        # The kernel gives a server the class of its client, whatever the server's id was told.
        traffic_class = self.tuning.traffic_class
        if traffic_class is None or not self._ethernet:
            traffic_class = -1
        if self.pair is not None:
            self.id.move(self.pair, cm.INIT)  # again, now that the access rights are known
            self.id.move(self.pair, cm.READY_TO_RECEIVE, responder_resources, traffic_class)
            self.id.move(self.pair, cm.READY_TO_SEND, initiator_depth)

    def _dial_in_thread(self, data: bytes, parameters: cm.Parameters) -> None:
        def dial() -> None:
            try:
                self.id.connect(data, parameters)
            except OSError as error:
                self.reactor.call_soon(failed, error.with_traceback(None))
            finally:
                self.reactor.call_soon(returned)

        def failed(error: OSError) -> None:
            self._dialing = False
            self._call_failed(error)

        def returned() -> None:
            self._in_call = False
            if self.closed:
                self._free()

        threading.Thread(target=dial, name="ferrule-dial", daemon=True).start()
        self._dialing = self._in_call = True

    def _attempt(self, call: Callable[..., object], *args: object) -> None:
        if not self.error:
            try:
                call(*args)
            except OSError as error:
                self._call_failed(error)
            else:
                return
        assert self.error is not None
        raise fresh_copy(self.error)

    def _call_failed(self, error: OSError) -> None:
        state, code = self.machine.state, error.errno or 0
        if code == errno.ECONNREFUSED:
            cause = Cause.NOBODY_LISTENING
        elif state in (State.REQUESTED, State.ACCEPTING) and code in _CLIENT_GAVE_UP:
            cause = Cause.RESET
        else:
            cause = _FAILED_CALL.get(state, Cause.CONNECT_ERROR)
        if self.machine.end(cause):
            report = cm.Report(self.id.handle, -1, -code, b"", cm.Parameters(), None)
            self._ended(self._explain(cause, state, report))

    async def _leave(self, state: State, timeout: float | None = None) -> None:
        if self.machine.state is state:
            self._waiter = Task(self.reactor, state.value)
            await outcome(self._waiter, timeout)
        elif self.error:
            raise fresh_copy(self.error)

    def _advanced(self, before: State, report: cm.Report) -> None:
        if before is State.CONNECTING:
            self._joined = self.machine.port_space is PortSpace.TCP
            try:
                self._note_local_side()
                self._note_peer(report)
            except (OSError, ValueError) as error:
                self.machine.end(Cause.RESET)
                self._ended(PeerLost(f"cannot use the answer of {self.peer_address}: {error}"))
                return
        if self._waiter:
            self._waiter.succeed(None)

    def _note_device(self) -> None:
        self._note_local_side()
        self.peer_address = sockaddr.unpack(self.id.peer_address, self.scheme)
        self.device = self.manager.device(self.device_name or "")
        self.port_number = self.id.port_number
        self._ethernet, self.max_transfer = self.device.port(self.port_number)

    def _note_peer(self, report: cm.Report) -> None:
        self.raw_private_data, self.peer_parameters = report.data, report.parameters
        if self.device.iwarp:  # which knows a peer only by its IP address
            self.fabric_address = FabricAddress("ethernet", sockaddr.as_gid(self.id.peer_address))
            return
        if path := self.id.path(self.machine.port_space is PortSpace.TCP):
            routed, lid, gid = path
            self.fabric_address = fabric_address(
                ethernet=self._ethernet, routed=routed, lid=lid, gid=gid
            )

    def _explain(self, cause: Cause, before: State, report: cm.Report | None) -> OSError:
        peer, status = self.peer_address, report.status if report else 0
        if cause is Cause.NOBODY_LISTENING:
            return nobody_listening(peer)
        if cause is Cause.REJECTED and report:
            return self.header.refusal(report.data, peer)
        if cause is Cause.CLOSED:
            return Closed(f"the connection to {peer} is closed")
        if cause in _FAILED_CALL.values() and -status in _NO_DEVICE_CODES:
            return TransportUnavailable(
                f"while {before.value}, found no RDMA device that reaches {peer}; {_NO_DEVICE}"
            )
        if before is State.CONNECTING and -status in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            return OSError(errno.EADDRINUSE, f"cannot connect to {peer}: the source port is in use")
        if before is State.CONNECTED:
            return PeerLost(f"lost the connection to {peer}: {cause.value}")
        detail = os.strerror(-status) if status < 0 else f"status {status}"
        suffix = f" ({detail})" if status else ""
        return PeerLost(f"cannot connect with {peer} while {before.value}: {cause.value}{suffix}")

    def _ended(self, error: OSError) -> None:
        self.disconnect()
        if self._waiter:
            self._waiter.fail(error)
        super()._ended(error)

    def _free(self) -> None:
        if self._dialing or self._in_call:
            return
        held, self._held, self.pair = self._held, (), None
        # The id goes first, since an iWARP driver keeps a queue pair for as long as an id uses it.
        super()._free()
        for resource in held:
            resource.close()
        self.__dict__.pop("device", None)  # an open device would hold up its removal


_CLIENT_GAVE_UP = (errno.EINVAL, errno.ECONNRESET, errno.EPIPE)
_NO_DEVICE_CODES = (errno.ENODEV, errno.EINVAL, errno.EADDRNOTAVAIL)
_FAILED_CALL = {
    State.RESOLVING_ADDRESS: Cause.ADDRESS_ERROR,
    State.RESOLVING_ROUTE: Cause.ROUTE_ERROR,
}


def _bind_error(error: OSError, address: Address) -> OSError:
    if error.errno == errno.ENODEV:
        return TransportUnavailable(f"no RDMA device has the address {address}; {_NO_DEVICE}")
    return OSError(error.errno, f"cannot bind to {address}: {os.strerror(error.errno or 0)}")
