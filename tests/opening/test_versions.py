"""The handshake with a peer of another release."""

import logging
import socket

import pytest

import ferrule
from ferrule._protocol.handshake import Hello, Kind, Refusal, decode_note, encode_note
from tests.faults.by_hand import RawHandshake, dial, read_until_hang_up
from tests.faults.kit import LOOPBACK, PATIENCE, MiB, background

# As version 1 sends them.
OLD_HELLO = b"\x89ferrule" + bytes.fromhex(
    "01 2700 0101 00" + "63" * 16 + "0000000002000000 0000000400000000 01 0000 01"
)
OLD_REFUSAL = b"\x89ferrule\x08\x1e\x00\x01\x1b\x00the server speaks version 1"


def hello(oldest, newest, *transports, features=0):
    return Hello(False, bytes(16), MiB, MiB, transports, b"", oldest, newest, features).encode()


def test_later_client_that_still_offers_our_version_is_served():
    with ferrule.listen(LOOPBACK) as listener, dial(listener.address) as sock:
        client = RawHandshake(sock)
        client.say(Kind.HELLO, hello(2, 4, "tcp", features=0xFFFF) + b"a later field")
        answer = Hello.decode(client.hear()[1])
        assert (answer.oldest, answer.newest, answer.features) == (2, 2, 0)
        listener.accept(timeout=PATIENCE).abort()
        assert client.hear()[0] is Kind.ACCEPT


def test_client_with_no_version_in_common_is_told_ours_and_never_shown():
    with ferrule.listen(LOOPBACK) as listener, dial(listener.address) as sock:
        client = RawHandshake(sock)
        client.say(Kind.HELLO, b"\x03\x04 and a layout of its own")
        kind, body = client.hear()
        assert kind is Kind.REFUSE
        code, text = decode_note(body)
        assert code == Refusal.VERSION
        assert b"server speaks wire version 2 and the client wire versions 3 to 4" in text
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ((Kind.HELLO, hello(3, 3)), "version 2, but it chose wire version 3"),
        ((Kind.REFUSE, encode_note(Refusal.VERSION, b"only 3\n")), r"version 2, but .*only 3\\x0a"),
    ],
    ids=["chosen", "refused"],
)
def test_server_of_another_version_is_named_as_such(record, words):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        dialing = background(ferrule.connect, listening.getsockname())
        with listening.accept()[0] as sock:
            server = RawHandshake(sock, is_server=True)
            server.hear()
            server.say(*record)
            with pytest.raises(ferrule.ProtocolError, match=words):
                dialing.result(PATIENCE)


@pytest.mark.parametrize("secret", [False, "word"])
def test_client_of_version_1_is_refused_with_both_versions_named(caplog, secret):
    words = "the server speaks wire version 2 and the client wire version 1"
    with ferrule.listen(LOOPBACK, secret=secret) as listener, dial(listener.address) as sock:
        sock.sendall(OLD_HELLO)
        answer = read_until_hang_up(sock)
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0)
    assert answer[:9] == b"\x89ferrule\x08"
    assert answer[11] == Refusal.VERSION
    assert answer[14:].startswith(words.encode())
    assert [each.levelno for each in caplog.records if words in each.message] == [logging.WARNING]


@pytest.mark.parametrize("secret", [False, "word"])
def test_server_of_version_1_is_named_with_both_versions(secret):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        dialing = background(ferrule.connect, listening.getsockname(), secret=secret)
        with listening.accept()[0] as sock:
            sock.sendall(OLD_REFUSAL)
            with pytest.raises(ferrule.ProtocolError, match=r"wire version 2, .* version 1"):
                dialing.result(PATIENCE)


def test_features_of_a_later_server_are_ignored():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        dialing = background(ferrule.connect, listening.getsockname(), transports=["tcp"])
        with listening.accept()[0] as sock:
            server = RawHandshake(sock, is_server=True)
            server.hear()
            server.say(Kind.HELLO, hello(2, 2, features=0xFFFF))
            server.say(Kind.ACCEPT, encode_note(1, b"welcome"))
            connection = dialing.result(PATIENCE)
            connection.abort()
    assert connection.private_data == b"welcome"
