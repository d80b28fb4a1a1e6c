"""`ssl=` checks what the `ssl` module would, and says which check failed."""

import contextlib
import logging
import ssl

import pytest

import ferrule
from ferrule._protocol.handshake import MAX_BODY, Kind
from tests.certificates import Authority, name_in
from tests.faults import kit
from tests.faults.by_hand import RawHandshake, dial, read_until_hang_up
from tests.faults.kit import LOOPBACK, PATIENCE, MiB, background, error_of


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("theirs"))


@pytest.fixture
def refusal(caplog):
    """What the client raises, and what the server logs. The application must see nothing."""

    def refusal(server, client):
        with ferrule.listen(LOOPBACK, **server) as listener:
            with pytest.raises(ferrule.AuthenticationError) as caught:
                ferrule.connect(listener.address, timeout=PATIENCE, **client)
            kit.eventually(lambda: "turned away" in caplog.text)
            assert type(error_of(listener.next_request, timeout=0)) is TimeoutError
        return str(caught.value), caplog.text

    caplog.set_level(logging.WARNING, "ferrule")
    return refusal


@pytest.mark.parametrize("secret", [False, "as well"])
def test_each_side_sees_the_certificate_of_the_other(front, transport, ours, secret):
    options = {"transports": [transport], "secret": secret}
    with front.listen(LOOPBACK, ssl=ours.server(checks_clients=True), **options) as listener:
        dialing = background(front.connect, listener.address, ssl=ours.client("alice"), **options)
        request = listener.next_request(timeout=PATIENCE)
        assert name_in(request.peer_certificate) == "alice"
        with request.accept() as server, dialing.result(PATIENCE) as client:
            assert name_in(server.peer_certificate) == "alice"
            assert name_in(client.peer_certificate) == "server"
            assert (client.encrypted, server.encrypted, client.transport) == (True, True, transport)
            kit.round_trip(client, server, MiB)


@pytest.mark.parametrize("named", [None, "localhost", ""])
def test_client_needs_no_certificate_unless_the_server_asks(ours, named):
    with ferrule.listen(LOOPBACK, ssl=ours.server()) as listener:
        options = {"ssl": ours.client(), "server_hostname": named}
        dialing = background(ferrule.connect, listener.address, **options)
        with listener.accept(timeout=PATIENCE) as server, dialing.result(PATIENCE):
            assert server.peer_certificate is None


def test_chain_that_takes_several_records(ours):
    ours.issue("many", ",".join(["IP:127.0.0.1", *(f"DNS:host{n}.test" for n in range(1200))]))
    with ferrule.listen(LOOPBACK, ssl=ours.server("many")) as listener:
        dialing = background(ferrule.connect, listener.address, ssl=ours.client())
        with listener.accept(timeout=PATIENCE), dialing.result(PATIENCE) as client:
            assert len(client.peer_certificate["subjectAltName"]) == 1201


def test_wrong_host_name(ours, refusal):
    said, _ = refusal({"ssl": ours.server()}, {"ssl": ours.client(), "server_hostname": "b.test"})
    assert "Hostname mismatch, certificate is not valid for 'b.test'" in said


def test_host_that_was_dialed_is_checked_by_default(ours, refusal):
    ours.issue("elsewhere", "DNS:elsewhere.test")
    said, _ = refusal({"ssl": ours.server("elsewhere")}, {"ssl": ours.client()})
    assert "not valid for '127.0.0.1'" in said


@pytest.mark.parametrize("by_default", [False, True])
def test_server_of_another_authority(ours, theirs, refusal, by_default):
    said, logged = refusal({"ssl": theirs.server()}, {"ssl": by_default or ours.client()})
    assert "its certificate failed a check" in said
    assert "unknown ca" in logged


def test_client_without_a_certificate(ours, refusal):
    said, logged = refusal({"ssl": ours.server(checks_clients=True)}, {"ssl": ours.client()})
    assert "certificate required" in said
    assert "did not return a certificate" in logged


def test_client_of_another_authority(ours, theirs, refusal):
    context = ours.client()
    context.load_cert_chain(*theirs.issue("mallory"))
    said, logged = refusal({"ssl": ours.server(checks_clients=True)}, {"ssl": context})
    assert "unknown ca" in said
    assert "its certificate failed a check" in logged


def test_certificate_does_not_stand_in_for_the_secret(ours, refusal):
    both = refusal({"ssl": ours.server(), "secret": "a"}, {"ssl": ours.client(), "secret": "b"})
    assert all("the secrets differ" in text for text in both)


@pytest.mark.parametrize("lacking", ["client", "server"])
@pytest.mark.parametrize("instead", [{}, {"secret": "word"}])
def test_ssl_on_one_side_only(ours, refusal, lacking, instead):
    sides = {"server": {"ssl": ours.server()}, "client": {"ssl": ours.client()}, lacking: instead}
    assert all(f"the {lacking} does not use ssl" in text for text in refusal(**sides))


def test_older_tls_is_refused(ours, refusal):
    context = ours.client()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    assert all(
        "allow TLS 1.3" in text for text in refusal({"ssl": ours.server()}, {"ssl": context})
    )


def test_endless_certificate_records_are_cut_off(ours, caplog):
    caplog.set_level(logging.INFO, "ferrule")
    with ferrule.listen(LOOPBACK, ssl=ours.server()) as listener, dial(listener.address) as sock:
        handshake = RawHandshake(sock)
        handshake.hello(has_ssl=True)
        with contextlib.suppress(ConnectionError):
            for _ in range(MiB // MAX_BODY):
                handshake.say(Kind.CERTIFY)
        read_until_hang_up(sock)
        kit.eventually(lambda: "its certificates take over" in caplog.text)


def test_nodes_take_a_context_for_each_side(front, ours):
    def node(name):
        return front.Node(LOOPBACK, ssl=(ours.server(name, checks_clients=True), ours.client(name)))

    with node("alice") as alice, node("bob") as bob:
        to_bob, to_alice = alice.connect(bob.address), bob.accept(timeout=PATIENCE)
        names = [name_in(connection.peer_certificate) for connection in (to_bob, to_alice)]
        assert names == ["bob", "alice"]
        kit.round_trip(to_bob, to_alice)


def node_of(authority, name, as_client=None):
    server = authority.server(name, checks_clients=True)
    return ferrule.Node(LOOPBACK, ssl=(server, authority.client(as_client or name)))


def hello_of(node, context):
    """What a node tells any peer."""
    with ferrule.listen(LOOPBACK, ssl=context) as listener:
        dialing = background(error_of, node.connect, listener.address, timeout=PATIENCE)
        request = listener.next_request(timeout=PATIENCE)
        request.reject()
        assert type(dialing.result(PATIENCE)) is ferrule.Rejected
    return request.private_data


def test_caller_cannot_claim_the_id_of_a_node_with_another_certificate(ours):
    with node_of(ours, "alice") as alice, node_of(ours, "bob") as bob:
        claim = {"private_data": hello_of(bob, ours.server("mallory")), "timeout": PATIENCE}
        with pytest.raises(ferrule.Rejected, match="does not match the certificate"):
            ferrule.connect(alice.address, ssl=ours.client("mallory"), **claim)
        to_bob = alice.connect(bob.address)
        assert name_in(to_bob.peer_certificate) == "bob"
        kit.round_trip(to_bob, bob.accept(timeout=PATIENCE))


def test_server_cannot_claim_the_id_of_a_node_with_another_certificate(ours):
    context = ours.server("mallory")
    with (
        node_of(ours, "alice") as alice,
        node_of(ours, "bob") as bob,
        ferrule.listen(LOOPBACK, ssl=context) as mallory,
    ):
        hello = hello_of(bob, context)
        dialing = background(error_of, alice.connect, mallory.address, timeout=PATIENCE)
        accepting = background(error_of, mallory.next_request(timeout=PATIENCE).accept, hello)
        error = dialing.result(2 * PATIENCE)
        accepting.result(PATIENCE)
        assert type(error) is ferrule.AuthenticationError
        assert "does not match the certificate" in str(error)


@pytest.mark.parametrize("other_name", ["bob", "alice"])
def test_nodes_with_certificates_that_dial_at_once_share_a_connection(ours, other_name):
    for _ in range(5):
        with node_of(ours, "alice") as one, node_of(ours, other_name) as other:
            dialing = background(other.connect, one.address, timeout=PATIENCE)
            kit.round_trip(one.connect(other.address, timeout=PATIENCE), dialing.result(PATIENCE))
            assert type(error_of(one.accept, timeout=0)) is TimeoutError
            kit.round_trip(one.connect(one.address), one.accept(timeout=PATIENCE))


def test_node_with_two_certificates_is_told_so(ours):
    with node_of(ours, "alice", as_client="carol") as alice, node_of(ours, "bob") as bob:
        error = error_of(alice.connect, bob.address, timeout=PATIENCE)
        assert type(error) is ferrule.Rejected
        assert "use one, unchanged, in both ssl contexts" in str(error)


@pytest.mark.parametrize("secret", [False, "as well"])
@pytest.mark.parametrize("mode", [ssl.CERT_NONE, ssl.CERT_OPTIONAL])
def test_node_must_demand_certificates(ours, mode, secret):
    server = ours.server()
    server.verify_mode = mode
    with pytest.raises(ValueError, match="CERT_REQUIRED"):
        ferrule.Node(LOOPBACK, ssl=(server, ours.client("server")), secret=secret)


def test_node_must_have_a_certificate(ours):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.verify_mode = ssl.CERT_REQUIRED
    with pytest.raises(ValueError, match="needs a certificate"):
        ferrule.Node(LOOPBACK, ssl=(server, ours.client()))


def test_options_that_cannot_be_honoured_raise(ours):
    server, client, nowhere = ours.server(), ours.client(), "127.0.0.1:1"
    for call, address, options, words in [
        (ferrule.listen, LOOPBACK, {"ssl": client}, "a server's context"),
        (ferrule.listen, LOOPBACK, {"ssl": True}, "a server's context"),
        (ferrule.connect, nowhere, {"ssl": server}, "a client's context"),
        (ferrule.Node, LOOPBACK, {"ssl": server}, "server_context, client_context"),
        (ferrule.connect, nowhere, {"server_hostname": "a"}, "only for connecting with ssl"),
        (ferrule.listen, LOOPBACK, {"ssl": server, "server_hostname": "a"}, "only for connecting"),
        (ferrule.connect, f"rdma://{nowhere}", {"ssl": client}, "no room for ssl"),
        (ferrule.connect, nowhere, {"encrypt": True}, "needs a secret or ssl"),
    ]:
        with pytest.raises(ValueError, match=words):
            call(address, **options)
    with pytest.raises(TypeError, match="SSLContext"):
        ferrule.connect(nowhere, ssl="ca.pem")
