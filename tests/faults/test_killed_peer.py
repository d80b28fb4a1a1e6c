"""The peer's process is killed, at each step of a connection's life."""

import os
import signal
import time

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, MiB, background, connect_to, error_of, payload
from tests.faults.puppet import Puppet
from tests.faults.stalled import stall_every_kind_of_call

pytestmark = pytest.mark.on_rdma


@pytest.mark.parametrize("closing", [False, True], ids=["open", "closing"])
def test_every_waiting_call_ends_with_peer_lost_within_100_ms(front, transport, closing):
    def attempt():
        with Puppet() as peer:
            connection = connect_to(peer, front, transport)
            calls = stall_every_kind_of_call(connection, peer)
            time.sleep(0.1)
            if closing:
                time.sleep(0.1)
                calls["close"] = background(connection.close, timeout=None)
                kit.eventually(lambda: connection.closed)
            assert not [name for name, call in calls.items() if call.done()]
            killed = time.monotonic()
            peer.kill()
        errors = {name: type(call.exception(PATIENCE)) for name, call in calls.items()}
        assert errors == dict.fromkeys(calls, ferrule.PeerLost)
        return max(call.ended for call in calls.values()) - killed

    kit.quickest(attempt, PATIENCE if kit.GUEST else 0.1)  # an emulated clock says nothing


def test_later_calls_fail_at_once_and_connecting_again_works(front, transport, peer):
    connection = connect_to(peer, front, transport)
    peer.call(lambda my: (my.connection.send(b"last words"), my.connection.flush()))
    peer.kill()
    kit.eventually(lambda: connection.closed)
    assert connection.recv(timeout=0) == b"last words"
    for call in (
        lambda: connection.send(b"x", timeout=0),
        lambda: connection.recv(timeout=0),
        lambda: connection.probe(timeout=0),
        lambda: connection.flush(timeout=0),
        lambda: connection.get(bytes(16), bytearray(1), timeout=0),
        lambda: connection.expose(b"x"),
    ):
        with pytest.raises(ferrule.PeerLost, match=str(connection.peer_address)):
            call()
    connection.close(timeout=0)
    peer.process.wait()
    with Puppet() as successor, connect_to(successor, front, transport, connection.peer_address):
        assert successor.call(lambda my: my.connection.closed) is False


def send_for_ever(my, size):
    for number in range(1 << 62):
        my.connection.send(payload(number, size))


@pytest.mark.parametrize("size", [64, 3 * MiB])
def test_sender_killed_in_mid_flow_leaves_whole_messages_in_order(front, transport, peer, size):
    connection, buffer = connect_to(peer, front, transport), bytearray(size)
    peer.start(send_for_ever, size)
    for number in range(1 << 62):
        if number == 5:
            background(peer.kill)
        if error := error_of(connection.recv_into, buffer, timeout=PATIENCE):
            break
        assert kit.number_of(buffer) == number
    assert type(error) is ferrule.PeerLost
    assert number >= 5


@pytest.mark.parametrize("size", [64, 3 * MiB])
def test_receiver_killed_in_mid_flow_stops_a_sender(front, transport, peer, size):
    def receive_then_die(my):
        for _ in range(20):
            my.connection.recv()
        os.kill(os.getpid(), signal.SIGKILL)

    connection, message = connect_to(peer, front, transport), bytes(size)
    peer.start(receive_then_die)
    with pytest.raises(ferrule.PeerLost):
        while True:
            connection.send(message, timeout=PATIENCE)


def test_peer_killed_while_it_closes_is_never_taken_for_a_clean_close(front, transport, peer):
    def close_with_a_message_unsent(my):
        my.connection.isend(bytes(2 * MiB))
        my.closing = background(my.connection.close)
        kit.eventually(lambda: my.connection.closed)

    connection = connect_to(peer, front, transport, max_buffered=MiB)
    peer.call(close_with_a_message_unsent)
    waiting = background(connection.recv, tag=1)
    peer.kill()
    assert type(waiting.exception(PATIENCE)) is ferrule.PeerLost
    assert type(error_of(connection.recv, timeout=0)) is ferrule.PeerLost


def die_before_saying(my, name):
    from ferrule._connect.handshake import Handshake

    def say(self, kind, *body, say=Handshake.say):
        if kind.name == name:
            self.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        say(self, kind, *body)

    Handshake.say = say


SERVER_STEPS = [("tcp", "HELLO"), ("tcp", "TERMS"), ("tcp", "ACCEPT")]
SERVER_STEPS += [(kit.TRANSPORTS[-1], "INVITE"), (kit.TRANSPORTS[-1], "ACCEPT")]


@pytest.mark.parametrize(("transport", "record"), SERVER_STEPS)
def test_server_killed_at_any_step_of_opening(front, transport, record, peer):
    peer.call(die_before_saying, record)
    address = peer.call(kit.listen_in, transport, {"secret": "word"})
    peer.start(kit.accept_in)
    with pytest.raises(ferrule.PeerLost, match="during the handshake"):
        front.connect(address, transports=[transport], secret="word", timeout=PATIENCE)


CLIENT_STEPS = [("tcp", "HELLO"), ("tcp", "TERMS"), (kit.TRANSPORTS[-1], "JOINED")]


@pytest.mark.parametrize(("transport", "record"), CLIENT_STEPS)
def test_client_killed_at_any_step_of_opening_is_never_shown(front, transport, record, peer):
    options = {"transports": [transport], "secret": "word"}
    peer.call(die_before_saying, record)
    with front.listen(kit.LOOPBACK, **options) as listener:
        peer.start(lambda my, address: ferrule.connect(address, **options), listener.address)
        assert peer.process.wait(PATIENCE) == -signal.SIGKILL
        dialing = background(front.connect, listener.address, private_data=b"alive", **options)
        with listener.accept(timeout=PATIENCE) as server, dialing.result(PATIENCE):
            assert server.private_data == b"alive"


def test_client_killed_while_its_request_waits(front, transport, peer):
    with front.listen(f"{transport}://{kit.LOOPBACK}") as listener:
        peer.start(lambda my, address: ferrule.connect(address), listener.address)
        request = listener.next_request(timeout=PATIENCE)
        peer.kill()
        peer.process.wait()
        with pytest.raises(ferrule.PeerLost):
            request.accept().recv(timeout=PATIENCE)
