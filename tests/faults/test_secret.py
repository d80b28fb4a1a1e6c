"""With a secret, no stranger reaches the application, and no client trusts a false server."""

import contextlib
import logging
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule._protocol.handshake import Kind, encode_note
from ferrule._runtime import throttle
from tests.certificates import Authority
from tests.faults import kit
from tests.faults.by_hand import RawHandshake, dial, read_until_hang_up
from tests.faults.kit import LOOPBACK, PATIENCE, background, error_of

SECRET = b"correct horse"


@pytest.fixture
def listener(front):
    """Afterwards, the next request that it shows must be that of a rightful client."""
    with front.listen(LOOPBACK, secret=SECRET) as listener:
        yield listener
        dialing = background(front.connect, listener.address, secret=SECRET, private_data=b"right")
        with listener.accept(timeout=PATIENCE) as server, dialing.result(PATIENCE):
            assert server.private_data == b"right"


def heard_only_an_alert(sock):
    """TLS's shortest refusal, which holds nothing to guess the secret against."""
    answer = read_until_hang_up(sock)
    return answer == b"" or (answer[0], len(answer)) == (21, 7)


@pytest.mark.on_rdma
def test_same_secret_connects_whether_text_or_bytes(front, transport):
    with front.listen(LOOPBACK, secret="clé") as listener:
        options = {"secret": "clé".encode(), "transports": [transport]}
        dialing = background(front.connect, listener.address, **options)
        with listener.accept(timeout=PATIENCE) as server, dialing.result(PATIENCE) as client:
            assert client.transport == transport
            kit.round_trip(client, server)


@pytest.mark.parametrize("secret", [None, b"wrong", SECRET[:-1], SECRET + b"!", SECRET + b"\0"])
def test_wrong_or_missing_secret_never_reaches_the_application(front, listener, secret, caplog):
    caplog.set_level(logging.DEBUG, "ferrule")
    with pytest.raises(ferrule.AuthenticationError, match=str(listener.address)) as caught:
        front.connect(listener.address, secret=secret, timeout=5)
    assert "horse" not in caplog.text + str(caught.value)


def test_wrong_secrets_leave_one_warning_in_each_interval(front, listener, caplog, monkeypatch):
    def warnings_after(count):
        for _ in range(count):
            with pytest.raises(ferrule.AuthenticationError):
                front.connect(listener.address, secret="wrong")
        front.listen(LOOPBACK).close()  # the server logs just after it has answered
        return [each.message for each in caplog.records if each.levelno == logging.WARNING]

    monkeypatch.setattr(throttle, "WARNING_INTERVAL", 3600)
    [warning] = warnings_after(20)
    assert warning.startswith(f"{listener.address.host}:")
    assert warning.endswith("the secrets differ")
    monkeypatch.setattr(throttle, "WARNING_INTERVAL", 0)
    assert warnings_after(1)[1].endswith("(19 more since the last warning)")


def test_client_with_a_secret_refuses_a_server_without(front):
    with front.listen(LOOPBACK) as listener:
        with pytest.raises(ferrule.AuthenticationError, match="no secret"):
            front.connect(listener.address, secret=SECRET)
        assert type(error_of(listener.next_request, timeout=0.05)) is TimeoutError


def test_replayed_handshake_is_refused(listener):
    with dial(listener.address) as sock:
        recorded = RawHandshake(sock)
        recorded.begin("tcp", SECRET)
        listener.next_request(timeout=PATIENCE).reject()
    with dial(listener.address) as sock:
        replay, hello_size = RawHandshake(sock), recorded.said.index(b"\x16\x03\x01", 50)
        sock.sendall(recorded.said[:hello_size])
        assert replay.hear()[0] is Kind.HELLO
        sock.sendall(recorded.said[hello_size:])
        assert heard_only_an_alert(sock)


@pytest.mark.parametrize("kind", [Kind.HELLO, Kind.TERMS, Kind.JOINED])
def test_client_that_goes_on_in_the_clear_is_refused_and_shown_nothing(listener, kind):
    with dial(listener.address) as sock:
        handshake = RawHandshake(sock)
        handshake.hello("tcp", has_secret=True)
        handshake.hear()
        handshake.say(kind, bytes(40))
        assert heard_only_an_alert(sock)


def test_tls_client_without_the_key_is_refused(listener):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with dial(listener.address) as sock:
        handshake = RawHandshake(sock)
        handshake.hello(has_secret=True)
        handshake.hear()
        with pytest.raises(ssl.SSLError, match="ALERT"):
            context.wrap_socket(sock)


def false_server(front, answer, **options):
    """Returns what a client's `connect` raises when `answer` is the server."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        dialing = background(front.connect, listening.getsockname(), secret=SECRET, **options)
        with listening.accept()[0] as sock:
            sock.settimeout(PATIENCE)
            handshake = RawHandshake(sock, is_server=True)
            handshake.hear()
            answer(handshake)
            return dialing.exception(PATIENCE)


def reflect_the_proof(handshake):
    handshake.hello(has_secret=True)
    handshake.send(handshake.sock.recv(4096))


def accept_without_proof(handshake):
    handshake.hello(has_secret=True)
    handshake.say(Kind.ACCEPT, encode_note(1, bytes(512)))  # a whole record, if read as TLS


def deny_having_a_secret(handshake):
    handshake.hello()
    handshake.say(Kind.ACCEPT, encode_note(1))


def prove_another_secret(handshake):
    handshake.hello(has_secret=True)
    with pytest.raises(ferrule.AuthenticationError):
        handshake.start_tls(b"wrong")


@pytest.mark.parametrize(
    "answer", [reflect_the_proof, accept_without_proof, deny_having_a_secret, prove_another_secret]
)
def test_client_refuses_a_server_that_does_not_know_the_secret(front, answer):
    assert type(false_server(front, answer)) is ferrule.AuthenticationError


def test_server_with_a_certificate_and_no_secret_learns_nothing(front, tmp_path):
    def show_a_certificate(handshake):
        handshake.hello(has_secret=True)
        with pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
            authority.server().wrap_socket(handshake.sock, server_side=True)

    authority = Authority(tmp_path)
    error = false_server(front, show_a_certificate, private_data=b"my password")
    assert type(error) is ferrule.AuthenticationError
    assert "certificate verify failed" in str(error)


def test_client_refuses_a_replayed_server(front):
    recorded = []

    def honest(handshake):
        handshake.hello(has_secret=True)
        handshake.start_tls(SECRET)
        handshake.hear()
        handshake.hello(has_secret=True)
        handshake.say(Kind.ACCEPT, encode_note(1))
        recorded.append(handshake.said)

    assert false_server(front, honest, transports=["tcp"]) is None
    error = false_server(front, lambda handshake: handshake.sock.sendall(recorded[0]))
    assert type(error) is ferrule.AuthenticationError


def test_changing_any_byte_of_the_handshake_keeps_the_client_from_connecting(transport):
    def pass_on(source, target, position, seen):
        with source, target, contextlib.suppress(OSError):
            while data := bytearray(source.recv(4096)):
                if 0 <= position - len(seen) < len(data):
                    data[position - len(seen)] ^= 1
                seen += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def connect_through_a_relay(to_server, to_client, timeout):
        up, down = bytearray(), bytearray()
        with socket.create_server(("127.0.0.1", 0)) as listening:
            arguments = {"private_data": b"role=reader", "timeout": timeout, **options}
            dialing = background(ferrule.connect, listening.getsockname(), **arguments)
            listening.settimeout(timeout)
            with (
                contextlib.suppress(TimeoutError),
                listening.accept()[0] as client,
                dial(listener.address) as server,
            ):
                background(pass_on, client.dup(), server.dup(), to_server, up)
                background(pass_on, server.dup(), client.dup(), to_client, down)
            return dialing.exception(PATIENCE), bytes(up), bytes(down)

    def positions(said):
        """TLS ignores the old version number in the header of its first record, by design."""
        first = said.index(b"\x16\x03", 51)
        return [n for n in range(len(said)) if n not in (first + 1, first + 2)]

    def accept_all():
        return [(request.private_data, error_of(accept, request)) for request in listener]

    def accept(request):
        kept.append(request.accept(b"welcome"))  # or its closing would count as handshake

    options, kept = {"secret": SECRET, "transports": [transport]}, []
    with ferrule.listen(LOOPBACK, **options) as listener, ThreadPoolExecutor(32) as pool:
        accepting = background(accept_all)
        error, up, down = connect_through_a_relay(-1, -1, PATIENCE)
        assert error is None
        changes = [(n, -1) for n in positions(up)] + [(-1, n) for n in positions(down)]
        errors = pool.map(lambda each: connect_through_a_relay(*each, 1.5)[0], changes)
        assert [each for each, error in zip(changes, errors, strict=True) if not error] == []
    assert {data for data, _ in accepting.result(PATIENCE)} == {b"role=reader"}
    for connection in kept:
        connection.abort()


def test_shared_memory_goes_only_to_the_client_that_proved_the_secret(listener):
    with dial(listener.address) as first, dial(listener.address) as second:
        handshake, other = RawHandshake(first), RawHandshake(second)
        handshake.begin("shm", SECRET)
        other.begin("shm", SECRET)
        invitation = handshake.hear()[1]
        for token in bytes(16), other.codec.token(b"client shm")[:16]:
            local, descriptors = handshake.visit(invitation, token)
            local.close()
            assert descriptors == []
        local, [memory] = handshake.visit(invitation)
        local.close()
        socket.close(memory)


def test_nodes_need_the_same_secret(front):
    with front.Node(LOOPBACK, secret=SECRET) as home, front.Node(LOOPBACK, secret=SECRET) as friend:
        for secret in None, "wrong":
            with front.Node(LOOPBACK, secret=secret) as stranger:
                for caller, called in (stranger, home), (home, stranger):
                    with pytest.raises(ferrule.AuthenticationError):
                        caller.connect(called.address)
        connection = friend.connect(home.address)
        kit.round_trip(connection, home.accept(timeout=PATIENCE))


def test_secret_that_cannot_be_honoured_raises(front):
    for call in front.listen, front.connect:
        with pytest.raises(ValueError, match="no room for proving a secret"):
            call("rdma://127.0.0.1:1", secret=SECRET)
        with pytest.raises(ValueError, match="secret is empty"):
            call("127.0.0.1:1", secret="")
