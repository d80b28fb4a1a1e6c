"""A client that speaks ferrule's RDMA bytes by hand, and keeps and tries any key that it gets."""

import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor

import ferrule
from ferrule._protocol.rdma_headers import FerruleHeader
from ferrule.compat import verbs
from tests.rdma.guest.support import PATIENCE, A, B, eventually

NOTE = 1 << 15
WANT, OFFER, DECLINE = 1, 2, 3
KEY = 1
HEADER = FerruleHeader(1 << 30, 1 << 30)
BROKEN = ferrule.AccessDenied, ferrule.PeerLost, ferrule.Closed


def slot(payload=b"", credits=0, length=None):
    return struct.pack("<HH", credits, len(payload) if length is None else length) + payload


class Client:
    """`server` is the other end. It has a rail when this returns."""

    def __init__(self, listener, stack):
        self._stack = stack
        with ThreadPoolExecutor() as pool:
            accepting = pool.submit(listener.accept, timeout=PATIENCE)
            self.stream = self._connect(listener.address, b"")
            self.server = accepting.result()
        stack.callback(self.server.abort)
        self.stream.send(slot(bytes([WANT, 1]), NOTE))
        self.dial_rail()

    def _connect(self, address, token):
        raw = verbs.connect(address, source=B, private_data=HEADER.pack(token))
        self._stack.callback(raw.abort)
        probed = raw.register(bytes(8))
        self._stack.callback(probed.close)
        raw.send(slot(struct.pack("<IIQI", 1000, 4096, probed.address, probed.key)))
        self.probe = struct.unpack("<QI", raw.recv(timeout=PATIENCE)[-12:])
        return raw

    def next_offer(self):
        """Frames that come before it are thrown away."""
        while True:
            data = self.stream.recv(timeout=PATIENCE)
            if data[1] << 8 & NOTE and data[4:6] == bytes([OFFER, 0]):
                return bytes(data[6:22]), int.from_bytes(data[38:40], "big")

    def dial_rail(self):
        token, port = self.next_offer()
        self.rail = self._connect((A, port), token)
        self.rail.recv(timeout=PATIENCE)  # the server's engine has it
        eventually(lambda: self.server.stats()["adapters"])

    def next_key(self):
        """(address, key)"""
        while True:
            records = struct.iter_unpack("<IIQQQ", self.rail.recv(timeout=PATIENCE)[4:])
            for kind, key, _, start, _ in records:
                if kind == KEY:
                    return start, key

    def send_frame(self, kind, word, *arguments):
        body = struct.pack(f"<{len(arguments)}Q", *arguments)
        self.stream.send(slot(struct.pack("<IIQ", kind, len(body), word) + body))

    def read(self, address, key, size):
        """None if the device refuses, which breaks the rail."""
        into = bytearray(size)
        with contextlib.suppress(*BROKEN):
            self.rail.read(address, key, into, timeout=PATIENCE)
            return into
        return None

    def write(self, address, key, data):
        """Returns whether the device let it."""
        with contextlib.suppress(*BROKEN):
            self.rail.write(address, key, data, timeout=PATIENCE)
        return self.read(*self.probe, 1) is not None  # on iWARP a write ends early
