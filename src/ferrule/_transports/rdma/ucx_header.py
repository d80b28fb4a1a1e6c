"""What UCX puts before private data. `ferrule.compat.ucx` and `ferrule.sidr` both use it."""

from ferrule._base.errors import PeerLost, ProtocolError, rejected
from ferrule._protocol.rdma_headers import Header, Room, payload_of


class UcxHeader(Header):
    """One byte of length, and one of UCX's status codes."""

    room = Room(54, 54, 54)
    _REJECTED = -23 & 0xFF

    def pack(self, payload: bytes) -> bytes:
        return bytes([len(payload), 0]) + payload

    def pack_reject(self, payload: bytes) -> bytes:
        return bytes([len(payload), self._REJECTED]) + payload

    def unpack(self, raw: bytes, peer: object) -> bytes:
        if len(raw) < 2:
            raise ProtocolError(f"{peer} sent no UCX header; is it a UCX program?")
        payload = payload_of(raw, 2, raw[0], peer)
        if raw[1] == self._REJECTED:
            raise rejected(peer, payload)
        if raw[1]:
            status = int.from_bytes(raw[1:2], "big", signed=True)
            raise PeerLost(f"{peer} gave up the connection with the UCX status {status}")
        return payload

    def refusal(self, raw: bytes, peer: object) -> OSError:
        try:
            return rejected(peer, self.unpack(raw, peer) if raw else b"")  # none before UCX 1.10
        except OSError as error:
            return error
