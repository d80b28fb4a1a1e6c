"""Moves a TCP handshake to shared memory: a sealed memfd, passed over an abstract Unix socket.

Neither has a name in any file system, so nothing needs /dev/shm and nothing is left behind.
"""

import contextlib
import hmac
import os
import socket
import struct
from collections.abc import Iterator

from ferrule._base.errors import printable
from ferrule._base.operation import Operation
from ferrule._base.options import Options
from ferrule._protocol.stream import Stream
from ferrule._runtime.sockets import Acceptor, new_socket
from ferrule._runtime.tasks import Job, readable
from ferrule._transports.opening import TOKEN_SIZE, HandshakeInfo
from ferrule._transports.shm import memfd
from ferrule._transports.shm import memory as remote_memory
from ferrule._transports.shm.stream import SIZE, ShmStream

_NAME_SIZE = 16
_MAX_EXCUSE = 200
_MAX_VISITORS = 8  # any local process can see the socket's name


def obstacle(options: Options) -> str | None:
    return None


class _Invitation:
    def __init__(self, handshake: HandshakeInfo) -> None:
        self.details = os.urandom(_NAME_SIZE)
        self.stream: Operation[Stream] = Operation()
        self._handshake = handshake
        self._visitors: list[Job[None]] = []
        with _closed_on_error(new_socket(handshake.reactor, socket.AF_UNIX)) as sock:
            sock.bind(_socket_name(self.details))
            sock.listen(_MAX_VISITORS)
            self._acceptor = Acceptor(handshake.reactor, sock, self._on_visitor, self._give_up)

    def close(self) -> None:
        self._acceptor.close()
        while self._visitors:
            self._visitors.pop().cancel()

    def _give_up(self) -> None:
        self.stream.fail(OSError("the server has no file descriptors left"))
        self.close()

    def _on_visitor(self, sock: socket.socket, _address: object) -> None:
        if len(self._visitors) == _MAX_VISITORS:
            self._visitors.pop(0).cancel()
        job: Job[None] = Job(self._handshake.reactor, "")
        self._visitors.append(job.start_now(self._serve(sock)))

    async def _serve(self, sock: socket.socket) -> None:
        with sock:
            await self._hand_over(sock)

    async def _hand_over(self, sock: socket.socket) -> None:
        while True:
            try:
                token = sock.recv(TOKEN_SIZE)
                break
            except BlockingIOError:
                await readable(sock.fileno())
        if self.stream.finished or not hmac.compare_digest(token, self._handshake.client_token):
            return
        try:
            memory = memfd.create(SIZE)
        except OSError as error:
            excuse = f"memfd_create failed: {error.strerror}"
            with contextlib.suppress(OSError):
                sock.send(self._handshake.server_token + excuse.encode(), socket.MSG_NOSIGNAL)
            self.stream.fail(OSError(excuse))
            return
        try:
            socket.send_fds(sock, [self._handshake.server_token], [memory], socket.MSG_NOSIGNAL)
            self.stream.succeed(_new_stream(sock, memory, is_server=True))
        except OSError as error:
            self.stream.fail(OSError(str(error)))
        finally:
            os.close(memory)


async def invite(handshake: HandshakeInfo) -> _Invitation:
    return _Invitation(handshake)


async def join(handshake: HandshakeInfo, details: bytes) -> Stream:
    if len(details) != _NAME_SIZE:
        raise OSError("the server's invitation is malformed")
    with new_socket(handshake.reactor, socket.AF_UNIX) as sock:
        try:
            sock.connect(_socket_name(details))
        except ConnectionRefusedError:
            raise OSError("the peer is on another host, or in another network namespace") from None
        sock.send(handshake.client_token, socket.MSG_NOSIGNAL)
        token, memory = await _receive_memory(sock)
        try:
            if not hmac.compare_digest(token, handshake.server_token):
                raise OSError("the local socket is not the server's")
            if not memfd.is_sealed(memory, SIZE):
                raise OSError("the server's shared memory is unsealed or of the wrong size")
            return _new_stream(sock, memory, is_server=False)
        finally:
            os.close(memory)


async def _receive_memory(sock: socket.socket) -> tuple[bytes, int]:
    while True:
        await readable(sock.fileno())
        with contextlib.suppress(BlockingIOError):
            size, room = TOKEN_SIZE + _MAX_EXCUSE, socket.CMSG_LEN(4)
            said, extras, _, _ = sock.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
            token, excuse = said[:TOKEN_SIZE], said[TOKEN_SIZE:]
            for level, kind, data in extras:
                if (level, kind, len(data)) == (socket.SOL_SOCKET, socket.SCM_RIGHTS, 4):
                    return token, struct.unpack("i", data)[0]
            if excuse:
                raise OSError(f"at the server: {printable(excuse)}")
            if token:
                raise OSError("this side has no file descriptors left")
            raise OSError("the server could not make shared memory")


def _socket_name(details: bytes) -> bytes:
    return b"\0ferrule-" + details.hex().encode()


@contextlib.contextmanager
def _closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise


def _new_stream(sock: socket.socket, memory: int, *, is_server: bool) -> Stream:
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    stream = ShmStream(sock.detach(), memory, is_server)
    # Root could copy from another user, who could then steer that at a setuid program.
    if pid and uid == os.geteuid():
        remote_memory.attach(stream, pid, _visible_in_proc(pid))
    else:
        whose = "another user's" if pid else "in another PID namespace"
        remote_memory.explain(stream, f"the peer is {whose}, so large messages take two copies")
    return stream


def _visible_in_proc(pid: int) -> bool:
    """Calling off the peer's share of a copy needs its threads' states, under their own ids."""
    try:
        same_ids = os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
        return same_ids and os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False
