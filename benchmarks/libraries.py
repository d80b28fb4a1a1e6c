"""One end of a connection in each of the libraries that Python programmers pick today.

Byte streams (sockets, asyncio) are told each size in advance, so they pay for no framing.
To add a library, subclass `Peer` or `AsyncPeer` with a `name`.
"""

from __future__ import annotations

import abc
import asyncio
import os
import select
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

Pairs = Iterable[tuple[memoryview, memoryview]]
PEERS: dict[str, type[Peer]] = {}


class Peer(abc.ABC):
    """One end of a blocking connection. Rank 0 sends and keeps the time."""

    transports: ClassVar[tuple[str, ...]] = ("tcp", "unix")
    needs: ClassVar[tuple[str, ...]] = ()  # distributions that must be installed
    encrypted: ClassVar[bool] = False
    send: Callable[[memoryview], Any]
    recv: Callable[[memoryview], Any]  # fills the whole buffer
    recv_new: Callable[[], Any] | None = None  # returns a new one

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            PEERS[name] = cls

    def __init__(self, transport: str, rank: int, folder: Path) -> None:
        self.transport, self.rank, self.folder = transport, rank, folder
        self.open()

    @classmethod
    def commands(cls, worker: list[str]) -> list[list[str]]:
        return [[*worker, "0"], [*worker, "1"]]

    @abc.abstractmethod
    def open(self) -> None: ...

    def swap(self, key: str, mine: bytes = b"") -> bytes:
        """Trade a value with the other rank, out of band."""
        draft = self.folder / f"draft{self.rank}"
        draft.write_bytes(mine)
        draft.rename(self.folder / f"{key}{self.rank}")
        theirs = self.folder / f"{key}{1 - self.rank}"
        while not theirs.exists():
            time.sleep(0.002)
        return theirs.read_bytes()

    def connected_socket(self) -> socket.socket:
        tcp = self.transport == "tcp"
        sock = socket.socket(socket.AF_INET if tcp else socket.AF_UNIX)
        if tcp:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:  # TCP sizes its own buffers
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**21)
        if self.rank == 0:
            where = self.swap("address").decode()
            sock.connect(("127.0.0.1", int(where)) if tcp else where)
            return sock
        with sock:
            sock.bind(("127.0.0.1", 0) if tcp else str(self.folder / "socket"))
            sock.listen()
            address = sock.getsockname()
            self.swap("address", str(address[1] if tcp else address).encode())
            return sock.accept()[0]

    def send_all(self, buffers: list[memoryview]) -> None:
        send = self.send
        for buffer in buffers:
            send(buffer)

    def recv_all(self, buffers: list[memoryview]) -> None:
        recv = self.recv
        for buffer in buffers:
            recv(buffer)

    def trade(self, first: Any, second: Any, pairs: Pairs) -> list[int]:
        """Play ping-pong, and return the time at which each exchange ended."""
        now, times = time.perf_counter_ns, []
        for one, other in pairs:
            first(one)
            second(other)
            times.append(now())
        return times


class AsyncPeer(Peer):
    """A peer whose `connect`, `send` and `recv` are awaited."""

    def open(self) -> None:
        module = import_module("uvloop") if "uvloop" in self.needs else asyncio
        self.loop: asyncio.AbstractEventLoop = module.new_event_loop()
        self.loop.run_until_complete(self.connect())

    @abc.abstractmethod
    async def connect(self) -> None: ...

    async def each(self, call: Callable[..., Any], buffers: list[memoryview]) -> None:
        for buffer in buffers:
            await call(buffer)

    def send_all(self, buffers: list[memoryview]) -> None:
        self.loop.run_until_complete(self.each(self.send, buffers))

    def recv_all(self, buffers: list[memoryview]) -> None:
        self.loop.run_until_complete(self.each(self.recv, buffers))

    def trade(self, first: Any, second: Any, pairs: Pairs) -> list[int]:
        async def play() -> list[int]:
            now, times = time.perf_counter_ns, []
            for one, other in pairs:
                await first(one)
                await second(other)
                times.append(now())
            return times

        return self.loop.run_until_complete(play())


class Socket(Peer, name="socket"):
    def open(self) -> None:
        self.sock = sock = self.connected_socket()
        self.send = sock.sendall
        self.recv = lambda buffer: sock.recv_into(buffer, 0, socket.MSG_WAITALL)


class SpinSocket(Peer, name="socket-spin"):
    """A limit: the kernel's path with no sleeping, driven from Python."""

    def open(self) -> None:
        self.sock = self.connected_socket()
        self.send = self.sock.sendall
        self.poll = select.poll()  # cheaper than catching BlockingIOError
        self.poll.register(self.sock, select.POLLIN)

    def recv(self, buffer: memoryview) -> None:
        while not self.poll.poll(0):
            pass
        self.sock.recv_into(buffer, 0, socket.MSG_WAITALL)


class SslSocket(Peer, name="ssl-socket"):
    """It has the cipher that the `ssl` module picks, which cannot be set for TLS 1.3."""

    transports, encrypted = ("tcp",), True

    def open(self) -> None:
        cert, key = self.folder / "cert.pem", self.folder / "key.pem"
        if self.rank == 1:
            make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes"]
            names = ["-subj", "/CN=localhost", "-out", str(cert), "-keyout", str(key)]
            subprocess.run([*make, *names], check=True, capture_output=True)
        sock = self.connected_socket()
        if self.rank == 1:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(cert, key)
            self.sock = context.wrap_socket(sock, server_side=True)
        else:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(cert)
            self.sock = context.wrap_socket(sock, server_hostname="localhost")
        self.send = self.sock.sendall

    def recv(self, buffer: memoryview) -> None:
        while buffer:
            if not (size := self.sock.recv_into(buffer)):
                raise EOFError
            buffer = buffer[size:]


class Multiprocessing(Peer, name="multiprocessing"):
    def open(self) -> None:
        connection = Connection(self.connected_socket().detach())
        self.send, self.recv = connection.send_bytes, connection.recv_bytes_into


class Zmq(Peer, name="pyzmq"):
    needs = ("pyzmq",)

    def open(self) -> None:
        self.attach(import_module("zmq").Context())

    def attach(self, context: Any) -> None:
        self.sock = sock = context.socket(import_module("zmq").PAIR)
        sock.hwm = 0
        if self.encrypted:
            self.use_curve()
        if self.rank == 1:
            tcp = self.transport == "tcp"
            sock.bind("tcp://127.0.0.1:*" if tcp else f"ipc://{self.folder}/socket")
            self.swap("address", sock.last_endpoint)
        else:
            sock.connect(self.swap("address").decode())
        self.send = lambda buffer: sock.send(buffer, copy=len(buffer) < 65536)
        self.recv = sock.recv_into

    def use_curve(self) -> None:
        public, self.sock.curve_secretkey = import_module("zmq").curve_keypair()
        self.sock.curve_publickey, theirs = public, self.swap("key", public)
        if self.rank == 1:
            self.sock.curve_server = True
        else:
            self.sock.curve_serverkey = theirs


class CurveZmq(Zmq, name="pyzmq-curve"):
    transports, encrypted = ("tcp",), True


class AsyncZmq(AsyncPeer, Zmq, name="pyzmq-asyncio"):
    async def connect(self) -> None:
        self.attach(import_module("zmq.asyncio").Context())


class Streams(AsyncPeer, name="asyncio-streams"):
    """Streams cannot receive into a buffer, so this pays for one more copy."""

    async def connect(self) -> None:
        sock = self.connected_socket()
        self.reader, self.writer = await asyncio.open_connection(sock=sock, limit=2**22)

    async def send(self, buffer: memoryview) -> None:
        self.writer.write(buffer)
        await self.writer.drain()

    async def recv(self, buffer: memoryview) -> None:
        buffer[:] = await self.reader.readexactly(len(buffer))


class UvloopStreams(Streams, name="uvloop-streams"):
    needs = ("uvloop",)


class LoopSocket(AsyncPeer, name="asyncio-sock"):
    """The event loop's socket calls, which copy nothing in user space."""

    async def connect(self) -> None:
        self.sock = self.connected_socket()
        self.sock.setblocking(False)
        self.send = lambda buffer: self.loop.sock_sendall(self.sock, buffer)

    async def recv(self, buffer: memoryview) -> None:
        while buffer:
            buffer = buffer[await self.loop.sock_recv_into(self.sock, buffer) :]


class Mpi(Peer, name="mpi4py"):
    transports = ("tcp", "shm")
    needs = ("mpi4py", "openmpi")

    @classmethod
    def commands(cls, worker: list[str]) -> list[list[str]]:
        # Open MPI listens on every address, so it gets a network of its own.
        alone = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        launch = [f"{sys.prefix}/bin/mpiexec", "--allow-run-as-root"]
        ranks = ["-n", "1", *worker, "0", ":", "-n", "1", *worker, "1"]
        return [[*alone, *launch, "--bind-to", "none", *ranks]]

    def open(self) -> None:
        btl = "self,tcp" if self.transport == "tcp" else "self,sm"
        os.environ.update(OMPI_MCA_btl=btl, OMPI_MCA_pml="ob1")
        os.environ.update(OMPI_MCA_btl_tcp_if_include="lo")
        import_module("mpi4py").rc.thread_level = "single"
        mpi = import_module("mpi4py.MPI")
        world, byte, other = mpi.COMM_WORLD, mpi.BYTE, 1 - self.rank
        self.send = lambda buffer: world.Send((buffer, byte), other)
        self.recv = lambda buffer: world.Recv((buffer, byte), other)


class Ucxx(AsyncPeer, name="ucxx"):
    transports = ("tcp", "shm")
    needs = ("ucxx-cu12",)

    async def connect(self) -> None:
        ucxx = import_module("ucxx")
        ucxx.init(progress_mode=os.environ.get("UCXPY_PROGRESS_MODE", "polling"))
        # By worker address, because a ucxx listener always binds every interface.
        theirs = self.swap("address", bytes(ucxx.get_worker_address()))
        address = ucxx.get_ucx_address_from_buffer(theirs)
        ep = await ucxx.create_endpoint_from_worker_address(address, False)
        tag = ucxx.types.Tag(0)
        self.send = lambda buffer: ep.send(buffer, tag, True)
        self.recv = lambda buffer: ep.recv(buffer, tag, True)


class UcxxCore(Peer, name="ucxx-core"):
    """The private layer under ucxx's asyncio API, progressed by hand."""

    transports = ("tcp", "shm")
    needs = ("ucxx-cu12",)

    def open(self) -> None:
        api = import_module("ucxx._lib.libucxx")
        array = import_module("ucxx._lib.arr").Array
        self.worker = worker = api.UCXWorker(api.UCXContext({}, (api.Feature.TAG,)))
        theirs = self.swap("address", bytes(worker.address))
        address, tag = api.UCXAddress.create_from_buffer(theirs), api.UCXXTag(0)
        ep = api.UCXEndpoint.create_from_worker_address(worker, address, False)
        self.send = lambda buffer: self.wait(ep.tag_send(array(buffer), tag))
        self.recv = lambda buffer: self.wait(ep.tag_recv(array(buffer), tag))

    def wait(self, request: Any) -> None:
        while not request.completed:
            self.worker.progress()


class Ferrule(Peer, name="ferrule"):
    """The public interface with default options, as a user gets it."""

    transports = ("tcp", "shm")
    needs = ("ferrule",)

    def open(self) -> None:
        ferrule = import_module("ferrule")
        secret = self.encrypted and max(mine := os.urandom(32), self.swap("secret", mine))
        if self.rank == 1:
            self.listener = ferrule.listen(f"{self.transport}://127.0.0.1:0", secret=secret)
            self.swap("address", str(self.listener.address).encode())
            connection = self.listener.accept()
        else:
            connection = ferrule.connect(self.swap("address").decode(), secret=secret)
        self.send, self.recv = connection.send, connection.recv_into
        self.recv_new, self.connection = connection.recv, connection


class FerruleTls(Ferrule, name="ferrule-tls"):
    transports, encrypted = ("tcp",), True


class FerruleMany(Ferrule, name="ferrule-many"):
    """A whole window in one `send_many`."""

    def send_all(self, buffers: list[memoryview]) -> None:
        self.connection.send_many(buffers)


class AsyncFerrule(AsyncPeer, name="ferrule-asyncio"):
    transports = ("tcp", "shm")
    needs = ("ferrule",)

    async def connect(self) -> None:
        aio = import_module("ferrule.aio")
        if self.rank == 1:
            self.listener = await aio.listen(f"{self.transport}://127.0.0.1:0")
            self.swap("address", str(self.listener.address).encode())
            connection = await self.listener.accept()
        else:
            connection = await aio.connect(self.swap("address").decode())
        self.send, self.recv = connection.send, connection.recv_into
