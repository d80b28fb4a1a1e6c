"""What `ferrule serve` does for a client, and the client's side of each service.

A client names a service in its private data. An echo sends each message back. A sink drops
messages, and answers an empty one with how many bytes came, then with the last one's checksum.
"""

import contextlib
import itertools
import random
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ferrule
from ferrule._cli import fabric
from ferrule._cli.failures import Exit, Failure, step

TRANSPORTS = ("shm", "rdma", "tcp")
SECRET_VARIABLE = "FERRULE_SECRET"
TRANSPORTS_VARIABLE = "FERRULE_TRANSPORTS"
MAX_SIZE = 64 << 20
WELCOME = b"ferrule serve 1"
ECHO = b""  # so that any program can try it
SINK = b"ferrule sink"
FABRIC = b"ferrule fabric"
HEALTH_CHECK = b"\x89ferrule ping"  # which every listener answers itself

_NUMBER = struct.Struct("<Q")
_SHIFT = 64  # keeps the second payload as well aligned as the first
_PERIOD = 1_000_003  # a prime, so that a piece that lands in the wrong place shows


def _messages(connection: ferrule.Connection) -> Iterator[memoryview]:
    """Each message, in a buffer that the next one reuses."""
    buffer = message = memoryview(bytearray())
    while True:
        try:
            size = connection.recv_into(buffer)
        except ferrule.BufferTooSmall as error:
            buffer = message = memoryview(bytearray(error.size))
            continue
        if size != len(message):
            message = buffer[:size]
        yield message


def _echo(connection: ferrule.Connection) -> None:
    for message in _messages(connection):
        connection.send(message)


def _sink(connection: ferrule.Connection) -> None:
    total, last = 0, memoryview(b"")
    for message in _messages(connection):
        if message:
            total, last = total + len(message), message
        else:
            connection.send(_NUMBER.pack(total))
            connection.send(_NUMBER.pack(zlib.crc32(last)))
            total = 0


SERVICES = {ECHO: _echo, SINK: _sink, FABRIC: fabric.serve}


class Server(NamedTuple):
    """A `ferrule serve`, and how to reach it."""

    address: str
    transports: Sequence[str] | None
    protection: dict[str, Any]  # options
    timeout: float

    def dial(self, private_data: bytes) -> ferrule.Connection:
        with step("connecting", Exit.UNREACHABLE):
            return ferrule.connect(
                self.address,
                private_data=private_data,
                transports=self.transports,
                timeout=self.timeout,
                max_message_size=MAX_SIZE,
                **self.protection,
            )

    @contextlib.contextmanager
    def connect(self, service: bytes) -> Iterator[ferrule.Connection]:
        connection = self.dial(service)
        try:
            if connection.private_data != WELCOME:
                raise Failure(
                    "connecting",
                    f"{connection.peer_address} accepted over {connection.transport}, "
                    "but it is not `ferrule serve`, so it was sent no message",
                )
            yield connection
        except BaseException:
            connection.abort()  # closing could wait again for a peer that has just timed out
            raise
        with step("closing"):
            connection.close(timeout=self.timeout)


class Payloads:
    """Two of each size, to be sent in turn, so that a stale buffer cannot pass a check."""

    def __init__(self, largest: int) -> None:
        block = random.randbytes(min(largest + _SHIFT, _PERIOD))
        self._bytes = memoryview(block * -(-(largest + _SHIFT) // len(block)))

    def of(self, size: int) -> tuple[memoryview, memoryview]:
        return self._bytes[:size], self._bytes[_SHIFT : _SHIFT + size]


def round_trips(
    connection: ferrule.Connection, payloads: Sequence[memoryview], timeout: float
) -> Iterator[float]:
    """The seconds that each echo takes, without end. Each is then compared in full."""
    answer, clock = bytearray(len(payloads[0])), time.perf_counter
    for payload in itertools.cycle(payloads):
        start = clock()
        connection.send(payload, timeout=timeout)
        size = connection.recv_into(answer, timeout=timeout)
        seconds = clock() - start
        if size != len(payload) or answer != payload:
            raise OSError(f"{connection.peer_address} sent back other bytes than it was sent")
        yield seconds


def stream(
    connection: ferrule.Connection, payload: memoryview, duration: float, timeout: float
) -> float:
    """Sends to a sink for about this long, and returns the messages per second that arrived."""
    batch = range(max(1, min(256, (1 << 20) // len(payload))))
    count, start = 0, time.perf_counter()
    while not count or time.perf_counter() - start < duration:
        for _ in batch:
            connection.send(payload, timeout=timeout)
        count += len(batch)
    connection.send(b"", timeout=timeout)
    total = connection.recv(timeout=timeout)
    seconds = time.perf_counter() - start
    receipt = total + connection.recv(timeout=timeout)
    if receipt != _NUMBER.pack(count * len(payload)) + _NUMBER.pack(zlib.crc32(payload)):
        raise OSError(f"{connection.peer_address} received other bytes than it was sent")
    return count / seconds
