"""A connected socket on the service thread, with a buffer for what the kernel has not taken."""

import contextlib
import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Callable

from ferrule._runtime.reactor import READABLE, WRITABLE, Reactor, Timer
from ferrule._transports.tcp import keep_alive

_READ_SIZE = 128 << 10
_LINGER = 10.0
_TCP_INFO = struct.Struct("=2xBB52xI")  # retransmits, probes, milliseconds since the last ACK


class Stream:
    """The callbacks run only from the reactor, never from inside a call to this class."""

    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket,
        peer_timeout: float,
        on_data: Callable[[bytes], object],
        on_drained: Callable[[], object],
        on_closed: Callable[[str], object],
    ) -> None:
        self.written = 0
        self.closed = False
        self._reactor, self._sock = reactor, sock
        self._on_data, self._on_drained, self._on_closed = on_data, on_drained, on_closed
        self._unsent = bytearray()
        self._sent = self._acknowledged = 0
        self._events = 0
        self._paused = self._hanging_up = self._write_failed = False
        self._linger: Timer | None = None
        self._check: Timer | None = None
        self._peer_timeout = peer_timeout
        keep_alive(sock.fileno(), peer_timeout)
        self._watch()

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def write(self, data: bytes) -> None:
        """Writes of one turn of the reactor leave together."""
        if not self._unsent:
            self._reactor.call_soon(self._send_and_tell)
        self._unsent += data
        self.written += len(data)

    def acknowledged(self) -> int:
        """How many of the bytes written the peer's host has received."""
        if not self.closed:
            answer = fcntl.ioctl(self._sock, termios.TIOCOUTQ, bytes(4))
            self._acknowledged = max(
                self._acknowledged, self._sent - int.from_bytes(answer, sys.byteorder)
            )
        return self._acknowledged

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._watch()

    def hang_up(self) -> None:
        """Closing with input unread would reset the socket, so this waits for the peer's end."""
        if not self.closed and not self._hanging_up:
            self._hanging_up = True
            self._linger = self._reactor.call_later(_LINGER, self._stop_lingering)
            self._send()

    def close(self) -> None:
        if self.closed:
            return
        self._send()
        self.acknowledged()
        self.closed = True
        for timer in (self._linger, self._check):
            if timer is not None:
                timer.cancel()
        self._reactor.unwatch(self._sock.fileno())
        self._sock.close()
        self._unsent.clear()

    def _stop_lingering(self) -> None:
        if self._paused:  # the peer's last messages are still to be read
            self._linger = self._reactor.call_later(_LINGER, self._stop_lingering)
        else:
            self._end("it did not hang up")

    def _plan_check(self) -> None:
        if self._check is None:
            self._check = self._reactor.call_later(self._peer_timeout / 8, self._check_peer)

    def _check_peer(self) -> None:
        """Keepalive is silent while data waits, so then we look for unanswered retries."""
        self._check = None
        if self.acknowledged() == self._sent:
            return
        info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, probes, silence = _TCP_INFO.unpack(info)
        if max(retransmits, probes) >= 2 and silence >= 1000 * self._peer_timeout:
            self._end(f"its host has not answered for {self._peer_timeout:g} s (peer_timeout)")
        else:
            self._plan_check()

    def _watch(self) -> None:
        events = (0 if self._paused else READABLE) | (WRITABLE if self._unsent else 0)
        if self.closed or events == self._events:
            return
        self._events = events
        if events:
            self._reactor.watch(self._sock.fileno(), events, self._ready)
        else:
            self._reactor.unwatch(self._sock.fileno())

    def _ready(self) -> None:
        if self._unsent:
            self._send_and_tell()
        if self._paused or self.closed:
            return
        try:
            data = self._sock.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError as error:
            self._end(error.strerror or str(error))
            return
        if data:
            self._on_data(data)
        else:
            self._end("it closed the socket")

    def _send_and_tell(self) -> None:
        if not self.closed:
            self._send()
            self._on_drained()

    def _send(self) -> None:
        try:
            if self._unsent and not self._write_failed:
                count = self._sock.send(self._unsent, socket.MSG_NOSIGNAL)
                self._sent += count
                del self._unsent[:count]
                self._plan_check()
        except BlockingIOError:
            pass
        except OSError:  # reading reports it, after the messages that came before
            self._write_failed = True
            self._paused = False
        if self._write_failed:
            self._unsent.clear()
        elif self._hanging_up and not self._unsent:
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_WR)
        self._watch()

    def _end(self, reason: str) -> None:
        self.close()
        self._on_closed(reason)
