"""A host that cannot be reached is lost. One that is only silent is not."""

import contextlib
import ctypes
import itertools
import os
import sys
import time

import pytest

import ferrule
from tests.faults import hosts, kit
from tests.faults.kit import PATIENCE, MiB, background, error_of, payload
from tests.faults.programs import read_to_the_end
from tests.faults.puppet import Puppet

PEER_TIMEOUT = 2
A_FEW_SECONDS = 5


def idle(connection):
    connection.recv()


def trickling(connection):
    while True:
        connection.send(b"x")
        time.sleep(0.05)


def sending(connection):
    while True:
        connection.send(bytes(MiB))
        time.sleep(0.02)


def receiving(connection):
    while True:
        connection.recv()


def not_calling(connection):
    kit.eventually(lambda: connection.closed)
    connection.recv(timeout=0)


def flooding(connection):
    while True:
        connection.send(bytes(MiB))


# What this side does when the network goes, and what the other does.
STATES = {
    "idle": (idle, idle),
    "not calling": (not_calling, idle),
    "sending little": (trickling, receiving),
    "sending much": (sending, receiving),
    "receiving": (receiving, sending),
    "waiting for credit": (flooding, not_calling),
}
DROP = "nft add table inet cut", "nft add chain inet cut in {{ type filter hook {} priority 0 ; }}"
CUTS = {
    "packets vanish": ("far", DROP[0], DROP[1].format("input"), "nft add rule inet cut in drop"),
    "far link goes down": ("far", "ip link set cable down"),
    "own link goes down": ("near", "ip link set cable down"),
    "own address goes": ("near", "ip address flush dev cable"),
}


def serve(my):
    options = {"peer_timeout": PEER_TIMEOUT, "max_buffered": 4 * MiB}
    my.listener = ferrule.listen(f"{hosts.FAR}:0", **options)

    def accept_all():
        for request in my.listener:
            background(STATES[request.private_data.decode()][1], request.accept())

    background(accept_all)
    return my.listener.address


def connect_in_every_state(my, address):
    my.calls = {}
    for front, state in itertools.product(kit.FRONTS, STATES):
        connect = kit.front_named(front).connect
        connection = connect(address, private_data=state.encode(), peer_timeout=PEER_TIMEOUT)
        my.calls[front, state] = background(STATES[state][0], connection)


def outcomes(my):
    return {key: (call.exception(30), call.ended) for key, call in my.calls.items()}


@pytest.fixture(scope="module")
def cut_networks():
    """Every cut is made at once, on a network of its own, since each takes seconds to show."""
    with contextlib.ExitStack() as stack:
        networks = {}
        for name, (where, *commands) in CUTS.items():
            near, far = stack.enter_context(hosts.two_hosts())
            near.call(kit.start_bystander)
            near.call(connect_in_every_state, far.call(serve))
            time.sleep(0.1)
            networks[name] = near, time.monotonic()
            (near if where == "near" else far).call(hosts.run, *commands)
            networks[name] += (time.monotonic(),)
        yield networks


@pytest.mark.parametrize("cut", CUTS)
def test_losing_the_network_gives_peer_lost_soon_after_peer_timeout(cut_networks, cut):
    near, before, after = cut_networks[cut]
    for case, (error, ended) in near.call(outcomes).items():
        assert type(error) is ferrule.PeerLost, case
        assert before + PEER_TIMEOUT < ended < after + PEER_TIMEOUT + A_FEW_SECONDS, case
    near.call(kit.finish_bystander)


def test_network_lost_as_the_server_accepts_is_noticed():
    def take_request(my):
        my.request = my.listener.next_request(timeout=PATIENCE)

    def accept_and_wait(my):
        started = time.monotonic()
        error = error_of(lambda: my.request.accept().recv(timeout=20))
        return type(error), time.monotonic() - started

    with hosts.two_hosts() as (near, far):
        address = near.call(kit.listen_in, "tcp", {"peer_timeout": 1}, f"{hosts.NEAR}:0")
        far.start(lambda my: ferrule.connect(address))
        near.call(take_request)
        far.stop()
        near.call(hosts.run, DROP[0], DROP[1].format("input"), "nft add rule inet cut in drop")
        error, seconds = near.call(accept_and_wait)
    assert error is ferrule.PeerLost
    assert seconds < 1 + A_FEW_SECONDS


@contextlib.contextmanager
def outage(near, far):
    for host in near, far:
        host.call(hosts.run, DROP[0], DROP[1].format("input"))
        host.call(hosts.run, 'nft add rule inet cut in iifname "cable" drop')
    yield
    for host in near, far:
        host.call(hosts.run, "nft delete table inet cut")


def listen_far(my, peer_timeout):
    my.listener = ferrule.listen(f"{hosts.FAR}:0", peer_timeout=peer_timeout)
    return my.listener.address


def test_outage_shorter_than_peer_timeout_ends_nothing():
    """The connections are of different ages, so that it strikes at any point between two probes."""

    def echo_all(my):
        background(lambda: [background(kit.echo, request.accept()) for request in my.listener])

    def connect_many(my):
        my.connections = []
        for front in kit.FRONTS * 6:
            my.connections.append(kit.front_named(front).connect(address, peer_timeout=limit))
            time.sleep(0.1)

    def send_on_some(my):
        for connection in my.connections[::3]:
            connection.isend(bytes(MiB))

    def ask_all(my):
        for connection in my.connections[::3]:
            assert connection.recv(timeout=PATIENCE) == bytes(MiB)
        time.sleep(2)  # past the moment at which they would have been given up
        return [each.send(b"x") or each.recv(timeout=PATIENCE) for each in my.connections]

    limit = 4
    with hosts.two_hosts() as (near, far):
        address = far.call(listen_far, limit)
        far.call(echo_all)
        near.call(connect_many)
        with outage(near, far):
            near.call(send_on_some)
            time.sleep(0.85 * limit)
        assert near.call(ask_all) == [b"x"] * 12


def test_what_was_sent_before_an_exit_arrives_after_an_outage(capfd):
    """The receiver's own message is what a closed socket would answer with a reset."""

    def send_and_leave(my, leave, status):
        for number in range(3):
            my.connection.send(payload(number, 100))
        leave(status)

    def read_all(my):
        return [read_to_the_end(connection) for connection in my.connections]

    endings = [(sys.exit, 0, None), (sys.exit, 3, "SystemExit"), (os._exit, 0, "")]
    with hosts.two_hosts() as (near, far), contextlib.ExitStack() as stack:
        enter = "nsenter", "--target", near.pid, "--user", "--net", "--preserve-credentials"
        senders = [stack.enter_context(Puppet(*enter)) for _ in endings]
        address = far.call(listen_far, 20)
        for sender in senders:
            sender.call(lambda my: None)
        far.start(accept_many, len(senders))
        for sender in senders:
            sender.call(lambda my: setattr(my, "connection", ferrule.connect(address)))
        far.result()
        with outage(near, far):
            far.call(lambda my: my.connections[0].send(b"crossing"))
            for sender, (leave, status, _) in zip(senders, endings, strict=True):
                sender.start(send_and_leave, leave, status)
            time.sleep(8)
            assert [sender.process.poll() for sender in senders] == [0, 3, 0]
        sent = [payload(number, 100) for number in range(3)]
        assert far.call(read_all) == [(sent, reason) for _, _, reason in endings]
    assert capfd.readouterr().err == ""


SILENCE = 4  # longer than a peer_timeout of 1 s and all its slack
MESSAGES = 12


def hold_the_gil(my):
    ctypes.PyDLL(None).sleep(SILENCE)


def accept_many(my, count):
    my.connections = [my.listener.accept(timeout=PATIENCE) for _ in range(count)]


def take_all_and_answer(my):
    for connection in my.connections:
        count = MESSAGES if connection.private_data == b"flooded" else 0
        connection.send(bytes(kit.number_of(connection.recv()) for _ in range(count)))


def talk(connection, count):
    for number in range(count):
        connection.send(payload(number, MiB))
    return connection.recv()


def test_peer_that_is_stopped_holds_the_gil_or_does_not_read_is_not_lost():
    def listen(my, max_buffered):
        my.listener = ferrule.listen(kit.LOOPBACK, peer_timeout=1, max_buffered=max_buffered)
        return my.listener.address

    cases = list(itertools.product(kit.FRONTS, kit.TRANSPORTS, [b"idle", b"flooded"]))
    with Puppet() as stopped, Puppet() as computing, Puppet() as deaf:
        connections = []
        for peer in stopped, computing, deaf:
            address = peer.call(listen, 2 * MiB if peer is deaf else 64 * MiB)
            peer.start(accept_many, len(cases))
            for front, transport, state in cases:
                options = {"transports": [transport], "peer_timeout": 1, "private_data": state}
                count = MESSAGES if state == b"flooded" else 0
                connections.append((kit.front_named(front).connect(address, **options), count))
            peer.result()
        stopped.stop()
        computing.start(hold_the_gil)
        talks = [(background(talk, *each), each[1]) for each in connections]
        computing.result()
        assert not any(call.done() for call, _ in talks)
        stopped.resume()
        for peer in stopped, computing, deaf:
            peer.call(take_all_and_answer)
        for call, count in talks:
            assert call.result(PATIENCE) == bytes(range(count))
