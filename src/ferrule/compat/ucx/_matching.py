"""Which socket serves which endpoint in UCX's TCP transport.

An endpoint sends; a wire is a socket. Each side numbers the endpoints that it makes to a peer,
and the two with the same number share one wire. A wire with no endpoint only receives.
"""

import enum
import logging
from collections import Counter
from typing import Protocol

from ferrule._base.errors import Closed, PeerLost, ProtocolError
from ferrule._protocol.simultaneous import Verdict, judge
from ferrule.compat.ucx._frames import (
    Flush,
    Flushed,
    Frame,
    Keepalive,
    Magic,
    Message,
    Request,
    Signal,
    Sockaddr,
    UnknownSignal,
)

log = logging.getLogger("ferrule")

CONNECT_ATTEMPTS = 25


class State(enum.Enum):
    CLOSED = "closed"
    CONNECTING = "connecting"
    WAITING_ACK = "waiting for the acknowledgement"
    WAITING_MAGIC = "waiting for the magic number"
    ACCEPTING = "accepting"
    HELD = "held"  # lost a simultaneous connect; closing it now would make its dialer retry
    CONNECTED = "connected"


# Every state may also move to CLOSED.
TRANSITIONS = {
    State.CLOSED: {State.CONNECTING, State.WAITING_MAGIC},
    State.CONNECTING: {State.WAITING_ACK, State.CONNECTED},  # endpoint to endpoint has no ACK
    State.WAITING_ACK: {State.CONNECTED},
    State.WAITING_MAGIC: {State.ACCEPTING},
    State.ACCEPTING: {State.CONNECTED, State.HELD},
    State.HELD: set(),
    State.CONNECTED: {State.WAITING_ACK},  # a later endpoint asks to send on the peer's socket
}


class Wire:
    def __init__(self, peer: object) -> None:
        self.peer = peer  # for people to read
        self.state = State.CLOSED
        self.pair: tuple[Sockaddr, int] | None = None
        self.to_endpoint = False
        self.peer_sends = False
        self.endpoint: Endpoint | None = None


class Endpoint:
    def __init__(self, key: int | None = None) -> None:
        self.key = key  # only in endpoint-to-endpoint mode
        self.pair: tuple[Sockaddr, int] | None = None
        self.wire: Wire | None = None
        self.held: Wire | None = None
        self.attempts = 0
        self.ended = False

    @property
    def connected(self) -> bool:
        """Nothing may be sent before this, which is why a lost socket loses no message."""
        return self.wire is not None and self.wire.state is State.CONNECTED


class Driver(Protocol):
    """The sockets and the application, as `Matcher` sees them. No call may re-enter it."""

    def dial(self, wire: Wire, peer: Sockaddr) -> None:
        """Leads to `dialed` or `broke`."""

    def write(self, wire: Wire, frame: Frame) -> None: ...

    def hang_up(self, wire: Wire) -> None:
        """What was written still leaves, and messages still arrive until the peer hangs up."""

    def deliver(self, wire: Wire, message: Message) -> None: ...

    def flushed(self, endpoint: Endpoint, serial: int) -> None: ...

    def advanced(self, endpoint: Endpoint) -> None:
        """It has a socket now, and may be connected."""

    def failed(self, endpoint: Endpoint, error: OSError) -> None: ...


class Matcher:
    def __init__(self, address: Sockaddr, driver: Driver, attempts: int = CONNECT_ATTEMPTS) -> None:
        self.address = address
        self.driver = driver
        self.attempts = attempts
        self._numbers: Counter[Sockaddr] = Counter()
        self._next_key = 3
        self._by_pair: dict[tuple[Sockaddr, int], Endpoint] = {}
        self._by_key: dict[int, Endpoint] = {}
        self._unmatched: dict[tuple[Sockaddr, int], Wire] = {}

    def connect(self, endpoint: Endpoint, peer: Sockaddr) -> None:
        endpoint.pair = pair = (peer, self._numbers[peer])
        self._numbers[peer] += 1
        if peer == self.address:  # its two ends would be taken for a simultaneous connect
            self._dial(endpoint)
            return
        self._by_pair[pair] = endpoint
        if wire := self._unmatched.pop(pair, None):
            endpoint.wire, wire.endpoint = wire, endpoint
            self._move(wire, State.WAITING_ACK)
            self.driver.write(wire, Request(self.address, pair[1]))
            self.driver.advanced(endpoint)
        else:
            self._dial(endpoint)

    def give_key(self, endpoint: Endpoint) -> None:
        """Makes it an endpoint that connects to another endpoint."""
        endpoint.key = self._next_key
        self._by_key[self._next_key] = endpoint
        self._next_key += 2

    def connect_to_endpoint(self, endpoint: Endpoint, peer: Sockaddr, key: int) -> None:
        if endpoint.pair is not None:  # the peer's request came first
            if endpoint.pair[0] != peer:
                error = ProtocolError(f"{endpoint.pair[0]} took the endpoint meant for {peer}")
                self.abort(endpoint)
                self.driver.failed(endpoint, error)
            return
        endpoint.pair = (peer, key)
        if self.address.rank <= peer.rank:
            self._by_key.pop(endpoint.key or 0, None)
            self._dial(endpoint)

    def close(self, endpoint: Endpoint) -> None:
        """Nothing more will be sent. A wire on which the peer sends, or may, stays open."""
        wire = endpoint.wire
        if wire is not None and wire.state is State.WAITING_ACK:
            # The peer may be sending here already. Its acknowledgement will tell.
            endpoint.ended = True
        elif wire is not None and wire.peer_sends and not wire.to_endpoint:
            self._forget(endpoint)
            assert wire.pair is not None
            self._unmatched[wire.pair] = wire
            self.driver.write(wire, Signal.FIN)
        else:
            self.abort(endpoint)

    def abort(self, endpoint: Endpoint) -> None:
        if wire := self._forget(endpoint):
            self._close_wire(wire)

    def accepted(self, wire: Wire) -> None:
        self._move(wire, State.WAITING_MAGIC)

    def dialed(self, wire: Wire) -> None:
        assert wire.endpoint is not None and wire.pair is not None
        request = Request.for_endpoint if wire.to_endpoint else Request
        self._move(wire, State.CONNECTED if wire.to_endpoint else State.WAITING_ACK)
        self.driver.write(wire, Magic())
        self.driver.write(wire, request(self.address, wire.pair[1]))
        self.driver.advanced(wire.endpoint)

    def broke(self, wire: Wire, error: OSError) -> None:
        """It could not be dialed, or may not be used further. Its endpoint fails."""
        if (endpoint := wire.endpoint) is None:
            self._close_wire(wire)
            return
        reported = endpoint.ended
        self.abort(endpoint)
        if not reported:
            self.driver.failed(endpoint, error)

    def lost(self, wire: Wire, reason: str) -> None:
        endpoint = wire.endpoint
        if endpoint is None or endpoint.ended or wire.state is not State.WAITING_ACK:
            self.broke(wire, PeerLost(f"lost the connection to {wire.peer}: {reason}"))
        elif endpoint.attempts < self.attempts:
            self._close_wire(wire)
            self._dial(endpoint)
        else:
            what = f"it dropped all {self.attempts} attempts; check that it speaks UCX's TCP"
            self.broke(wire, TimeoutError(f"timed out connecting to {wire.peer}: {what}"))

    def received(self, wire: Wire, frame: Frame) -> None:
        """Raises ProtocolError, after which the caller reports that the wire `broke`."""
        state = wire.state
        if state is State.CLOSED:
            if wire.peer_sends and isinstance(frame, Message):
                self.driver.deliver(wire, frame)
        elif isinstance(frame, UnknownSignal):
            log.warning("%s: ignored the unknown event %d", wire.peer, frame.event)
        elif isinstance(frame, Magic):
            self._move(wire, State.ACCEPTING)
        elif isinstance(frame, Request):
            self._requested(wire, frame)
        elif isinstance(frame, Signal):
            self._signalled(wire, frame)
        elif state is not State.CONNECTED and not wire.peer_sends:
            raise ProtocolError(f"it sent data while the connection was {state.value}")
        elif isinstance(frame, Message):
            self.driver.deliver(wire, frame)
        elif isinstance(frame, Flush):
            self.driver.write(wire, Flushed(frame.serial))
        elif not isinstance(frame, Keepalive) and wire.endpoint is not None:
            self.driver.flushed(wire.endpoint, frame.serial)

    def _requested(self, wire: Wire, request: Request) -> None:
        pair = (request.sender, request.number)
        if request.unknown_flags:
            log.warning("%s: ignored the unknown flags %#x", wire.peer, request.unknown_flags)
        if wire.state is not State.ACCEPTING:
            self._requested_again(wire, request)
            return
        if request.sender.family != self.address.family:
            raise ProtocolError(f"it listens at {request.sender}, in another address family")
        wire.pair, wire.peer, wire.to_endpoint = pair, request.sender, request.to_endpoint
        if request.sender == self.address:
            self._accept(wire, None if request.to_endpoint else Signal.ACK)
        elif request.to_endpoint:
            self._accept_for_endpoint(wire, request)
        elif endpoint := self._by_pair.get(pair):
            self._crossed(endpoint, wire, higher=self.address.rank > request.sender.rank)
        elif pair in self._unmatched:
            log.debug("%s: connection %d has a socket already", wire.peer, request.number)
            self._close_wire(wire)
        else:
            self._unmatched[pair] = wire
            self._accept(wire, Signal.ACK)

    def _requested_again(self, wire: Wire, request: Request) -> None:
        if (request.sender, request.number) != wire.pair or request.to_endpoint != wire.to_endpoint:
            raise ProtocolError("it sent a request that belongs to another connection")
        if wire.state is State.CONNECTED and not wire.to_endpoint:
            wire.peer_sends = True
            self.driver.write(wire, Signal.ACK)

    def _crossed(self, endpoint: Endpoint, wire: Wire, *, higher: bool) -> None:
        verdict = judge(higher=higher, settled=endpoint.connected)
        log.debug("%s: dialed us as we dialed it: %s", wire.peer, verdict.value)
        if verdict is Verdict.DROP:
            self._close_wire(wire)
        elif verdict is Verdict.HOLD:
            self._release_held(endpoint)
            endpoint.held = wire
            self._move(wire, State.HELD)
        else:
            assert endpoint.wire is not None
            self._close_wire(endpoint.wire)
            endpoint.wire, wire.endpoint = wire, endpoint
            self._accept(wire, Signal.ACK_WITH_REQUEST)
            self._connected(endpoint)

    def _accept_for_endpoint(self, wire: Wire, request: Request) -> None:
        if request.sender.rank > self.address.rank:
            raise ProtocolError("it dialed an endpoint, which only the lower address may do")
        endpoint = self._by_key.get(request.number)
        if endpoint is None or (endpoint.pair and endpoint.pair[0] != request.sender):
            raise Closed(f"it asked for the endpoint {request.number}, which is gone or not its")
        del self._by_key[request.number]
        endpoint.pair, endpoint.wire, wire.endpoint = wire.pair, wire, endpoint
        self._accept(wire, None)
        self._connected(endpoint)

    def _accept(self, wire: Wire, answer: Signal | None) -> None:
        wire.peer_sends = True
        self._move(wire, State.CONNECTED)
        if answer is not None:
            self.driver.write(wire, answer)

    def _signalled(self, wire: Wire, signal: Signal) -> None:
        waiting = wire.state is State.WAITING_ACK and signal is not Signal.FIN
        if wire.to_endpoint or not (waiting or wire.state is State.CONNECTED):
            raise ProtocolError(f"it sent {signal.name} when none was due")
        if signal is not Signal.ACK:
            wire.peer_sends = signal is Signal.ACK_WITH_REQUEST
        if waiting:
            assert wire.endpoint is not None
            self._move(wire, State.CONNECTED)
            self._connected(wire.endpoint)
        elif wire.endpoint is None and not wire.peer_sends:
            self._close_wire(wire)

    def _connected(self, endpoint: Endpoint) -> None:
        self._release_held(endpoint)
        if endpoint.ended:
            self.close(endpoint)
        else:
            self.driver.advanced(endpoint)

    def _dial(self, endpoint: Endpoint) -> None:
        assert endpoint.pair is not None
        endpoint.attempts += 1
        endpoint.wire = wire = Wire(endpoint.pair[0])
        wire.pair, wire.endpoint = endpoint.pair, endpoint
        wire.to_endpoint = wire.peer_sends = endpoint.key is not None
        self._move(wire, State.CONNECTING)
        self.driver.dial(wire, endpoint.pair[0])

    def _forget(self, endpoint: Endpoint) -> Wire | None:
        endpoint.ended = True
        self._release_held(endpoint)
        if endpoint.key is not None:
            self._by_key.pop(endpoint.key, None)
        elif endpoint.pair is not None:
            self._by_pair.pop(endpoint.pair, None)
        wire, endpoint.wire = endpoint.wire, None
        if wire is not None:
            wire.endpoint = None
        return wire

    def _release_held(self, endpoint: Endpoint) -> None:
        held, endpoint.held = endpoint.held, None
        if held is not None:
            self._close_wire(held)

    def _close_wire(self, wire: Wire) -> None:
        if wire.state is State.CLOSED:
            return
        if wire.pair is not None and self._unmatched.get(wire.pair) is wire:
            del self._unmatched[wire.pair]
        wire.endpoint = None
        self._move(wire, State.CLOSED)
        self.driver.hang_up(wire)

    def _move(self, wire: Wire, state: State) -> None:
        assert state is State.CLOSED or state in TRANSITIONS[wire.state], (wire.state, state)
        log.debug("%s <-> %s: %s -> %s", self.address, wire.peer, wire.state.value, state.value)
        wire.state = state
