"""Sets up one XRC connection, on either side, by the table in protocol.py.

Each side dials one half, over which it will send, and accepts the other. A half is a connection
request if it needs a new pair of queue pairs, and a service-id request if it shares one.
"""

import contextlib
import time
from collections.abc import Coroutine
from typing import Any

from ferrule._base.address import Address
from ferrule._base.errors import Closed, PeerLost, ProtocolError
from ferrule._runtime.reactor import ClosableT, Reactor, Timer, log
from ferrule._runtime.tasks import Job, Task, when_finished
from ferrule._transports.rdma import cm, sockaddr
from ferrule._transports.rdma.endpoints import Endpoint, Holder
from ferrule._transports.rdma.plain import PlainConnection
from ferrule._transports.rdma.rdmacm import Cause, PortSpace
from ferrule._transports.rdma.starting import STALE_TRIES
from ferrule.compat._plain import handshake
from ferrule.compat._plain.settings import Settings
from ferrule.compat.libfabric._xrc.connection import XrcConnection
from ferrule.compat.libfabric._xrc.inboxes import Inbox
from ferrule.compat.libfabric._xrc.protocol import (
    Action,
    Answer,
    Answers,
    Dropped,
    Event,
    Fields,
    Machine,
    State,
    XrcHeader,
)
from ferrule.compat.libfabric._xrc.sharing import SharedPair, SharedPairs


def fields_of(endpoint: Endpoint) -> Fields:
    """What its peer said."""
    return Fields.unpack(endpoint.raw_private_data, endpoint.peer_address)


def remember(answers: Answers, request: Endpoint, data: bytes, target: int | None) -> None:
    if request.machine.port_space is PortSpace.UDP:
        answer = Answer(request.header.pack(data), target)
        answers.keep(request.peer_address.host, fields_of(request), answer, time.monotonic())


class Negotiation:
    """`done` gives the connection. Closing it before that frees everything."""

    port: int  # where this side listens
    answers: Answers
    _inbox: Inbox
    _sentry: Holder
    _original: Endpoint
    _request: Endpoint  # of the half that this side accepts
    _sending: SharedPair
    _peer_queue: int

    def __init__(self, reactor: Reactor, settings: Settings, peer: Address, state: State) -> None:
        self.reactor, self.settings, self.peer = reactor, settings, peer
        self.machine = Machine(state)
        self.done: Task[PlainConnection] = Task(reactor, "", undo=PlainConnection.abort)
        self._held = contextlib.ExitStack()
        self._jobs: list[Job[None]] = []
        self._timer: Timer | None = None
        self._parameters = handshake.parameters(settings)._replace(srq=1)

    def hold(self, resource: ClosableT) -> ClosableT:
        """Until this fails, or the connection ends."""
        self._held.callback(resource.close)
        return resource

    def prepare(self, endpoint: Endpoint) -> None:
        """Makes the receive queue, on the device of this endpoint."""
        depth, size = self.settings.receive_depth, self.settings.max_message_size
        self._inbox = self.hold(Inbox(self.reactor, endpoint.device, depth, size))
        # Only an id is told when its device goes, and the others end with the negotiation.
        self._sentry = self.hold(Holder(self.reactor, XrcHeader()))
        self._sentry.bind(sockaddr.without_port(endpoint.id.local_address))

    def dial(self, source: Address | None, tag: int, data: bytes) -> None:
        self._run(Event.ORIGINAL_UP, self._dial_half(self.peer, source, False, tag, data))

    def accept(self, request: Endpoint, data: bytes) -> None:
        self._original = self._request = self.hold(request)
        self.prepare(request)
        self._limit_time()
        self._run(Event.ORIGINAL_UP, self._accept_half(data))

    def reciprocal_asked(self, request: Endpoint) -> None:
        action = Action.REFUSE_REQUEST
        if request.device_name == self._inbox.device_name:
            action = self._move(Event.RECIPROCAL_ASKED)
        if action is Action.REFUSE_REQUEST:
            request.reject()
        else:
            self._request = self.hold(request)
            self._act(action)

    def close(self) -> None:
        self._handle(Event.FAILURE, Closed(f"gave up connecting with {self.peer}"))

    def _move(self, event: Event) -> Action:
        before = self.machine.state
        action = self.machine.handle(event)
        log.debug(
            "%s: %s, from %s to %s", self.peer, event.name, before.name, self.machine.state.name
        )
        return action

    def _handle(self, event: Event, error: BaseException | None = None) -> None:
        if not self.machine.over:
            self._act(self._move(event), error)

    def _act(self, action: Action, error: BaseException | None = None) -> None:
        if self._timer and self.machine.over:
            self._timer.cancel()
        if action is Action.AWAIT_RECIPROCAL:
            self._limit_time()
        elif action is Action.ACCEPT_REQUEST:
            self._limit_time()
            self._run(Event.RECIPROCAL_UP, self._accept_half(b""))
        elif action is Action.DIAL_BACK:
            self._run(Event.RECIPROCAL_UP, self._dial_back())
        elif action is Action.REPORT_SUCCESS:
            self._succeed()
        elif action is Action.REPORT_FAILURE:
            for job in self._jobs:
                job.cancel()
            self._held.close()
            self.done.fail(error or PeerLost(f"{self.peer} gave up the XRC connection halfway"))

    def _run(self, event: Event, half: Coroutine[Any, None, None]) -> None:
        job: Job[None] = Job(self.reactor, event.name)
        self._jobs.append(job.start_now(half))
        when_finished(
            self.reactor,
            job,
            lambda: self._handle(Event.FAILURE if job.error else event, job.error),
        )

    def _limit_time(self) -> None:
        def expire() -> None:
            doing = self.machine.state.value
            error = PeerLost(
                f"gave up the XRC connection with {self.peer} after {limit:g} s {doing}"
            )
            self._handle(Event.FAILURE, error)

        limit = self.settings.handshake_timeout
        self._timer = self._timer or self.reactor.call_later(limit, expire)

    def _succeed(self) -> None:
        # As in libfabric the target disconnects, so that this cannot overtake a confirmation.
        self._request.close()
        receiving = self._inbox.receives, self._inbox.queue
        sending = self._sending, self._peer_queue
        connection = XrcConnection(
            self._original, *receiving, *sending, self._held.pop_all(), self.settings.max_buffered
        )
        lost = PeerLost(f"lost the connection to {self.peer}: its RDMA device or address has gone")
        self._sentry.when_ended(lambda: connection.lose(lost))
        self.done.complete(connection)

    def _half_is_up(self, endpoint: Endpoint) -> None:
        def released() -> None:
            endpoint.close()
            self._handle(Event.RELEASED)

        if endpoint.machine.port_space is PortSpace.UDP:
            endpoint.close()
        else:
            endpoint.when_ended(lambda: self.reactor.call_soon(released))

    async def _accept_half(self, data: bytes) -> None:
        request = self._request
        asked = fields_of(request)
        target = self.hold(self._inbox.open_target(asked.target))
        self._inbox.target = target.number
        if not asked.target:
            request.attach(target)
        request.header = XrcHeader(asked.answer(self._inbox.queue.number))
        remember(self.answers, request, data, target.number)
        await request.accept(data, self._parameters._replace(qp_num=target.number))
        self._half_is_up(request)

    async def _dial_back(self) -> None:
        asked = fields_of(self._original)
        address = Address(self.peer.host, asked.port)
        source = Address(self._original.local_address.host, 0)
        try:
            await self._dial_half(address, source, True, asked.tag, b"")
        except (ConnectionRefusedError, Dropped) as error:
            raise PeerLost(f"{self.peer} has given up the XRC connection: {error}") from None

    async def _dial_half(
        self, address: Address, source: Address | None, reciprocal: bool, tag: int, data: bytes
    ) -> None:
        fields = Fields(reciprocal, self.port, 0, self._inbox.queue.number, tag)
        stale = 0
        while True:
            endpoint = await self._resolve(address, source, PortSpace.TCP)
            shared = self.hold(await self.reactor.service(SharedPairs).join(endpoint))
            if not shared.target:
                try:
                    await self._connect_pair(endpoint, shared, fields, data)
                    break
                except PeerLost:
                    stale += 1
                    if endpoint.machine.cause is not Cause.STALE or stale == STALE_TRIES:
                        raise
                endpoint.close()
                shared.retire()
                continue
            endpoint.close()
            endpoint = await self._resolve(address, source, PortSpace.UDP)
            endpoint.header = XrcHeader(fields._replace(target=shared.target))
            try:
                await endpoint.connect(data, cm.Parameters(qp_num=shared.pair.number))
                break
            except Dropped:  # the target went with its last holder, and nothing announces that
                endpoint.close()
                shared.retire()
        self._sending, self._peer_queue = shared, fields_of(endpoint).queue
        if not reciprocal:
            self._original = endpoint
        self._half_is_up(endpoint)

    async def _resolve(
        self, address: Address, source: Address | None, space: PortSpace
    ) -> Endpoint:
        tuning = self.settings.tuning
        endpoint = self.hold(Endpoint(self.reactor, XrcHeader(), space, None, tuning=tuning))
        await endpoint.resolve(address, source)
        return endpoint

    async def _connect_pair(
        self, endpoint: Endpoint, shared: SharedPair, fields: Fields, data: bytes
    ) -> None:
        endpoint.header = XrcHeader(fields)
        endpoint.attach(shared.pair)
        await endpoint.connect(data, self._parameters)
        if not endpoint.peer_parameters.qp_num:
            raise ProtocolError(f"{endpoint.peer_address} named no target queue pair")
        endpoint.confirm()
        shared.connected(endpoint.peer_parameters.qp_num)
