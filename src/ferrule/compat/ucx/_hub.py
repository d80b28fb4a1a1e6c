"""An interface's side of the service thread: its listener, its sockets and its endpoints."""

import contextlib
import functools
import ipaddress
import os
import socket
from typing import TYPE_CHECKING, Any

from ferrule._base.address import Address, AddressLike, parse_address
from ferrule._base.errors import Closed, Error, ProtocolError, fresh_copy
from ferrule._base.operation import Operation
from ferrule._base.options import BACKLOG, Buffer, Options
from ferrule._runtime import sockets
from ferrule._runtime.handlers import Handlers
from ferrule._runtime.reactor import Reactor, Timer, get_reactor, log
from ferrule._runtime.tasks import Job, Task, outcome, submit, when_finished
from ferrule.compat.ucx import _frames as frames
from ferrule.compat.ucx._frames import Sockaddr
from ferrule.compat.ucx._matching import Endpoint, Matcher, State, Wire
from ferrule.compat.ucx._sender import STREAM_BACKLOG, Sender
from ferrule.compat.ucx._stream import Stream

if TYPE_CHECKING:
    import asyncio

_UNREAD_ANSWERS = 2 * STREAM_BACKLOG  # more than our own messages can account for
_OVERDRAFT = 4  # times the handlers' backlog, for reading on to an answer that a handler awaits
_IN_HANDSHAKE = (State.WAITING_MAGIC, State.ACCEPTING)


def open_hub(
    address: AddressLike, options: Options, attempts: int, loop: "asyncio.AbstractEventLoop | None"
) -> Task["Hub"]:
    parsed = parse_address(address)
    if parsed.scheme not in (None, "tcp"):
        raise ValueError(f"address {address!r} has the scheme {parsed.scheme!r}; use host:port")
    reactor = get_reactor()

    async def bind() -> Hub:
        sock, *others = await sockets.bind(reactor, parsed, BACKLOG)
        for other in others:  # UCX's peers know each other by one address
            other.close()
        try:
            return Hub(reactor, sock, options, attempts, loop)
        except BaseException:
            sock.close()
            raise

    return Job(reactor, f"listening on {parsed}", undo=Hub.abort_now).start(bind())


@functools.cache
def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def _device_address(address: Sockaddr) -> bytes:
    loopback = None
    if frames.is_loopback(address):
        with contextlib.suppress(OSError):  # the ordinary form works too
            loopback = frames.loopback_id(_boot_id(), os.stat("/proc/self/ns/net").st_ino)
    return frames.pack_device(address, loopback)


class Hub:
    """Methods that return a task are for any thread. The rest are for the service thread."""

    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket,
        options: Options,
        attempts: int,
        loop: "asyncio.AbstractEventLoop | None",
    ) -> None:
        self.address = sockets.address_of(sock.getsockname())
        if "%" in self.address.host or ipaddress.ip_address(self.address.host).is_unspecified:
            raise ValueError(
                f"UCX's peers know each other by address, and cannot use {self.address.host}; "
                "name one address of this host"
            )
        own = Sockaddr.of(self.address.host, self.address.port)
        self.device_address, self.iface_address = _device_address(own), frames.pack_iface(own)
        self.reactor, self.options = reactor, options
        self.matcher = Matcher(own, self, attempts)
        self.handlers = Handlers(reactor, loop, on_room=self._resume_reading)
        self.senders: set[Sender] = set()
        self.closed = False
        self._streams: dict[Wire, Stream] = {}
        self._dials: dict[Wire, Job[None]] = {}
        self._handshakes: dict[Wire, Timer] = {}
        self._paused: set[Wire] = set()
        self._acceptor = sockets.Acceptor(reactor, sock, self._on_client, self._drop_oldest_client)
        reactor.resources.add(self)

    def connect(self, device_address: Buffer, iface_address: Buffer) -> Task[Sender]:
        peer = frames.parse_iface(_as_bytes(device_address), _as_bytes(iface_address))
        self._check_peer(peer, _as_bytes(device_address))
        sender = Sender(self)
        task = sender.connecting = Task(self.reactor, f"connecting to {peer}", undo=Sender.close)
        task.on_cancel = sender.abort_now

        def start() -> None:
            if self.closed:
                task.fail(self._closed_error())
            elif not task.finished:
                self.senders.add(sender)
                self.matcher.connect(sender, peer)

        self.reactor.call_soon(start)
        return task

    def new_endpoint(self) -> Task[Sender]:
        def make() -> Sender:
            if self.closed:
                raise self._closed_error()
            sender = Sender(self)
            self.senders.add(sender)
            self.matcher.give_key(sender)
            return sender

        return submit(self.reactor, "making an endpoint", make, undo=Sender.abort_now)

    def pair(self, sender: Sender, device_address: Buffer, endpoint_address: Buffer) -> Task[None]:
        peer, key = frames.parse_endpoint(_as_bytes(device_address), _as_bytes(endpoint_address))
        self._check_peer(peer, _as_bytes(device_address))

        def start() -> None:
            if sender.error is None:
                if sender.key is None or sender.paired:
                    raise Error(f"this endpoint was connected to {sender.peer}; make another")
                sender.paired = True
                self.matcher.connect_to_endpoint(sender, peer, key)
            if sender.error is not None:
                raise fresh_copy(sender.error)

        return submit(self.reactor, f"connecting to an endpoint at {peer}", start)

    def close(self) -> Task[None]:
        return self._start_closing(wait_for_handler=not self.handlers.called_from_handler)

    def _start_closing(self, *, wait_for_handler: bool) -> Task[None]:
        job: Job[None] = Job(self.reactor, f"closing the interface at {self.address}")
        when_finished(self.reactor, job, self.abort_now)  # also if it is cancelled
        return job.start(self._close(self.handlers.close(wait=wait_for_handler)))

    def _check_peer(self, peer: Sockaddr, device_address: bytes) -> None:
        if frames.is_foreign_loopback(device_address, _device_address(peer)):
            log.warning("%s: the peer listens on another host's loopback, but we dial ours", peer)
        if peer.family != self.matcher.address.family:  # the length of our request would abort it
            raise ValueError(
                f"{peer} is not of the address family of {self.address}; "
                "make an interface of that family"
            )

    def _closed_error(self) -> Closed:
        return Closed(f"the interface at {self.address} is closed")

    async def _close(self, handlers_stopped: Operation[None]) -> None:
        self.closed = True
        self._acceptor.close()
        await outcome(handlers_stopped)
        errors = []
        for closing in [sender.close() for sender in self.senders]:
            try:
                await outcome(closing)
            except OSError as error:
                errors.append(error)
        self.abort_now()
        if errors:
            raise errors[0]

    def abort_now(self) -> None:
        self.closed = True
        self.reactor.resources.discard(self)
        self._acceptor.close()
        self.handlers.close(wait=False)
        for sender in list(self.senders):
            sender.abort_now()
        for wire in list(self._dials):
            self.hang_up(wire)
        for wire in list(self._streams):
            self._streams[wire].close()
            self._on_closed(wire, "the interface was closed")

    def shutdown(self) -> Operation[None]:
        return self._start_closing(wait_for_handler=False)

    def disown(self) -> None:
        """Sockets that the reactor owns need nothing more."""

    def stream_of(self, sender: Sender) -> Stream:
        assert sender.wire is not None
        return self._streams[sender.wire]

    # What the matcher asks for.

    def dial(self, wire: Wire, peer: Sockaddr) -> None:
        job: Job[None] = Job(self.reactor, f"connecting to {peer}")
        self._dials[wire] = job.start(self._dial(wire, Address(peer.host, peer.port)))

    def write(self, wire: Wire, frame: frames.Frame) -> None:
        self._streams[wire].write(frames.pack(frame))

    def hang_up(self, wire: Wire) -> None:
        if job := self._dials.pop(wire, None):
            job.cancel()
        if stream := self._streams.get(wire):
            stream.hang_up()

    def deliver(self, wire: Wire, message: frames.Message) -> None:
        self.handlers.deliver(message.id, message.payload, wire.peer)

    def flushed(self, endpoint: Endpoint, serial: int) -> None:
        assert isinstance(endpoint, Sender)
        endpoint.flushed(serial)

    def advanced(self, endpoint: Endpoint) -> None:
        assert isinstance(endpoint, Sender)
        task, endpoint.connecting = endpoint.connecting, None
        if task is not None:
            task.complete(endpoint)
        self.reactor.call_soon(endpoint.pump)

    def failed(self, endpoint: Endpoint, error: OSError) -> None:
        assert isinstance(endpoint, Sender)
        log.info("%s", error)
        endpoint.failed(error)

    # What the sockets report.

    async def _dial(self, wire: Wire, address: Address) -> None:
        try:
            sock, _ = await sockets.dial(self.reactor, address)
        except OSError as error:
            del self._dials[wire]
            self.matcher.broke(wire, error.with_traceback(None))
        else:
            del self._dials[wire]
            self._attach(wire, sock, inbound=False)
            self.matcher.dialed(wire)

    def _on_client(self, sock: socket.socket, sockaddr: tuple[Any, ...]) -> None:
        wire = Wire(sockets.address_of(sockaddr))
        self._attach(wire, sock, inbound=True)
        self.matcher.accepted(wire)
        limit = self.options.handshake_timeout
        self._handshakes[wire] = self.reactor.call_later(
            limit, lambda: self._refuse(wire, f"it sent no request within {limit:g} s")
        )

    def _drop_oldest_client(self) -> None:
        if wire := next(iter(self._handshakes), None):
            self._refuse(wire, "it had sent no request when descriptors ran out")

    def _attach(self, wire: Wire, sock: socket.socket, *, inbound: bool) -> None:
        parser = frames.Parser(expect_magic=inbound)
        self._streams[wire] = Stream(
            self.reactor,
            sock,
            self.options.peer_timeout,
            on_data=functools.partial(self._on_data, wire, parser),
            on_drained=functools.partial(self._on_drained, wire),
            on_closed=functools.partial(self._on_closed, wire),
        )

    def _on_data(self, wire: Wire, parser: frames.Parser, data: bytes) -> None:
        parser.feed(data)
        brought_messages = False
        try:
            while (frame := parser.next_frame()) is not None:
                brought_messages = brought_messages or isinstance(frame, frames.Message)
                self.matcher.received(wire, frame)
            if self._streams[wire].backlog > _UNREAD_ANSWERS:
                raise ProtocolError("it keeps asking and does not read the answers")
        except Error as error:
            self._refuse(wire, str(error))
            return
        if wire.state not in _IN_HANDSHAKE and (timer := self._handshakes.pop(wire, None)):
            timer.cancel()
        if brought_messages and self.handlers.full:
            self._paused.add(wire)
            self.regulate(wire)

    def _on_drained(self, wire: Wire) -> None:
        if isinstance(wire.endpoint, Sender):
            wire.endpoint.pump()

    def _on_closed(self, wire: Wire, reason: str) -> None:
        self.matcher.lost(wire, reason)
        self._discard(wire)

    def _refuse(self, wire: Wire, reason: str) -> None:
        error = ProtocolError(f"ended the connection with {wire.peer}: {reason}")
        log.warning("%s", error)
        self.matcher.broke(wire, error)
        self._discard(wire)

    def _discard(self, wire: Wire) -> None:
        self._paused.discard(wire)
        if timer := self._handshakes.pop(wire, None):
            timer.cancel()
        if stream := self._streams.pop(wire, None):
            stream.close()

    def regulate(self, wire: Wire | None) -> None:
        """The protocol has no flow control, so a full backlog is pushed back by not reading.

        An answer that a handler waits for is behind the peer's messages, so then we read on.
        """
        if wire not in self._paused:
            return
        assert wire is not None
        sender, reading = wire.endpoint, False
        if isinstance(sender, Sender) and sender.handler_is_waiting():
            reading = self.handlers.backlog < _OVERDRAFT * self.handlers.limit
            if not reading:
                sender.give_up_handler_wait()
        self._streams[wire].pause(not reading)

    def _resume_reading(self) -> None:
        while self._paused and not self.handlers.full:
            self._streams[self._paused.pop()].pause(False)


def _as_bytes(data: Buffer) -> bytes:
    return memoryview(data).tobytes()
