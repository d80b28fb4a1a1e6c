"""Other protocols, random bytes or silence at the port; crowds of clients; no descriptors left."""

import contextlib
import os
import random
import resource
import socket
import time

import pytest

import ferrule
from ferrule._protocol.handshake import MAGIC
from tests.faults import kit
from tests.faults.by_hand import RawHandshake, dial, read_until_hang_up
from tests.faults.kit import PATIENCE, MiB, background, error_of

OTHER_PROTOCOLS = [
    b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03" + bytes(506),
    b"SSH-2.0-OpenSSH_9.2\r\n",
    b"\xff" + bytes(8) + b"\x7f",
    b"*1\r\n$4\r\nPING\r\n",
    b"\x1b[2J\x1b]0;title\x07",
    MAGIC + b"\x01\xff\xff",
    MAGIC + b"\x01\x00\x00",
    MAGIC + b"\x06\x03\x00\x01\x00\x00",
]


def serve(my, front_name, options):
    def accept_all():
        while True:
            connection = my.listener.accept()
            my.accepted += 1
            background(error_of, kit.echo, connection)

    my.listener, my.accepted = kit.front_named(front_name).listen(kit.LOOPBACK, **options), 0
    background(accept_all)
    return my.listener.address


def ping(connection):
    connection.send(b"ping")
    assert connection.recv(timeout=PATIENCE) == b"ping"


def is_served(address, transport):
    with ferrule.connect(address, transports=[transport]) as connection:
        ping(connection)


@contextlib.contextmanager
def server(peer, front_name, transport, **options):
    """Yields its address. A client that it had before must not notice what happens meanwhile."""
    address = peer.call(serve, front_name, options)
    with ferrule.connect(address, transports=[transport]) as earlier:
        ping(earlier)
        yield address
        ping(earlier)


def assert_rests(peer):
    before = kit.processor_time(peer.pid)
    time.sleep(0.4)
    assert kit.processor_time(peer.pid) - before < 0.08


@pytest.mark.unsanitized
def test_other_protocols_and_random_bytes_are_turned_away(front_name, transport, peer):
    rng = random.Random(0)
    noise = [prefix + rng.randbytes(9000) for prefix in (b"", MAGIC) for _ in range(100)]
    with server(peer, front_name, transport, handshake_timeout=10 * PATIENCE) as address:
        before = peer.call(lambda my: kit.footprint())
        for data in [*OTHER_PROTOCOLS, *noise, bytes(32 * MiB)]:
            with dial(address) as sock:
                with contextlib.suppress(ConnectionError):
                    sock.sendall(data)
                assert len(read_until_hang_up(sock)) < 100
        after = peer.call(lambda my: kit.footprint())
        assert after["descriptors"] <= before["descriptors"] + 2
        assert after["memory"] < before["memory"] + 4 * MiB
        is_served(address, transport)
        assert peer.call(lambda my: my.accepted) == 2


@pytest.mark.parametrize("said", OTHER_PROTOCOLS)
def test_client_that_reaches_another_protocol_says_so_harmlessly(said):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        dialing = background(ferrule.connect, listening.getsockname())
        with listening.accept()[0] as sock:
            sock.sendall(said)
            error = dialing.exception(PATIENCE)
    assert type(error) is ferrule.ProtocolError
    assert "127.0.0.1" in str(error)
    assert str(error).isprintable()


def stay_silent(sock):
    pass


def stall_after_hello(sock):
    RawHandshake(sock).hello("shm")


@pytest.mark.parametrize("manner", [stay_silent, stall_after_hello])
def test_crowd_that_fills_the_backlog_keeps_no_real_client_out(front_name, transport, manner, peer):
    options = {"backlog": 40, "handshake_timeout": 10 * PATIENCE if manner is stay_silent else 1}
    with server(peer, front_name, transport, **options) as address, contextlib.ExitStack() as crowd:
        before = kit.descriptors(peer.pid)
        for _ in range(70):
            manner(crowd.enter_context(dial(address)))
        is_served(address, transport)
        assert kit.descriptors(peer.pid) <= before + 2 * 40 + 4
        assert_rests(peer)


def test_crowd_of_real_clients_beyond_the_backlog_is_served(front_name, transport, peer):
    with server(peer, front_name, transport, backlog=64) as address:
        for call in [background(is_served, address, transport) for _ in range(120)]:
            call.result(PATIENCE)


def use_up_descriptors(my, spare=0):
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 20
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    my.hoard = []
    while not error_of(lambda: my.hoard.append(os.dup(0))):
        pass
    give_back_descriptors(my, spare)


def give_back_descriptors(my, count):
    for _ in range(count):
        os.close(my.hoard.pop())


def test_server_with_no_descriptors_rests_and_serves_when_some_return(front_name, transport, peer):
    with server(peer, front_name, transport) as address:
        peer.call(use_up_descriptors)
        waiting = background(is_served, address, transport)
        assert_rests(peer)
        assert not waiting.done()
        peer.call(give_back_descriptors, 8)
        waiting.result(PATIENCE)


def test_silent_crowd_that_takes_every_descriptor_makes_way(front_name, peer):
    with server(peer, front_name, "tcp", handshake_timeout=10 * PATIENCE) as address:
        peer.call(use_up_descriptors, 10)
        with contextlib.ExitStack() as crowd:
            for _ in range(25):
                crowd.enter_context(dial(address))
            with ferrule.connect(address) as connection:
                ping(connection)


@pytest.mark.parametrize("short", ["server", "client"])
def test_too_few_descriptors_for_shared_memory_means_tcp_and_a_reason(short, peer):
    def listen(my):
        my.listener = ferrule.listen(kit.LOOPBACK)
        return my.listener.address

    def as_client(my, address):
        with ferrule.connect(address, transports=["shm", "tcp"]) as connection:
            return connection.stats()

    with ferrule.listen(kit.LOOPBACK) as listener:
        theirs = peer.call(listen)
        peer.call(use_up_descriptors, 1)
        if short == "server":
            peer.start(kit.accept_in)
            stats = as_client(None, theirs)
        else:
            accepting = background(listener.accept)
            stats = peer.call(as_client, listener.address)
            accepting.result(PATIENCE)
    assert stats["transport"] == "tcp"
    assert "open files" in stats["passed_over"]["shm"]


def test_connect_with_no_descriptors_raises_and_works_again_later(front_name, peer):
    def connect_twice(my, address):
        front = kit.front_named(front_name)
        use_up_descriptors(my)
        error = error_of(front.connect, address)
        give_back_descriptors(my, 15)
        front.connect(address).close()
        return str(error)

    with ferrule.listen(kit.LOOPBACK) as listener:
        accepting = background(listener.accept)
        assert "Too many open files" in peer.call(connect_twice, listener.address)
        accepting.result(PATIENCE)
