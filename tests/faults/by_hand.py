"""A peer made of plain sockets, which can say what ferrule never would."""

import contextlib
import mmap
import os
import socket
import struct

from ferrule._connect import encryption
from ferrule._protocol.handshake import Codec, Hello, Kind, Terms, decode_note, encode_note
from ferrule._transports.tls.stream import TlsStream
from tests.faults.kit import PATIENCE, MiB

(EAGER, ANNOUNCE, REQUEST, DATA, READ, READ_DONE, END, CREDIT, RELEASE) = range(1, 10)
(HELD, NONE_HELD, SEEK, MISS, FLUSH, FLUSHED, CLOSE, ABORT, PING) = range(10, 19)
(GET, PUT, OUTCOME, EXPOSE, REVOKE) = range(19, 24)
VOID, COMMIT = b"\0", b"\1"
UNPAID, PAID, SOUGHT = range(3)
REPLY = 1 << 63  # added to a GET's serial in the DATA that answers it

# Offsets in one side of the shared memory.
SLOTS_READ, BULK_READ, JOB, NONCE, SLOTS, BULK = 128, 136, 256, 512, 4096, 4096 + 256 * 128
GRANTS = BULK + (256 << 10)
COPYING = GRANTS + 4096 * 8
SIDE = COPYING + (20 << 10)
INLINE = 120


def frame(kind, word=0, *arguments, body=b"", length=None, parts=-1):
    body = struct.pack(f"<{len(arguments)}Q", *arguments) + body
    length = len(body) if length is None else length
    return struct.pack("<IIQ", kind | (parts + 1) << 8, length, word) + body


def eager(tag, payload=b"", verdict=COMMIT, *, sizes=None):
    """With `sizes`, a message in parts."""
    parts = -1 if sizes is None else len(sizes)
    return frame(EAGER, tag, *(sizes or ()), body=payload + verdict, parts=parts)


def announce(serial, tag, size, how=PAID, *, parts=-1):
    return frame(ANNOUNCE, serial, tag, size, how, parts=parts)


def end(serial, verdict=COMMIT):
    return frame(END, serial, body=verdict)


def dial(address):
    return socket.create_connection((address.host, address.port), PATIENCE)


def read_until_hang_up(sock):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := sock.recv(65536):
            data += more
    return data


class RawHandshake:
    def __init__(self, sock, *, is_server=False):
        self.sock, self.codec, self.said = sock, Codec(is_server=is_server), b""
        self.is_server, self.tls = is_server, None

    def send(self, data):
        self.said += data
        self.sock.sendall(data)

    def receive(self):
        if not (data := self.sock.recv(4096)):
            raise EOFError
        (self.tls.feed if self.tls else self.codec.unread.extend)(data)

    def say(self, kind, body=b""):
        record = self.codec.encode(kind, body)
        self.send(self.tls.encrypt(record) if self.tls else record)

    def hello(self, transport=None, *, has_secret=False, has_ssl=False):
        offered = (transport,) if transport else ()
        hello = Hello(has_secret, os.urandom(16), MiB << 10, MiB, offered, has_ssl=has_ssl)
        self.say(Kind.HELLO, hello.encode())

    def hear(self):
        while (record := self.codec.decode()) is None:
            if self.tls and (plain := self.tls.decrypt()):
                self.codec.unread += plain
            else:
                self.receive()
        return record

    def start_tls(self, secret):
        """After the hellos in the clear, and up to those inside TLS."""
        encryption.require_openssl()
        key = encryption.derive_key(self.codec.transcript(), secret)
        self.tls, self.codec = (
            TlsStream(key, is_server=self.is_server),
            Codec(is_server=self.is_server),
        )
        while True:
            try:
                done = self.tls.shake_hands()
            finally:
                self.send(self.tls.take_output())
            if done:
                break
            self.receive()
        self.say(Kind.TERMS, Terms(False, encryption.place(), "").encode())
        self.hear()

    def begin(self, transport, secret=None):
        """As a client, up to the server's invitation or answer."""
        if secret is not None:
            self.hello(has_secret=True)
            self.hear()
            self.start_tls(secret)
        self.hello(transport, has_secret=secret is not None)
        self.hear()

    def visit(self, invitation, token=None):
        """Returns the Unix socket, and the descriptors that came over it."""
        local = socket.socket(socket.AF_UNIX)
        local.settimeout(PATIENCE)
        local.connect(b"\0ferrule-" + decode_note(invitation)[1].hex().encode())
        local.sendall(token or self.codec.token(b"client shm")[:16])
        return local, socket.recv_fds(local, 16, 1)[1]


class RawClient:
    """Does an honest handshake, and then writes whatever it is given."""

    def __init__(self, address, transport):
        self._open = contextlib.ExitStack()
        handshake = RawHandshake(self._open.enter_context(dial(address)))
        handshake.begin(transport)
        self.sock, self.memory, self._slots, self._bulk = handshake.sock, None, 0, 0
        if transport == "shm":
            self.sock, [descriptor] = handshake.visit(handshake.hear()[1])
            self._open.enter_context(self.sock)
            self.memory = self._open.enter_context(mmap.mmap(descriptor, 2 * SIDE))
            os.close(descriptor)
            handshake.say(Kind.JOINED, encode_note(2))

    def write(self, data):
        """Over shared memory, 256 slots in all."""
        if self.memory is None:
            return self.sock.sendall(data)
        for start in range(0, len(data), INLINE):
            self.fill_slot(data[start : start + INLINE])

    def write_at_once(self, data):
        """So that the peer finds all of it in one turn."""
        if self.memory is None or len(data) <= INLINE:
            return self.write(data)
        self.memory[BULK + self._bulk : BULK + self._bulk + len(data)] = data
        self._bulk += -(-len(data) // 128) * 128
        self.fill_slot(b"", len(data))

    def wait_for(self, data):
        """Over TCP."""
        heard = b""
        while data not in heard:
            more = self.sock.recv(4096)
            assert more, "it hung up"
            heard += more

    def fill_slot(self, data, size=None):
        slot = SLOTS + 128 * self._slots
        self._slots += 1
        self.memory[slot + 8 : slot + 8 + len(data)] = data
        self.store(slot, self._slots | (len(data) if size is None else size) << 32)

    def store(self, offset, value):
        with memoryview(self.memory) as view, view.cast("Q") as words:
            words[offset // 8] = value
        with contextlib.suppress(OSError):
            self.sock.send(b"!")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.close()
