"""UCX's socket connection manager: a request, an answer and a confirmation on one TCP socket.

Each step waits for the one before. A real server aborts on a confirmation that comes early.
"""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

from ferrule._base.address import Address
from ferrule._base.errors import PeerLost, ProtocolError, Rejected, printable
from ferrule._base.options import Options
from ferrule._runtime import sockets
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import READABLE, Reactor, log
from ferrule._runtime.tasks import Job, outcome, readable, when_finished
from ferrule._transports.rdma.private_data import Checked
from ferrule._transports.rdma.tuning import Tuning
from ferrule._transports.tcp import keep_alive
from ferrule.compat.ucx._frames import (
    SOCKCM_HEADER,
    SOCKCM_MAX_DATA,
    SOCKCM_REJECTED,
    pack_sockcm,
)
from ferrule.compat.ucx._session import Session, SessionRequest

MAX_PRIVATE_DATA = SOCKCM_MAX_DATA


def _send(sock: socket.socket, private_data: bytes = b"", status: int = 0) -> None:
    """An empty send buffer always has room for one message. The next read reports a failure."""
    with contextlib.suppress(OSError):
        sock.sendall(pack_sockcm(private_data, status), socket.MSG_NOSIGNAL)


def _read(sock: socket.socket, size: int, peer: Address) -> bytes | None:
    """None if nothing has arrived."""
    try:
        return sock.recv(size)
    except BlockingIOError:
        return None
    except OSError as error:
        raise PeerLost(f"lost the connection to {peer}: {error.strerror}") from None


async def _read_exactly(sock: socket.socket, size: int, peer: Address, what: str) -> bytes:
    data = b""
    while len(data) < size:
        if (more := _read(sock, size - len(data), peer)) is None:
            await readable(sock.fileno())
        elif more:
            data += more
        else:
            raise PeerLost(f"{peer} hung up before it had sent its {what}")
    return data


async def _receive(sock: socket.socket, peer: Address, what: str) -> bytes:
    header = await _read_exactly(sock, SOCKCM_HEADER.size, peer, what)
    size, status = SOCKCM_HEADER.unpack(header)
    if size > MAX_PRIVATE_DATA:
        raise ProtocolError(
            f"the {what} from {peer} claims {size} bytes but at most {MAX_PRIVATE_DATA} fit; "
            "check that it speaks UCX's socket connection manager"
        )
    data = await _read_exactly(sock, size, peer, what)
    if status == SOCKCM_REJECTED and what == "answer":
        reason = f": {printable(data)}" if data else ""
        raise Rejected(f"{peer} rejected the connection{reason}", data)
    if status:
        raise ProtocolError(f"the {what} from {peer} has the error status {status}")
    return data


def _has_hung_up(sock: socket.socket, peer: Address) -> bool:
    """For when the peer has nothing to say."""
    if data := _read(sock, 1, peer):
        raise ProtocolError(f"{peer} sent data out of turn")
    return data is not None


class _Session(Session):
    transport = "tcp"

    def __init__(
        self, reactor: Reactor, sock: socket.socket, peer: Address, data: bytes, *, confirmed: bool
    ) -> None:
        local = sockets.address_of(sock.getsockname(), "tcp")
        super().__init__(reactor, local, peer, data, confirmed=confirmed)
        self._sock = sock
        reactor.watch(sock.fileno(), READABLE, self._on_readable)

    def send_confirm(self) -> None:
        _send(self._sock)

    def send_disconnect(self) -> None:
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def release(self) -> None:
        self.reactor.unwatch(self._sock.fileno())
        self._sock.close()

    def _on_readable(self) -> None:
        try:
            if _has_hung_up(self._sock, self.peer_address):
                early = PeerLost(f"{self.peer_address} hung up before we had confirmed")
                self.end(None if self.confirmed else early)
        except OSError as error:
            self.end(error.with_traceback(None))


class _Request(SessionRequest):
    max_accept_data = max_reject_data = MAX_PRIVATE_DATA

    def __init__(
        self, listener: "_Listener", sock: socket.socket, peer: Address, data: bytes
    ) -> None:
        super().__init__(listener, peer, data)
        self._sock, self._confirm_timeout = sock, listener.options.handshake_timeout
        listener.reactor.watch(sock.fileno(), READABLE, self._on_readable)

    async def send_accept(self, private_data: bytes) -> Session:
        reactor, sock, peer = self.listener.reactor, self._sock, self.peer_address
        reactor.unwatch(sock.fileno())
        _send(sock, private_data)
        job: Job[bytes] = Job(reactor, f"waiting for {peer} to confirm (handshake_timeout)")
        try:
            await outcome(job.start(_receive(sock, peer, "confirmation")), self._confirm_timeout)
            return _Session(reactor, sock, peer, self.private_data, confirmed=True)
        except BaseException:
            reactor.call_soon(sock.close)  # once the job has let go of it
            raise

    def send_reject(self, private_data: bytes) -> None:
        _send(self._sock, private_data, SOCKCM_REJECTED)
        self._release()

    def _on_readable(self) -> None:
        try:
            if _has_hung_up(self._sock, self.peer_address):
                raise PeerLost(f"{self.peer_address} hung up before it was answered")
        except OSError as error:
            log.info("%s", error)
            self._release()
            self.withdraw(error.with_traceback(None))

    def _release(self) -> None:
        self.listener.reactor.unwatch(self._sock.fileno())
        self._sock.close()


class _Listener(Listener[Session]):
    def __init__(
        self, reactor: Reactor, socks: list[socket.socket], options: Options, backlog: int
    ) -> None:
        super().__init__(reactor, sockets.address_of(socks[0].getsockname(), "tcp"), backlog)
        self.options = options
        self._handshakes: dict[socket.socket, Job[bytes]] = {}
        self._acceptor = sockets.Acceptor(reactor, socks, self._on_client, self._drop_oldest)

    def stop_listening(self) -> None:
        self._acceptor.close()
        for job in self._handshakes.values():
            job.cancel()

    def discard(self, connection: Session) -> None:
        connection.end()

    def room_changed(self) -> None:
        if self.full:
            self._acceptor.pause()
        else:
            self._acceptor.resume()

    def _on_client(self, sock: socket.socket, sockaddr: tuple[Any, ...]) -> None:
        keep_alive(sock.fileno(), self.options.peer_timeout)
        peer = sockets.address_of(sockaddr, "tcp")
        job: Job[bytes] = Job(self.reactor, f"waiting for the request of {peer}")
        self._handshakes[sock] = job.start(_receive(sock, peer, "request"))
        limit = self.options.handshake_timeout

        def expire() -> None:
            log.info("%s: it sent no request within %g s", peer, limit)
            job.cancel()

        def received() -> None:
            timer.cancel()
            del self._handshakes[sock]
            if job.error is None:
                self.announce(_Request(self, sock, peer, job.value))
            else:
                log.info("%s: turned away: %s", peer, job.error)
                self.reactor.call_soon(sock.close)  # once the job has let go of it

        timer = self.reactor.call_later(limit, expire)
        when_finished(self.reactor, job, received)

    def _drop_oldest(self) -> None:
        if job := next(iter(self._handshakes.values()), None):
            job.cancel()


async def open_listener(
    reactor: Reactor, address: Address, options: Options, backlog: int
) -> Listener[Session]:
    return _Listener(reactor, await sockets.bind(reactor, address, backlog), options, backlog)


async def dial(
    reactor: Reactor,
    address: Address,
    options: Options,
    tuning: Tuning,
    private_data: Checked,
    source: Address | None,
    set_step: Callable[[str], None],
) -> Session:
    if not isinstance(private_data, bytes):
        raise TypeError("private_data can be a function of the device only with rdma://")
    sock, reached = await sockets.dial(reactor, address, source, set_step)
    try:
        keep_alive(sock.fileno(), options.peer_timeout)
        peer = Address(reached.host, reached.port, "tcp")
        set_step(f"waiting for {peer} to accept")
        _send(sock, private_data)
        return _Session(reactor, sock, peer, await _receive(sock, peer, "answer"), confirmed=False)
    except BaseException:
        sock.close()
        raise
