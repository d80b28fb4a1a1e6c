"""UCX's TCP transport against a peer that speaks it by hand, so that every byte is seen."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from tests.interop.ucx_support import (
    ACK,
    ACK_WITH_REQUEST,
    FIN,
    FIRST_FLUSH,
    HIGHER,
    LOWER,
    MAGIC,
    MIDDLE,
    WAIT,
    HandPeer,
    Recorder,
    eventually,
    frame,
)


@pytest.fixture
def ours():
    with Recorder(f"{MIDDLE}:0") as interface:
        yield interface


@pytest.fixture
def peer():
    with HandPeer(LOWER) as hand:
        yield hand


@pytest.fixture
def higher_peer():
    with HandPeer(HIGHER) as hand:
        yield hand


def flushed(serial):
    return frame(34, serial.to_bytes(4, "little"))


def put(address=0, size=0, serial=0):
    return frame(
        33, b"".join(map(int.to_bytes, (address, size, serial), (8, 8, 4), ["little"] * 3))
    )


def test_sends_wait_for_the_acknowledgement_and_keep_their_order(ours, peer):
    endpoint = ours.connect(*peer.addresses)
    for number in range(100):
        endpoint.send(5, bytes([number]))
    sock = peer.accept()
    sock.expect(MAGIC + ours.request())
    with pytest.raises(TimeoutError, match="flushing"):
        endpoint.flush(timeout=0.05)
    assert sock.is_quiet()
    sock.send(ACK)
    sock.expect(b"".join(frame(5, bytes([number])) for number in range(100)))


def test_a_flush_is_an_empty_put_and_only_follows_a_message(ours, peer):
    endpoint, sock = peer.answer(ours)
    endpoint.flush(timeout=WAIT)
    for serial, expected in enumerate([FIRST_FLUSH, put(serial=1)]):
        endpoint.send(5, b"hi")
        with ThreadPoolExecutor() as pool:
            flushing = pool.submit(endpoint.flush, timeout=WAIT)
            sock.expect(bytes.fromhex("05 02000000 6869") + expected)
            assert not flushing.done()
            sock.send(flushed(serial))
            flushing.result()
        endpoint.flush(timeout=WAIT)
    endpoint.keepalive()
    sock.expect(bytes.fromhex("23 00000000"))


def test_a_stream_split_at_every_byte_is_understood(ours, peer):
    sock = peer.dial(ours.address)
    for byte in MAGIC + peer.request() + frame(35) + frame(5, b"hi") + put(serial=77):
        sock.send(bytes([byte]))
    sock.expect(ACK + bytes.fromhex("22 04000000 4d000000"))
    assert ours.next_message() == (5, b"hi")


def test_each_move_is_logged_with_both_states_and_addresses(ours, peer, caplog):
    caplog.set_level(logging.DEBUG, "ferrule")
    peer.introduce(ours, 7)
    peer.answer(ours)[0].flush(timeout=WAIT)
    moves = [line.split(": ")[-1] for line in caplog.messages if f"{ours.address} <-> " in line]
    assert moves == [
        "closed -> waiting for the magic number",
        "waiting for the magic number -> accepting",
        "accepting -> connected",
        "closed -> connecting",
        "connecting -> waiting for the acknowledgement",
        "waiting for the acknowledgement -> connected",
    ]
    assert f"{ours.address} <-> {peer.host}:{peer.port}: accepting -> connected" in caplog.messages


def test_a_control_packet_waits_behind_a_half_written_frame(ours, peer):
    endpoint, sock = peer.answer(ours)
    message, sent = frame(1, b"x" * 65536), 0
    with pytest.raises(TimeoutError, match="waiting for room"):
        for sent in range(2000):  # noqa: B007
            endpoint.send(1, message[5:], timeout=0.2)
    sock.send(peer.request() + frame(2))
    assert ours.next_message() == (2, b"")
    frames = []
    for _ in range(sent + 1):
        header = sock.read(5)
        frames.append(header + sock.read(int.from_bytes(header[1:], "little")))
    assert (frames.count(ACK), frames.count(message)) == (1, sent)
    endpoint.close()
    sock.expect(FIN)  # and not the message whose send timed out


def test_a_later_endpoint_reuses_the_socket_with_its_number(ours, peer):
    second = peer.introduce(ours, 1)
    first_endpoint, first = peer.answer(ours, 0)
    first_endpoint.close()
    first.expect_end()
    ours.connect(*peer.addresses).send(3, b"second")
    second.expect(ours.request(1))
    second.send(ACK)
    second.expect(frame(3, b"second"))


def test_a_repeated_request_is_harmless(ours, peer):
    sock = peer.introduce(ours)
    sock.send(peer.request())
    sock.expect(ACK)
    peer.dial(ours.address, MAGIC + peer.request()).expect_end()
    sock.send(frame(1, b"still here"))
    assert ours.next_message() == (1, b"still here")


def test_padding_is_part_of_a_peer_address(ours, peer):
    peer.introduce(ours)
    peer.dial(ours.address, MAGIC + peer.request()[:-1] + b"\1").expect(ACK)


def test_the_higher_address_gives_up_its_own_socket(ours, peer):
    ours.connect(*peer.addresses).send(1, b"once")
    dialed = peer.accept()
    dialed.expect(MAGIC + ours.request())
    peer.dial(ours.address, MAGIC + peer.request()).expect(ACK_WITH_REQUEST + frame(1, b"once"))
    dialed.expect_end()


def test_the_lower_address_holds_the_loser_until_its_own_is_acknowledged(ours, higher_peer, caplog):
    caplog.set_level(logging.DEBUG, "ferrule")
    ours.connect(*higher_peer.addresses).send(1, b"once")
    winner = higher_peer.accept()
    winner.expect(MAGIC + ours.request())
    loser = higher_peer.dial(ours.address, MAGIC + higher_peer.request())
    eventually(lambda: "accepting -> held" in caplog.text)
    assert loser.is_quiet()
    winner.send(ACK_WITH_REQUEST)
    winner.expect(frame(1, b"once"))
    loser.expect_end()


def test_a_request_for_a_pair_that_is_connected_is_closed(ours, peer):
    endpoint, _ = peer.answer(ours)
    endpoint.flush(timeout=WAIT)
    peer.dial(ours.address, MAGIC + peer.request()).expect_end()
    assert not endpoint.closed


def test_closing_a_two_way_endpoint_sends_fin_and_keeps_receiving(ours, peer):
    endpoint, sock = peer.answer(ours)
    sock.send(peer.request())
    sock.expect(ACK)
    endpoint.send(1, b"last")
    endpoint.close()
    sock.expect(frame(1, b"last") + FIN)
    sock.send(frame(2, b"after") + FIN)
    assert ours.next_message() == (2, b"after")
    sock.expect_end()
    with pytest.raises(ferrule.Closed):
        endpoint.send(1, b"")


def test_an_endpoint_still_sends_after_the_peers_fin(ours, peer):
    endpoint, sock = peer.answer(ours)
    sock.send(peer.request() + FIN + put())
    sock.expect(ACK + flushed(0))
    endpoint.send(1, b"more")
    endpoint.close()
    sock.expect(frame(1, b"more"))
    sock.expect_end()


def test_a_socket_closed_in_the_handshake_is_dialed_again(ours, peer):
    ours.connect(*peer.addresses).send(1, b"kept")
    for attempt in range(25):
        sock = peer.accept()
        sock.expect(MAGIC + ours.request())
        if attempt < 24:
            sock.close()
    sock.send(ACK)
    sock.expect(frame(1, b"kept"))


def test_the_number_of_attempts_is_an_option(peer):
    with pytest.raises(ValueError, match="connect_attempts"):
        Recorder(f"{MIDDLE}:0", connect_attempts=0)
    with Recorder(f"{MIDDLE}:0", connect_attempts=2) as ours:
        endpoint = ours.connect(*peer.addresses)
        for _ in range(2):
            peer.accept().close()
        with pytest.raises(TimeoutError, match="all 2 attempts"):
            endpoint.flush(timeout=60)


def test_the_twenty_fifth_closed_socket_is_a_timeout_that_close_reports(ours, peer):
    endpoint = ours.connect(*peer.addresses)
    endpoint.send(1, b"lost")
    for _ in range(25):
        peer.accept().close()
    eventually(lambda: endpoint.closed)
    with pytest.raises(TimeoutError, match="all 25 attempts"):
        endpoint.close()
    endpoint.close()
    peer.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        peer.listener.accept()


def test_nobody_listening_fails_at_once(ours):
    with socket.socket() as unused:
        unused.bind((LOWER, 0))
        with pytest.raises(ConnectionRefusedError, match="nobody is listening"):
            ours.connect(b"\0\2\x7f\0\0\1", unused.getsockname()[1].to_bytes(2, "big"))


def test_the_lower_address_dials_an_endpoint_with_the_receivers_key(ours, higher_peer):
    endpoint = ours.endpoint()
    assert endpoint.endpoint_address == ours.iface_address + bytes.fromhex("0300000000000000")
    assert ours.endpoint().endpoint_address[2] == 5
    endpoint.send(1, b"early")
    device, port = higher_peer.addresses
    endpoint.connect(device, port + bytes.fromhex("8877665544332211"))
    sock = higher_peer.accept()
    sock.expect(MAGIC + ours.request(0x1122334455667788, flags=1) + frame(1, b"early"))
    with pytest.raises(ferrule.Error, match="make another"):
        endpoint.connect(device, port + bytes(8))
    endpoint.close()
    sock.expect_end()


def test_an_endpoint_receives_before_it_has_called_connect(ours, peer):
    endpoint = ours.endpoint()
    sock = peer.dial(ours.address, MAGIC + peer.request(3, flags=1) + frame(1, b"early"))
    assert ours.next_message() == (1, b"early")
    endpoint.connect(peer.addresses[0], peer.addresses[1] + bytes(8))
    endpoint.send(2, b"no ACK before this")
    sock.expect(frame(2, b"no ACK before this"))


def test_a_request_for_a_key_that_is_gone_is_dropped(ours, peer, caplog):
    ours.endpoint().close()
    peer.dial(ours.address, MAGIC + peer.request(3, flags=1) + frame(1)).expect_end()
    assert "endpoint 3, which is gone" in caplog.text
    assert ours.messages.empty()


def test_closing_frees_connections_that_were_never_matched(ours, peer):
    sockets = [peer.dial(ours.address), peer.dial(ours.address, MAGIC), peer.introduce(ours)]
    endpoint = ours.connect(*peer.addresses)
    sockets[-1].expect(ours.request())
    ours.close()
    for sock in sockets:
        sock.expect_end()
    with pytest.raises(ferrule.Closed):
        endpoint.flush()
    with pytest.raises(ferrule.Closed):
        ours.connect(*peer.addresses)
    Recorder(ours.address).close()


def test_a_close_that_cannot_deliver_times_out_and_aborts(ours, peer):
    endpoint = ours.connect(*peer.addresses)
    endpoint.send(1, b"never acknowledged")
    with pytest.raises(TimeoutError, match="aborted"):
        endpoint.close(timeout=0.05)
    sock = peer.accept()
    sock.expect(MAGIC + ours.request())
    sock.expect_end()


def test_a_silent_client_is_dropped(peer, caplog):
    with Recorder(handshake_timeout=0.05) as ours:
        peer.dial(ours.address, MAGIC).expect_end()
    assert "no request within 0.05 s" in caplog.text


def test_what_would_abort_a_real_peer_is_refused_before_it_is_sent(ours, peer):
    endpoint, sock = peer.answer(ours)
    with pytest.raises(ferrule.MessageTooLarge, match="65537"):
        endpoint.send(0, bytes(65537))
    for id in (-1, 32, 36, 255):
        with pytest.raises(ValueError, match="from 0 to 31"):
            endpoint.send(id, b"")
    with pytest.raises(ValueError, match="address family"):
        ours.connect(b"\0\x0a" + socket.inet_pton(socket.AF_INET6, "::1"), peer.addresses[1])
    endpoint.send(31, memoryview(b"abcdef")[::2])
    sock.expect(frame(31, b"ace"))


# What arrives after a good handshake, whether the connection lives, and what is logged.
AFTER_HANDSHAKE = {
    "no handler": (frame(31, b"x"), True, "id 31 has no handler"),
    "unknown event": (frame(32, b"\x08\0\0\0"), True, "unknown event 8"),
    "id 36": (frame(36, b"\2\0\0\0"), False, "unknown id 36"),
    "id 255": (frame(255), False, "unknown id 255"),
    "65537 bytes": (frame(0, bytes(65537)), False, "65537 bytes"),
    "4 GiB": (b"\0\xff\xff\xff\xff", False, "4294967295 bytes"),
    "put": (put(0x1122334455667788, 2) + b"hi", False, "PUT of 2 bytes"),
    "put to 0": (put(0, 2**64 - 1), False, "PUT of 18446744073709551615 bytes"),
    "empty put that is no flush": (put(4096, 0), False, "to address 0x1000"),
    "short put": (frame(33, bytes(19)), False, "wrong length, 19"),
    "short event": (frame(32, b"\1"), False, "wrong length, 1"),
    "long ack": (frame(32, b"\2\0\0\0\0"), False, "wrong length, 5"),
    "short request": (frame(32, b"\1\0\0\0"), False, "no whole address"),
}

# The same, for what follows the magic number.
OPENINGS = {
    "flags 0xfe": (lambda peer: peer.request(flags=0xFE), True, "unknown flags 0xfe"),
    "extra bytes": (lambda peer: peer.request(extra=b"x"), False, "request of 30 bytes"),
    "message first": (lambda peer: frame(1, b"x"), False, "while the connection was accepting"),
    "to-endpoint from higher": (lambda peer: peer.request(3, 1), False, "only the lower address"),
    "ack first": (lambda peer: ACK, False, "ACK when none was due"),
    "two pairs": (lambda peer: peer.request(1) + peer.request(2), False, "another connection"),
}


def check_outcome(ours, bystander, sock, lives):
    if lives:
        sock.send(frame(1, b"alive"))
        assert ours.next_message() == (1, b"alive")
    else:
        sock.expect_end()
    bystander.send(frame(2, b"unharmed"))
    assert ours.next_message() == (2, b"unharmed")


@pytest.mark.parametrize("case", AFTER_HANDSHAKE)
def test_bad_input_ends_at_most_its_own_connection(ours, peer, caplog, case):
    data, lives, reason = AFTER_HANDSHAKE[case]
    bystander, sock = peer.introduce(ours, 0), peer.introduce(ours, 1)
    sock.sock.send(data)
    check_outcome(ours, bystander, sock, lives)
    assert any(reason in line and str(peer.port) in line for line in caplog.messages)


@pytest.mark.parametrize("case", OPENINGS)
def test_a_bad_opening_ends_at_most_its_own_connection(ours, higher_peer, caplog, case):
    make, lives, reason = OPENINGS[case]
    ours.endpoint()
    bystander = higher_peer.introduce(ours, 9)
    sock = higher_peer.dial(ours.address, MAGIC + make(higher_peer))
    if lives or case == "two pairs":
        sock.expect(ACK)
    check_outcome(ours, bystander, sock, lives)
    assert reason in caplog.text


def test_a_wrong_magic_number_closes_the_socket(ours, peer, caplog):
    peer.dial(ours.address, b"GET / HTTP/1.1\r\n").expect_end()
    assert "not UCX's magic number" in caplog.text


def test_bad_input_fails_the_endpoint_on_that_socket(ours, peer):
    endpoint, sock = peer.answer(ours)
    sock.send(flushed(5))
    sock.expect_end()
    with pytest.raises(ferrule.ProtocolError, match="flush 5, which is not under way"):
        endpoint.flush(timeout=WAIT)
