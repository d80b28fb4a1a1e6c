"""Resolving names, listening and dialing, without blocking the service thread."""

import errno
import os
import select
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from ferrule._base.address import Address
from ferrule._base.errors import nobody_listening
from ferrule._base.operation import Operation
from ferrule._runtime.reactor import READABLE, Reactor, Timer, log
from ferrule._runtime.tasks import outcome, writable

_STREAM = socket.SOCK_STREAM | socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC
_RETRY_DELAY = 0.05

# A resolved address, as the socket module takes it: a family, and a sockaddr.
Endpoint: TypeAlias = tuple[int, tuple[Any, ...]]


def address_of(sockaddr: tuple[Any, ...], scheme: str | None = None) -> Address:
    host = sockaddr[0]
    if len(sockaddr) == 4:
        if sockaddr[3] and "%" not in host:
            host = f"{host}%{sockaddr[3]}"
        if "." in host:
            host = host.removeprefix("::ffff:")
    return Address(host, sockaddr[1], scheme)


async def resolve(address: Address) -> list[Endpoint]:
    """In a job. IPv4 comes first, so that both sides read `localhost` alike."""
    if _is_ipv4(address.host):
        return [(socket.AF_INET, (address.host, address.port))]
    return await _ask_resolver(address)


def _is_ipv4(checked_host: str) -> bool:
    return checked_host.replace(".", "").isdecimal() and checked_host.isascii()


async def _ask_resolver(address: Address) -> list[Endpoint]:
    def look_up(flags: int) -> list[Endpoint]:
        host = address.host.encode() if address.host.isascii() else address.host
        found = socket.getaddrinfo(host, address.port, type=socket.SOCK_STREAM, flags=flags)
        return sorted(((row[0], row[4]) for row in found), key=lambda endpoint: endpoint[0])

    def look_up_name() -> None:
        try:
            answer.succeed(look_up(0))
        except (OSError, UnicodeError) as error:
            code, reason = error.args if isinstance(error, OSError) else (0, error)
            answer.fail(socket.gaierror(code, f"cannot resolve {address.host!r}: {reason}"))

    try:
        return look_up(socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        answer: Operation[list[Endpoint]] = Operation()
    threading.Thread(target=look_up_name, name="ferrule-resolve", daemon=True).start()
    return await outcome(answer)


def new_socket(reactor: Reactor, family: int) -> socket.socket:
    return reactor.own(socket.socket(family, _STREAM))


async def bind(reactor: Reactor, address: Address, backlog: int) -> socket.socket:
    """In a job: a listening socket. An error keeps its errno."""
    family, sockaddr = (await resolve(address))[0]
    sock = new_socket(reactor, family)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        sock.bind(sockaddr)
        sock.listen(min(backlog, 65535))
    except OSError as error:
        sock.close()
        raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None
    return sock


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None = None,
) -> tuple[socket.socket, Address]:
    """In a job: a socket connected to the first of the host's addresses that answers, and that."""
    sources = dict(await resolve(source)) if source else {}
    code, reason = errno.EAFNOSUPPORT, "the source is not of that address family"
    for family, sockaddr in await resolve(address):
        if source is None or family in sources:
            try:
                origin = sources.get(family)
                sock = _start_dialing(new_socket(reactor, family), sockaddr, origin)
                return sock, await _reach(sock, sockaddr)
            except OSError as error:
                code, reason = error.args
    if code == errno.ECONNREFUSED:
        raise nobody_listening(address)
    whence = f" from {source}" if source else ""
    raise OSError(code, f"cannot connect to {address}{whence}: {reason}")


def _start_dialing(
    sock: socket.socket, target: tuple[Any, ...], source: tuple[Any, ...] | None
) -> socket.socket:
    try:
        if source:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(source)
        sock.connect_ex(target)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except BaseException:
        sock.close()
        raise
    return sock


async def _reach(sock: socket.socket, target: tuple[Any, ...]) -> Address:
    try:
        try:
            peer = sock.getpeername()
        except OSError:
            peer = await _finish_dialing(sock, target)
        # Dialing a free local port can pick that same port as the source, and so succeed.
        if sock.getsockname() == peer:
            raise OSError(errno.ECONNREFUSED, "connected to itself")
    except BaseException:
        sock.close()
        raise
    return address_of(peer)


async def _finish_dialing(sock: socket.socket, target: tuple[Any, ...]) -> Any:
    # Asking again gives the outcome of the attempt under way.
    while (code := sock.connect_ex(target)) in (errno.EALREADY, errno.EINPROGRESS):
        await writable(sock.fileno())
    if code not in (0, errno.EISCONN):
        raise OSError(code, os.strerror(code))
    try:
        return sock.getpeername()
    except OSError:
        return target  # it has gone, which the first read will say


class Acceptor:
    """Hands each client of a listening socket to `on_client`, while it is not paused.

    When descriptors run out it calls `on_exhausted`, which may free one, and tries again later.
    """

    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket,
        on_client: Callable[[socket.socket, tuple[Any, ...]], object],
        on_exhausted: Callable[[], object] = lambda: None,
    ) -> None:
        self._reactor, self._sock, self._family = reactor, sock, sock.family
        self._on_client, self._on_exhausted = on_client, on_exhausted
        self._retry: Timer | None = None
        self._watching = False
        self.resume()

    def resume(self) -> None:
        if not self._watching and self._sock.fileno() >= 0:
            self._reactor.watch(self._sock.fileno(), READABLE, self._accept)
            self._watching = True

    def pause(self) -> None:
        self._reactor.unwatch(self._sock.fileno())
        self._watching = False
        if self._retry:
            self._retry.cancel()

    def has_clients(self) -> bool:
        poller = select.poll()
        poller.register(self._sock, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.pause()
        self._sock.close()

    def _accept(self) -> None:
        try:
            # Most of what `accept` costs is making enumerations of the family and the type.
            fd, sockaddr = self._sock._accept()  # type: ignore[attr-defined]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("cannot accept a client: %s", error)
            self.pause()
            self._retry = self._reactor.call_later(_RETRY_DELAY, self.resume)
            self._on_exhausted()
            return
        sock = socket.socket(self._family, socket.SOCK_STREAM, 0, fd)
        sock.setblocking(False)
        self._on_client(self._reactor.own(sock), sockaddr)
