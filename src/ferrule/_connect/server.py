"""The server's side of the handshake, and the listener that runs it over TCP.

The transport is settled before the application sees a request. So accepting is one record, and a
client that stalls holds up nobody.
"""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from ferrule._base.address import Address
from ferrule._base.errors import (
    AuthenticationError,
    Error,
    PeerLost,
    TransportUnavailable,
    printable,
)
from ferrule._base.options import MAX_PRIVATE_DATA, Options
from ferrule._connect.handshake import Handshake, encryption, reason_of, upgrade_to
from ferrule._protocol.handshake import (
    ACCEPT,
    HELLO,
    INVITE,
    JOINED,
    PASS,
    REFUSE,
    REJECT,
    TRANSPORT_CODES,
    VERSION,
    VERSION_REMEDY,
    Hello,
    Refusal,
    VersionMismatch,
    decode_note,
    describe_versions,
    encode_note,
    versions_in,
)
from ferrule._runtime import sockets
from ferrule._runtime.listening import Listener, PendingRequest
from ferrule._runtime.reactor import READABLE, Reactor, Timer, log
from ferrule._runtime.tasks import Job, outcome
from ferrule._runtime.throttle import ThrottledWarning
from ferrule._transports.opening import Opened
from ferrule._transports.tcp import keep_alive

C = TypeVar("C")

# When there is no room, a client that has had this long to finish its handshake makes way.
_CROWDED_HANDSHAKE_TIMEOUT = 0.25


class _Server(Handshake):
    step = "waiting for its hello"

    async def run(self) -> Hello:
        hello = await self._hear_hello()
        if self.options.uses_tls:
            self.say(HELLO, self.hello_before_tls())
            self.step = f"waiting for its proof of {self.credential}"
            await encryption().start_tls(self)
            await encryption().hear_terms(self)
            hello = await self._hear_hello()
        self.say(HELLO, self.own_hello())
        if hello.transports == ("rdma",) and "rdma" in self.options.transports:
            # The client's demand admits software devices on this side too.
            self.options = self.options._replace(transports=hello.transports)
        for name in hello.transports:
            if await self._settle_on(name):
                return hello
        self._refuse(Refusal.TRANSPORT, TransportUnavailable(self.no_transport()))

    async def _hear_hello(self) -> Hello:
        _, body = await self.hear(HELLO)
        oldest, newest = versions_in(body)
        if not oldest <= VERSION <= newest:
            mismatch = VersionMismatch(
                f"the server speaks wire version {VERSION} and the client "
                f"{describe_versions(oldest, newest)}; {VERSION_REMEDY}"
            )
            self._refuse(Refusal.VERSION, mismatch)
        hello = Hello.decode(body)
        if difference := self.unequal_protection(hello):
            self._refuse(Refusal.SECRET, AuthenticationError(difference))
        return hello

    async def _settle_on(self, name: str) -> bool:
        code = TRANSPORT_CODES[name]
        if name not in self.options.transports:
            return self._pass(name, "the listener's address or transports leave it out")
        if name == "tcp":
            return True
        if name == "shm" and self.shm_obstacle:
            return self._pass(name, self.shm_obstacle)
        self.step = f"setting up {name}"
        try:
            upgrade = upgrade_to(name)  # importing it takes a descriptor
            if obstacle := upgrade.obstacle(self.options):
                return self._pass(name, obstacle)
            invitation = await upgrade.invite(self.info_for(name))
        except OSError as error:
            return self._pass(name, reason_of(error))
        try:
            self.say(INVITE, encode_note(code, invitation.details))
            kind, body = await self.hear(JOINED, PASS)
            if kind is PASS:
                self.passed_over[name] = f"at the client: {printable(decode_note(body)[1])}"
                return False
            try:
                self.stream = await outcome(invitation.stream)
            except OSError as error:
                return self._pass(name, reason_of(error))
            return True
        finally:
            invitation.close()
            made = invitation.stream
            if self.stream is None and made.finished and made.error is None:
                made.value.close()

    def _pass(self, name: str, reason: str) -> bool:
        self.passed_over[name] = reason
        self.say(PASS, encode_note(TRANSPORT_CODES[name], reason.encode()[:400]))
        return False

    def _refuse(self, why: Refusal, error: Error) -> NoReturn:
        self.say(REFUSE, encode_note(why, str(error).encode()[:400]))
        self.send_last()
        raise error


class _TcpRequest(PendingRequest[C]):
    max_accept_data = max_reject_data = MAX_PRIVATE_DATA

    def __init__(self, listener: "TcpListener[C]", server: _Server, hello: Hello) -> None:
        super().__init__(listener, server.peer_address, hello.private_data)
        self._finish, self._server, self._hello = listener.finish, server, hello
        self.peer_certificate, self.forwarded = server.peer_certificate, server.forwarded
        self.peer_der = server.peer_der

    def wait_for_answer(self) -> None:
        """Until then the client has nothing to say, so anything at all means that it has gone."""
        if self._server.sock.fileno() >= 0 and self in self.listener.unanswered:
            self.listener.reactor.watch(self._server.sock.fileno(), READABLE, self._check)
            with contextlib.suppress(PeerLost):
                self._server.flush()

    def _check(self) -> None:
        with contextlib.suppress(PeerLost):
            if not self._server.read():
                return
        self._stop_watching().close()
        self.withdraw(PeerLost(f"{self.peer_address} gave up before it was answered"))

    def _stop_watching(self) -> _Server:
        self.listener.reactor.unwatch(self._server.sock.fileno())
        return self._server

    async def send_accept(self, private_data: bytes) -> C:
        server = self._stop_watching()
        try:
            name = "tcp" if server.stream is None else server.stream.name
            server.say(ACCEPT, encode_note(TRANSPORT_CODES[name], private_data))
            server.flush()
            return self._finish(server.conclude(self._hello, self.private_data))
        finally:
            server.close()

    def send_reject(self, private_data: bytes) -> None:
        with contextlib.closing(self._stop_watching()) as server, contextlib.suppress(PeerLost):
            server.say(REJECT, encode_note(0, private_data))
            server.flush()


class TcpListener(Listener[C], Generic[C]):
    """At most `backlog` clients are in a handshake or waiting; the kernel queues as many more."""

    def __init__(
        self,
        reactor: Reactor,
        socks: list[socket.socket],
        scheme: str | None,
        backlog: int,
        options: Options,
        finish: Callable[[Opened], C],
        discard: Callable[[C], None],
    ) -> None:
        super().__init__(reactor, sockets.address_of(socks[0].getsockname(), scheme), backlog)
        self.finish, self._discard, self._options = finish, discard, options
        self._handshakes: dict[Job[None], tuple[float, _Server]] = {}  # oldest first
        self._timer: Timer | None = None
        self._short_of_descriptors = False
        self._warnings: dict[type, ThrottledWarning] = {
            kind: ThrottledWarning() for kind in (AuthenticationError, VersionMismatch)
        }
        self._acceptor = sockets.Acceptor(reactor, socks, self._on_client, self._on_exhausted)

    def discard(self, connection: C) -> None:
        self._discard(connection)

    def stop_listening(self) -> None:
        self._acceptor.close()
        if self._timer is not None:
            self._timer.cancel()
        while self._handshakes:
            self._handshakes.popitem()[0].cancel()

    def room_changed(self) -> None:
        if len(self._handshakes) + len(self.requests.items) < self.backlog:
            self._acceptor.resume()
        else:
            self._acceptor.pause()

    def _on_client(self, sock: socket.socket, sockaddr: tuple[Any, ...]) -> None:
        peer, options = sockets.address_of(sockaddr), self._options
        server = _Server(self.reactor, sock, peer, options, is_server=True)
        job: Job[None] = Job(self.reactor, "")
        if job.start_now(self._run_handshake(job, server)).finished:
            return
        log.debug("%s: connecting to %s", peer, self.address)
        self._handshakes[job] = time.monotonic(), server
        if self._timer is None:
            self._timer = self.reactor.call_later(_CROWDED_HANDSHAKE_TIMEOUT / 2, self._expire)
        self.room_changed()

    async def _run_handshake(self, job: Job[None], server: _Server) -> None:
        try:
            request = _TcpRequest(self, server, await server.run())
        except BaseException as error:
            server.close()
            if not isinstance(error, OSError):
                raise
            warning = self._warnings.get(type(error))
            report = log.info if warning is None else warning.log
            report("%s: turned away: %s", server.peer_address, error)
        else:
            self.announce(request)
            # A call that is waiting in accept() answers first, and saves a packet.
            if request in self.unanswered:
                self.reactor.call_soon(request.wait_for_answer)
        finally:
            if self._handshakes.pop(job, None):
                self.room_changed()

    def _on_exhausted(self) -> None:
        self._short_of_descriptors = True

    def _expire(self) -> None:
        if_silent = self._options.handshake_timeout
        crowded = len(self._handshakes) + len(self.requests.items) >= self.backlog
        if self._short_of_descriptors or (crowded and self._acceptor.has_clients()):
            if_silent = min(if_silent, _CROWDED_HANDSHAKE_TIMEOUT)
        self._short_of_descriptors = False
        now = time.monotonic()
        for job, (since, server) in list(self._handshakes.items()):
            # Those that have said hello are not a silent crowd, so they get their full time.
            limit = if_silent if server.step == _Server.step else self._options.handshake_timeout
            if now - since >= limit:
                log.info("%s: timed out after %.2g s %s", server.peer_address, limit, server.step)
                del self._handshakes[job]
                job.cancel()
        self._timer = None
        if self._handshakes:
            self._timer = self.reactor.call_later(_CROWDED_HANDSHAKE_TIMEOUT / 2, self._expire)
        self.room_changed()


async def open_tcp_listener(
    reactor: Reactor,
    address: Address,
    backlog: int,
    options: Options,
    finish: Callable[[Opened], C],
    discard: Callable[[C], None],
) -> Listener[C]:
    if options.uses_tls:
        encryption().require_openssl()
    if "tcp" not in options.transports:
        obstacles = [upgrade_to(name).obstacle(options) for name in options.transports]
        if all(obstacles):
            raise TransportUnavailable(f"cannot listen on {address}: {obstacles[0]}")
    socks = await sockets.bind(reactor, address, backlog, dualstack_ipv6=options.dualstack_ipv6)
    for sock in socks:
        keep_alive(sock.fileno(), options.peer_timeout)  # accepted sockets inherit it
    return TcpListener(reactor, socks, address.scheme, backlog, options, finish, discard)
