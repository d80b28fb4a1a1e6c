"""Meeting a peer of another release."""

import socket

import pytest

import ferrule
from ferrule._protocol.handshake import Hello, Kind, Refusal, decode_note, encode_note
from tests.faults.by_hand import Greeter, dial
from tests.faults.kit import LOOPBACK, PATIENCE, MiB, background


def hello(oldest, newest, *transports):
    return Hello(False, bytes(16), MiB, MiB, transports, b"", oldest, newest).encode()


def test_later_client_that_still_offers_our_version_is_served():
    with ferrule.listen(LOOPBACK) as listener, dial(listener.address) as sock:
        client = Greeter(sock)
        client.say(Kind.HELLO, hello(1, 3, "tcp") + b"a later field")
        answer = Hello.decode(client.hear()[1])
        assert (answer.oldest, answer.newest) == (1, 1)
        listener.accept(timeout=PATIENCE).abort()
        assert client.hear()[0] is Kind.ACCEPT


def test_client_with_no_version_in_common_is_told_ours_and_never_shown():
    with ferrule.listen(LOOPBACK) as listener, dial(listener.address) as sock:
        client = Greeter(sock)
        client.say(Kind.HELLO, hello(2, 3, "tcp"))
        kind, body = client.hear()
        assert kind is Kind.REFUSE
        assert decode_note(body) == (Refusal.VERSION, b"the server speaks version 1")
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ((Kind.HELLO, hello(2, 2)), "chose version 2"),
        ((Kind.REFUSE, encode_note(Refusal.VERSION, b"only version 2")), "only version 2"),
    ],
    ids=["chosen", "refused"],
)
def test_server_of_another_version_is_named_as_such(record, words):
    with socket.create_server(("127.0.0.1", 0)) as door:
        dialing = background(ferrule.connect, door.getsockname())
        with door.accept()[0] as sock:
            server = Greeter(sock, is_server=True)
            server.hear()
            server.say(*record)
            with pytest.raises(ferrule.ProtocolError, match=words):
                dialing.result(PATIENCE)
