"""The bytes of the handshakes of wire version 2, over TCP and over rdma://."""

import hashlib
import hmac

import pytest

from ferrule import ProtocolError
from ferrule._protocol.handshake import Codec, Hello, Kind, encode_note
from ferrule._protocol.rdma_headers import FerruleHeader

HELLO = Hello(True, b"c" * 16, 1 << 33, 1 << 26, ("shm", "rdma", "tcp"), b"hi", features=0x0102)
HELLO_BODY = bytes.fromhex(
    "0202 01" + "63" * 16 + "0000000002000000 0000000400000000 03 0200 020301 6869 0201"
)
RDMA_HEADER = FerruleHeader(1 << 33, 1 << 26)


def test_hello():
    record = Codec(is_server=False).encode(Kind.HELLO, HELLO.encode())
    assert record == b"\x89ferrule\x01\x2d\x00" + HELLO_BODY
    assert vars(Hello.decode(HELLO_BODY + b"a later field")) == vars(HELLO)


def test_hello_that_is_cut_short_is_a_protocol_error():
    for size in range(len(HELLO_BODY)):
        with pytest.raises(ProtocolError):
            Hello.decode(HELLO_BODY[:size])


def test_seals_and_tokens():
    client, server = Codec(is_server=False), Codec(is_server=True)
    answer = Hello(True, b"s" * 16, 1, 2).encode()
    server.unread += client.encode(Kind.HELLO, HELLO_BODY)
    client.unread += server.encode(Kind.HELLO, answer)
    for codec in client, server:
        codec.decode()
        codec.agree(b"secret")

    transcript = hashlib.sha256(HELLO_BODY).digest() + hashlib.sha256(answer).digest()
    key = hmac.digest(b"\x89ferrule" + transcript, b"secret", "sha256")
    proof = hmac.digest(key, b"seal " + bytes.fromhex("00 01000000 02"), "sha256")
    seal = hmac.digest(key, b"seal " + bytes.fromhex("01 01000000 06 02 0200 6f6b"), "sha256")
    assert client.encode(Kind.PROOF) == b"\x02\x20\x00" + proof
    assert server.encode(Kind.ACCEPT, encode_note(2, b"ok")) == b"\x06\x25\0\x02\x02\0ok" + seal
    assert client.token(b"client shm") == hmac.digest(key, b"token client shm", "sha256")


def test_rdma_header():
    limits = "0200000000 0004000000"
    assert RDMA_HEADER.pack(b"hi") == bytes.fromhex(f"fe52 20 02 {limits} 0000 6869")
    assert RDMA_HEADER.pack_reject(b"no") == bytes.fromhex(f"fe52 21 02 {limits} 0000 6e6f")
    assert RDMA_HEADER.pack_busy() == bytes.fromhex(f"fe52 22 00 {limits} 0000")
    later = bytes.fromhex(f"fe52 20 02 {limits} 8001 6869")
    assert RDMA_HEADER.unpack(later, "peer") == b"hi"
    assert FerruleHeader.features(later) == 0x8001


def test_rdma_header_of_version_1_is_refused_with_both_versions_named():
    words = "peer speaks wire version 1 and this side version 2"
    with pytest.raises(ProtocolError, match=words):
        RDMA_HEADER.unpack(bytes.fromhex("fe52 10 00 000200000000 000004000000"), "peer")
    error = RDMA_HEADER.refusal(bytes.fromhex("fe52 11 00 000200000000 000004000000"), "peer")
    assert isinstance(error, ProtocolError)
    assert words in str(error)
