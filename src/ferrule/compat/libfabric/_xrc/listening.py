"""Listens in both port spaces, for original requests or, while dialing, for a reciprocal one."""

import contextlib
import errno
import functools
import os
import time
import weakref
from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._base.errors import Error, ProtocolError
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor, log
from ferrule._runtime.tasks import outcome
from ferrule._transports.rdma import cm, sidr, starting, sysfs, verbs, xrc
from ferrule._transports.rdma.endpoints import Endpoint, Passive
from ferrule._transports.rdma.listener import RdmaListener, RdmaRequest
from ferrule._transports.rdma.plain import PlainConnection
from ferrule._transports.rdma.private_data import Checked, for_device
from ferrule._transports.rdma.rdmacm import PortSpace
from ferrule._transports.rdma.tuning import Tuning
from ferrule.compat._plain.settings import Settings
from ferrule.compat.libfabric._xrc import sharing
from ferrule.compat.libfabric._xrc.inboxes import ClosedInboxes
from ferrule.compat.libfabric._xrc.negotiation import Negotiation, fields_of, remember
from ferrule.compat.libfabric._xrc.protocol import Answers, Fields, State, XrcHeader


class Gate:
    """Two passive ids on one port. It deals with repeats, and with requests that cannot be met."""

    def __init__(self, connected: Passive, shared: Passive) -> None:
        self.connected, self.shared = connected, shared
        self.answers = Answers()
        self.on_original: Callable[[Endpoint], object] = Endpoint.reject
        self.awaited: dict[int, Callable[[Endpoint], object]] = {}  # reciprocal requests, by tag
        self._unanswered: weakref.WeakValueDictionary[tuple[str, Fields], Endpoint]
        self._unanswered = weakref.WeakValueDictionary()
        connected.on_request = shared.on_request = self.on_request

    def on_request(self, request: Endpoint) -> None:
        asked = fields_of(request)
        if request.machine.port_space is PortSpace.UDP and self._is_repeat(request, asked):
            return
        try:
            _check(request, asked)
        except OSError as error:
            log.info("%s: rejected: %s", request.peer_address, error)
            request.reject()  # with no header, which tells it from an application's reject
            return
        request.header = XrcHeader(asked.answer())
        if asked.reciprocal:
            self.awaited.get(asked.tag, Endpoint.reject)(request)
        else:
            self.on_original(request)

    def close(self) -> None:
        self.connected.close()
        self.shared.close()

    def _is_repeat(self, request: Endpoint, asked: Fields) -> bool:
        host = request.peer_address.host
        answer = self.answers.find(host, asked, time.monotonic())
        if answer is None:
            first = self._unanswered.get((host, asked))
            if first is None or first.closed:
                self._unanswered[host, asked] = request
                return False
            request.header = XrcHeader(asked.answer())
            request.reject()
        elif answer.target is not None:
            sidr.reply(request, answer.data, cm.Parameters(qp_num=answer.target))
        else:
            with contextlib.closing(request), contextlib.suppress(OSError):
                request.id.reject(answer.data)
        return True


def _check(request: Endpoint, asked: Fields) -> None:
    """Holds the target that the request would share, so that it lasts until the answer."""
    sharing.require(request.device)
    if bool(asked.target) != (request.machine.port_space is PortSpace.UDP):
        raise ProtocolError("a service-id request names a target queue pair, and no other does")
    if request.reactor.service(ClosedInboxes).is_worn(request.device.name, asked.target):
        raise Error("too many connections on that target queue pair have closed")
    if asked.target:
        domain = request.hold(verbs.Domain(request.device))
        shared_domain = request.hold(sharing.open_domain(request.device))
        request.hold(xrc.TargetPair(domain, shared_domain, asked.target))


async def open_gate(reactor: Reactor, address: Address, backlog: int, tuning: Tuning) -> Gate:
    tries = 0
    while True:
        connected = await starting.listen(
            reactor, address, XrcHeader(), backlog, scheme=None, tuning=tuning
        )
        try:
            with starting.closed_on_error(connected):
                names = [connected.device_name] if connected.device_name else sysfs.names()
                sharing.require(*map(connected.manager.device, names))
                # The addresses are numeric, so this does not pause and no request comes meanwhile.
                shared = await sidr.listen(reactor, connected.local_address, XrcHeader())
                with starting.closed_on_error(shared):
                    for other in connected.others:
                        shared.include(await sidr.listen(reactor, other.local_address, XrcHeader()))
                return Gate(connected, shared)
        except OSError as error:
            tries += 1
            if error.errno != errno.EADDRINUSE or address.port or tries == starting.PORT_TRIES:
                raise


class XrcRequest(RdmaRequest[PlainConnection]):
    listener: "XrcListener"

    def send_reject(self, private_data: bytes) -> None:
        remember(self.listener.gate.answers, self.endpoint, private_data, None)
        super().send_reject(private_data)


class XrcListener(RdmaListener[PlainConnection]):
    def __init__(self, gate: Gate, backlog: int, settings: Settings) -> None:
        self.gate, self._settings = gate, settings
        super().__init__(gate.connected, backlog, self._accept, PlainConnection.abort)
        gate.connected.on_request, gate.on_original = gate.on_request, self.on_request

    def make_request(self, endpoint: Endpoint) -> XrcRequest:
        return XrcRequest(self, endpoint)

    def stop_listening(self) -> None:
        self.gate.close()

    async def _accept(self, request: Endpoint, data: bytes) -> PlainConnection:
        setup = Negotiation(self.reactor, self._settings, request.peer_address, State.ACCEPTING)
        setup.port, setup.answers = self.address.port, self.gate.answers
        with starting.closed_on_error(setup):
            setup.accept(request, data)
            return await outcome(setup.done)


async def listen(
    reactor: Reactor, address: Address, backlog: int, settings: Settings
) -> Listener[PlainConnection]:
    return XrcListener(
        await open_gate(reactor, address, backlog, settings.tuning), backlog, settings
    )


async def connect(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: Checked,
    settings: Settings,
    set_step: Callable[[str], None],
) -> PlainConnection:
    """Each connection listens on a port of its own for as long as it lasts, since libfabric takes
    a second service-id request that names the same port for a repeat of the first."""

    async def negotiate(scout: Endpoint) -> PlainConnection:
        data = await for_device(private_data, scout.device.name, XrcHeader.room.connect)
        setup = Negotiation(reactor, settings, address, State.DIALING)
        with starting.closed_on_error(setup):
            with contextlib.closing(scout):
                setup.prepare(scout)
            local = Address(scout.local_address.host, source.port if source else 0)
            gate = setup.hold(
                await open_gate(reactor, Address(local.host, 0), 1024, settings.tuning)
            )
            setup.port, setup.answers = gate.connected.local_address.port, gate.answers
            tag = int.from_bytes(os.urandom(4)) >> 1  # to libfabric, all ones means no tag
            gate.awaited[tag] = setup.reciprocal_asked
            setup.peer = scout.peer_address
            setup.dial(local, tag, data)
            return await outcome(setup.done)

    new_scout = functools.partial(
        Endpoint, reactor, XrcHeader(), scheme=None, tuning=settings.tuning
    )
    return await starting.reach(reactor, address, source, new_scout, negotiate, set_step)
