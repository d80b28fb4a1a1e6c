"""The bytes of the handshakes of wire version 2, over TCP and over rdma://."""

import hashlib
import hmac

import pytest

from ferrule import ProtocolError
from ferrule._connect.encryption import derive_key
from ferrule._protocol.handshake import Codec, Hello, Kind, Terms, encode_note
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


def test_hello_says_whether_there_is_ssl():
    body = Hello(False, bytes(16), 0, 0, has_ssl=True).encode()
    assert body == bytes.fromhex("0202 02") + bytes(37)
    assert (Hello.decode(body).has_ssl, Hello.decode(body).has_secret) == (True, False)


def test_terms():
    terms = Terms(True, b"p" * 16, "[::1]:7")
    body = b"\x01\x17\x00" + b"p" * 16 + b"[::1]:7"
    assert Codec(is_server=True).encode(Kind.TERMS, terms.encode())[8:] == b"\x09\x1a\x00" + body
    assert vars(Terms.decode(body + b"a later field")) == vars(terms)
    with pytest.raises(ProtocolError):
        Terms.decode(encode_note(0, b"short"))


def test_key_and_tokens():
    client, server = Codec(is_server=False), Codec(is_server=True)
    answer = Hello(True, b"s" * 16, 1, 2).encode()
    server.unread += client.encode(Kind.HELLO, HELLO_BODY)
    client.unread += server.encode(Kind.HELLO, answer)
    transcript = hashlib.sha256(HELLO_BODY).digest() + hashlib.sha256(answer).digest()
    for codec in client, server:
        codec.decode()
        assert codec.transcript() == transcript
        assert codec.token(b"client shm") == hmac.digest(transcript, b"token client shm", "sha256")
    extracted = hmac.digest(transcript, b"k" * 32 + b"secret", "sha256")
    key = hmac.digest(extracted, b"ferrule psk\x01", "sha256")
    assert derive_key(transcript, b"secret", b"k" * 32) == key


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
