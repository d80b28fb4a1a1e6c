"""What libfabric puts before the private data of the RDMA connection manager."""

from ferrule._protocol.rdma_headers import Header, Room, payload_of


class LibfabricHeader(Header):
    """One byte of length."""

    room = Room(55, 55, 55)

    def pack(self, payload: bytes) -> bytes:
        return bytes([len(payload)]) + payload

    def unpack(self, raw: bytes, peer: object) -> bytes:
        return payload_of(raw, 1, raw[0], peer) if raw else b""
