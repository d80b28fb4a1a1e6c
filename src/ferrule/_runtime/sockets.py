"""Listening and dialing, without blocking the service thread."""

import contextlib
import errno
import functools
import os
import select
import socket
from collections.abc import Callable
from typing import Any

from ferrule._base.address import Address
from ferrule._base.errors import nobody_listening
from ferrule._runtime.reactor import READABLE, Reactor, Timer, log
from ferrule._runtime.resolving import family_of, is_loopback, resolve, sockaddr_of
from ferrule._runtime.routes import Route, routes_to
from ferrule._runtime.tasks import writable
from ferrule._runtime.throttle import ThrottledWarning

_STREAM = socket.SOCK_STREAM | socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC
_RETRY_DELAY = 0.05

# The kernel picks a port for one address, which may be taken at another.
PORT_TRIES = 16
NOT_OF_THIS_HOST = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def address_of(sockaddr: tuple[Any, ...], scheme: str | None = None) -> Address:
    host = sockaddr[0]
    if len(sockaddr) == 4:
        if sockaddr[3] and "%" not in host:
            host = f"{host}%{sockaddr[3]}"
        if "." in host:
            host = host.removeprefix("::ffff:")
    return Address(host, sockaddr[1], scheme)


def new_socket(reactor: Reactor, family: int) -> socket.socket:
    return reactor.own(socket.socket(family, _STREAM))


async def bind(
    reactor: Reactor, address: Address, backlog: int, *, dualstack_ipv6: bool = True
) -> list[socket.socket]:
    """In a job: sockets that listen on one port, at each address of the name that this host has.

    The first is the one to tell others of, so loopback comes last. An error keeps its errno.
    """
    numerics = sorted(await resolve(address), key=is_loopback)
    dualstack = dualstack_ipv6 and len(numerics) == 1  # or [::] would clash with 0.0.0.0
    tries = 1
    while True:
        try:
            return _bind_all(reactor, numerics, backlog, dualstack)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or address.port or tries == PORT_TRIES:
                hosts = ", ".join(numeric.host for numeric in numerics)
                where = address if hosts == address.host else f"{address} ({hosts})"
                raise OSError(error.errno, f"cannot listen on {where}: {error.strerror}") from None
            tries += 1


def _bind_all(
    reactor: Reactor, numerics: list[Address], backlog: int, dualstack: bool
) -> list[socket.socket]:
    socks: list[socket.socket] = []
    with contextlib.ExitStack() as on_error:
        for numeric in numerics:
            local = Address(numeric.host, socks[0].getsockname()[1]) if socks else numeric
            try:
                socks.append(on_error.enter_context(_bind_one(reactor, local, backlog, dualstack)))
            except OSError as error:
                if error.errno not in NOT_OF_THIS_HOST or (not socks and numeric is numerics[-1]):
                    raise
                log.info("not listening on %s: %s", local, error.strerror)
        on_error.pop_all()
    return socks


def _bind_one(reactor: Reactor, local: Address, backlog: int, dualstack: bool) -> socket.socket:
    sock = new_socket(reactor, family_of(local))
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        if sock.family == socket.AF_INET6:
            ipv6_only = local.host == "::" and not dualstack
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, ipv6_only)
        sock.bind(sockaddr_of(local))
        sock.listen(min(backlog, 65535))
    except BaseException:
        sock.close()
        raise
    return sock


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None = None,
    set_step: Callable[[str], None] = lambda step: None,
) -> tuple[socket.socket, Address]:
    """In a job: a socket connected to the first of the host's addresses that answers, and that."""

    async def attempt(route: Route) -> tuple[socket.socket, Address]:
        target = sockaddr_of(route.target)
        origin = sockaddr_of(route.source) if route.source else None
        try:
            sock = _start_dialing(new_socket(reactor, family_of(route.target)), target, origin)
            return sock, await _reach(sock, target)
        except ConnectionRefusedError:
            raise nobody_listening(route.target) from None
        except OSError as error:
            whence = f" from {route.source}" if route.source else ""
            text = f"cannot connect to {route.target}{whence}: {error.strerror}"
            raise OSError(error.errno, text) from None

    set_step(f"resolving {address.host}")
    routes = await routes_to(reactor, address, source, set_step)
    routes.set_step(f"opening a TCP connection to {address}")
    _, connected = await routes.race(attempt, lambda connected: connected[0].close())
    return connected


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
    """Hands each client of one or more listening sockets to `on_client`, while it is not paused.

    When descriptors run out it calls `on_exhausted`, which may free one, and tries again later.
    """

    def __init__(
        self,
        reactor: Reactor,
        socks: socket.socket | list[socket.socket],
        on_client: Callable[[socket.socket, tuple[Any, ...]], object],
        on_exhausted: Callable[[], object] = lambda: None,
    ) -> None:
        self._reactor, self._socks = reactor, socks if isinstance(socks, list) else [socks]
        self._warning = ThrottledWarning()
        self._on_client, self._on_exhausted = on_client, on_exhausted
        self._retry: Timer | None = None
        self._watching = False
        self.resume()

    def resume(self) -> None:
        if not self._watching and self._socks[0].fileno() >= 0:
            for sock in self._socks:
                self._reactor.watch(sock.fileno(), READABLE, functools.partial(self._accept, sock))
            self._watching = True

    def pause(self) -> None:
        for sock in self._socks:
            self._reactor.unwatch(sock.fileno())
        self._watching = False
        if self._retry:
            self._retry.cancel()

    def has_clients(self) -> bool:
        poller = select.poll()
        for sock in self._socks:
            poller.register(sock, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.pause()
        for sock in self._socks:
            sock.close()

    def _accept(self, listening: socket.socket) -> None:
        try:
            # Most of what `accept` costs is making enumerations of the family and the type.
            fd, sockaddr = listening._accept()  # type: ignore[attr-defined]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._warning.log("cannot accept a client: %s", error)
            self.pause()
            self._retry = self._reactor.call_later(_RETRY_DELAY, self.resume)
            self._on_exhausted()
            return
        sock = socket.socket(listening.family, socket.SOCK_STREAM, 0, fd)
        sock.setblocking(False)
        self._on_client(self._reactor.own(sock), sockaddr)
