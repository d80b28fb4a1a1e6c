"""Interfaces that record what arrives, and a peer that speaks UCX's TCP by hand."""

import queue
import socket
import time

from ferrule.compat import ucx

WAIT = 30
MAGIC = bytes.fromhex("78563412bebafeca")
ACK, ACK_WITH_REQUEST, FIN = (bytes.fromhex(f"20 04000000 0{event}000000") for event in (2, 3, 4))
FIRST_FLUSH = bytes.fromhex("21 14000000 0000000000000000 0000000000000000 00000000")
LOWER, MIDDLE, HIGHER = "127.0.0.1", "127.0.0.2", "127.0.0.3"


def frame(id, body=b""):
    return bytes([id]) + len(body).to_bytes(4, "little") + body


def request(host, port, number=0, flags=0, extra=b""):
    sockaddr = b"\2\0" + port.to_bytes(2, "big") + socket.inet_aton(host) + bytes(8)
    return frame(32, b"\1\0\0\0" + bytes([flags]) + number.to_bytes(8, "little") + sockaddr + extra)


def eventually(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.002)


class Recorder(ucx.Interface):
    """Id 31 has no handler."""

    def __init__(self, address="127.0.0.1:0", **options):
        super().__init__(address, **options)
        self.addresses = self.device_address, self.iface_address
        self.messages = messages = queue.Queue()
        for id in range(31):
            self.on(id, lambda payload, id=id: messages.put((id, payload)))

    def next_message(self):
        return self.messages.get(timeout=WAIT)

    def request(self, number=0, flags=0):
        return request(self.address.host, self.address.port, number, flags)


class Socket:
    def __init__(self, sock):
        self.sock = sock
        sock.settimeout(WAIT)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self.close = sock.sendall, sock.close

    def read(self, size):
        data = b""
        while len(data) < size and (more := self.sock.recv(size - len(data))):
            data += more
        return data

    def expect(self, data):
        assert self.read(len(data)).hex() == data.hex()

    def expect_end(self):
        try:
            assert self.sock.recv(100) == b""
        except ConnectionResetError:
            return

    def is_quiet(self):
        """Open, with nothing to read."""
        self.sock.setblocking(False)
        try:
            self.sock.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return True
        finally:
            self.sock.settimeout(WAIT)
        return False


class HandPeer:
    def __init__(self, host=MIDDLE):
        self.listener = socket.create_server((host, 0))
        self.listener.settimeout(WAIT)
        self.host, self.port = self.listener.getsockname()
        self.addresses = b"\0\2" + socket.inet_aton(host), self.port.to_bytes(2, "big")
        self.sockets = []

    def request(self, number=0, flags=0, extra=b""):
        return request(self.host, self.port, number, flags, extra)

    def accept(self):
        self.sockets.append(Socket(self.listener.accept()[0]))
        return self.sockets[-1]

    def dial(self, address, data=b""):
        self.sockets.append(Socket(socket.create_connection((address.host, address.port))))
        self.sockets[-1].send(data)
        return self.sockets[-1]

    def introduce(self, interface, number=0):
        """Dials it and has the request acknowledged."""
        sock = self.dial(interface.address, MAGIC + self.request(number))
        sock.expect(ACK)
        return sock

    def answer(self, interface, number=0):
        """Has it dial us. Returns its endpoint and our socket."""
        endpoint = interface.connect(*self.addresses)
        sock = self.accept()
        sock.expect(MAGIC + interface.request(number))
        sock.send(ACK)
        return endpoint, sock

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for sock in [self.listener, *self.sockets]:
            sock.close()
