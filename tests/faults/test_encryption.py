"""What someone in the path can see and do, and the promises of sending under TLS."""

import contextlib
import mmap
import os
import select
import socket
import subprocess
import sys
import tempfile

import pytest

import ferrule
from ferrule._connect import encryption
from tests.faults import hosts, kit
from tests.faults.by_hand import RawHandshake, dial
from tests.faults.kit import LOOPBACK, PATIENCE, KiB, MiB, background, error_of, payload
from tests.faults.puppet import Puppet

SECRET = "correct horse"
OVER_TCP = {"secret": SECRET, "transports": ["tcp"]}


class Tap:
    """Carries one connection and keeps what it saw.

    Once `edit` is set, the client's TLS records go through it. It returns what to pass on, and
    whether to hang up then.
    """

    def __init__(self, target):
        self.up, self.down, self.edit = bytearray(), bytearray(), None
        self._listening = socket.create_server(("127.0.0.1", 0))
        self._listening.settimeout(PATIENCE)
        self.address = self._listening.getsockname()
        self.done = background(self._run, target)

    def _run(self, target):
        unread = b""
        with (
            self._listening,
            self._listening.accept()[0] as near,
            dial(target) as far,
            contextlib.suppress(ConnectionError),
        ):
            while ready := select.select([near, far], [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                (self.up if ready[0] is near else self.down).extend(data)
                if ready[0] is far or not self.edit:
                    (near if ready[0] is far else far).sendall(data)
                    continue
                unread += data
                while len(unread) >= (size := 5 + int.from_bytes(unread[3:5], "big")):
                    (edited, last), unread = self.edit(unread[:size]), unread[size:]
                    far.sendall(edited)
                    if last:
                        far.shutdown(socket.SHUT_WR)
                        self.edit = lambda record: (b"", False)


@contextlib.contextmanager
def tapped(server=OVER_TCP, client=OVER_TCP):
    with ferrule.listen(LOOPBACK, **server) as listener:
        tap = Tap(listener.address)
        dialing = background(ferrule.connect, tap.address, private_data=b"my password", **client)
        far = listener.next_request(timeout=PATIENCE).accept(b"your ticket")
    near = dialing.result(PATIENCE)
    try:
        assert (far.private_data, near.private_data) == (b"my password", b"your ticket")
        yield tap, near, far
    finally:
        near.abort()
        far.abort()
    tap.done.result(PATIENCE)


@pytest.mark.parametrize("server_encrypts", [None, False])
@pytest.mark.parametrize("client_encrypts", [None, False])
def test_payloads_show_only_if_both_sides_say_so_and_private_data_never(
    server_encrypts, client_encrypts
):
    sides = [OVER_TCP | {"encrypt": each} for each in (server_encrypts, client_encrypts)]
    clear = server_encrypts is client_encrypts is False
    with tapped(*sides) as (tap, client, server):
        assert client.encrypted == server.encrypted == (not clear)
        for size in 100, MiB:
            kit.round_trip(client, server, size)
        region = server.expose(b"exposed memory" * 9)
        client.get(region.key, into := bytearray(14))
        assert into == b"exposed memory"
        seen = tap.up + tap.down
    assert (payload(1, 100)[8:] in seen, b"exposed memory" in seen) == (clear, clear)
    assert (payload(1, MiB)[-32:] in seen) == clear
    assert not any(text in seen for text in (b"my password", b"your ticket", SECRET.encode()))


def test_connection_without_a_secret_says_that_it_is_not_encrypted(transport):
    client, server = kit.pair(ferrule, transport)
    assert (client.encrypted, server.encrypted, client.peer_certificate) == (False, False, None)


def flip(record, at):
    return record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :]


EDITS = {
    "flipped header": lambda record: (flip(record, 0), False),
    "flipped body": lambda record: (flip(record, 30), False),
    "flipped tag": lambda record: (flip(record, len(record) - 1), False),
    "dropped": lambda record: (b"", False),
    "replayed": lambda record: (2 * record, False),
    "shortened": lambda record: (record[:-1], False),
    "cut inside": lambda record: (record[:-9], True),
    "cut before": lambda record: (b"", True),
}


@pytest.mark.parametrize("size", [100, 100 * KiB])
@pytest.mark.parametrize("name", EDITS)
def test_record_that_was_tampered_with_ends_the_connection(name, size):
    def edit_once(record):
        tap.edit = lambda record: (record, False)
        return EDITS[name](record)

    with tapped() as (tap, client, server):
        client.send(payload(0, size))
        assert server.recv(timeout=PATIENCE) == payload(0, size)
        tap.edit = edit_once
        error_of(client.send, payload(1, size))
        error_of(client.send, payload(2, size))
        closing = background(error_of, client.close, timeout=PATIENCE)
        got = []
        while not (error := error_of(lambda: got.append(server.recv(timeout=PATIENCE)))):
            pass
        assert got == ([payload(1, size)] if (name, size) == ("replayed", 100) else [])
        assert type(error) is (ferrule.PeerLost if "cut" in name else ferrule.ProtocolError)
        closing.result(PATIENCE)


def test_keys_are_updated_as_records_go():
    def note(record):
        sizes.append(len(record))
        return record, False

    sizes = []
    with tapped() as (tap, client, server):
        stream = client._channel.opened.stream
        assert stream.records_per_key == 1 << 23
        tap.edit, stream.records_per_key = note, 4
        kit.round_trip(client, server, MiB)
    assert sizes.count(27) >= MiB // (16 * KiB) // 4  # no record with data is that short


def test_node_refuses_its_own_call_reflected_but_may_dial_itself(front):
    with front.Node(LOOPBACK, secret=SECRET) as node:
        with pytest.raises(ferrule.Rejected, match="reflected"):
            node.connect(Tap(node.address).address)
        assert type(error_of(node.accept, timeout=0)) is TimeoutError
        kit.round_trip(node.connect(node.address), node.accept(timeout=PATIENCE))


def test_shared_memory_is_not_offered_to_another_network_namespace():
    def listen(my):
        my.listener = ferrule.listen((hosts.FAR, 0), secret=SECRET)
        return my.listener.address

    def connect(my, address):
        my.connection = ferrule.connect(address, secret=SECRET, timeout=PATIENCE)
        return my.connection.encrypted, my.connection.stats()["passed_over"]["shm"]

    with hosts.two_hosts() as (near, far):
        address = far.call(listen)
        far.start(kit.accept_in)
        encrypted, reason = near.call(connect, address)
    assert encrypted
    assert reason.startswith("at the server: the peer is on another host")


def test_shared_memory_is_passed_over_when_neither_side_knows_its_place(monkeypatch):
    monkeypatch.setattr(encryption, "place", lambda: bytes(16))
    with ferrule.listen(LOOPBACK, secret=SECRET) as listener:
        dialing = background(ferrule.connect, listener.address, secret=SECRET)
        with listener.accept(timeout=PATIENCE), dialing.result(PATIENCE) as client:
            assert "cannot read /proc" in client.stats()["passed_over"]["shm"]
            assert (client.transport, client.encrypted) == ("tcp", True)


@pytest.mark.unsanitized
def test_200_callers_that_stall_keep_nobody_out_and_cost_little(peer):
    options = {"secret": SECRET, "handshake_timeout": PATIENCE}
    address = peer.call(kit.listen_in, "tcp", options)
    before = kit.status("RssAnon", peer.pid)
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            caller = RawHandshake(stack.enter_context(dial(address)))
            caller.hello(has_secret=True)
            caller.hear()
            # The start of a ClientHello of 100,000 bytes.
            caller.sock.sendall(b"\x16\x03\x01\x40\x00\x01\x01\x86\xa0" + bytes(16 * KiB - 4))
        peer.start(kit.accept_in)
        with ferrule.connect(address, timeout=PATIENCE / 2, **OVER_TCP):
            peer.result()
            assert kit.status("RssAnon", peer.pid) - before < 200 * 256 * KiB


def send_until_timeouts(my, size, count):
    """The numbers of the sends that returned, with the peer stopped."""
    sent, timeouts = [], 0
    for number in range(100_000):
        if error := error_of(my.connection.send, payload(number, size), timeout=0.02):
            assert type(error) is TimeoutError
            if (timeouts := timeouts + 1) == count:
                return sent
        else:
            sent.append(number)
    raise AssertionError("the socket never filled")


def receive_all(my):
    got = []
    while not error_of(lambda: got.append(kit.number_of(my.connection.recv(timeout=PATIENCE)))):
        pass
    return got


def connect_from(my, address):
    my.connection = ferrule.connect(address, **OVER_TCP)


def join(sender, receiver):
    address = receiver.call(kit.listen_in, "tcp", {"secret": SECRET})
    receiver.start(kit.accept_in)
    sender.call(connect_from, address)
    receiver.result()


@pytest.fixture
def sender():
    with Puppet() as puppet:
        yield puppet


@pytest.mark.parametrize("size", [3000, 40 * KiB, 300 * KiB])
def test_sends_that_returned_outlive_a_killed_sender_and_no_others_arrive(sender, peer, size):
    join(sender, peer)
    peer.stop()
    sent = sender.call(send_until_timeouts, size, 5)
    sender.kill()
    peer.resume()
    assert peer.call(receive_all) == sent


@pytest.mark.parametrize("size", [3000, 40 * KiB, 300 * KiB])
def test_timeouts_tell_the_truth_when_the_socket_refuses_sealed_records(sender, peer, size):
    def shrink_the_buffer(my):
        # More than the peer's window, and less than the room that the stream then counts on.
        for _ in range(8):
            my.connection.send(bytes(40 * KiB), tag=1)
        with kit.tcp_socket_of(my.connection) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * KiB)

    join(sender, peer)
    peer.stop()
    sender.call(shrink_the_buffer)
    sent = sender.call(send_until_timeouts, size, 5)
    peer.resume()
    sender.start(lambda my: my.connection.close(timeout=PATIENCE))
    assert peer.call(receive_all) == sent
    sender.result()


@pytest.mark.parametrize("size", [100, 40 * KiB])
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_send_that_the_socket_refuses_for_good_is_not_done(sender, peer, ending, size):
    def run(my):
        # Writes fail as after a reset, but there is no loss to read that could end the send first.
        with kit.tcp_socket_of(my.connection) as sock:
            sock.shutdown(socket.SHUT_WR)
        if ending == "cancel":
            return [my.connection.isend(bytes(size)).cancel() for _ in range(2)]
        errors = [error_of(my.connection.send, bytes(size), timeout=0.05) for _ in range(2)]
        return [type(error) is TimeoutError for error in errors]

    join(sender, peer)
    peer.stop()
    assert sender.call(run) == [True, True]
    peer.resume()
    assert peer.call(receive_all) == []


@pytest.mark.parametrize(("size", "kept"), [(8 * MiB, MiB), (128 * KiB, 0)])
def test_file_that_is_truncated_under_a_waiting_send_ends_it(peer, size, kept):
    def run(my):
        client, server = kit.pair(ferrule, "tcp", max_buffered=0, secret=SECRET)
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            send = client.isend(mmap.mmap(file.fileno(), 0))
            file.truncate(kept)
        error_of(server.recv, timeout=10)
        return error_of(send.wait, timeout=10)

    error = peer.call(run)
    assert isinstance(error, OSError)
    assert "truncated" in str(error)


ENDS_WITH_SENDS_UNDER_WAY = """
import os, sys, ferrule
connection = ferrule.connect(sys.argv[1], transports=["tcp"])
for number in range(40):
    connection.isend(bytes([number]) * (1 << 20))
    if number == 20 and os.fork() == 0:
        del connection
        sys.exit()
os.wait()
print(flush=True)
"""


def test_exit_delivers_before_openssl_is_freed_and_a_forked_child_sends_nothing():
    with ferrule.listen(LOOPBACK, secret=SECRET, max_buffered=0) as listener:
        words = [sys.executable, "-c", ENDS_WITH_SENDS_UNDER_WAY, str(listener.address)]
        environment = os.environ | {"FERRULE_SECRET": SECRET}
        with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE) as program:
            connection = listener.accept(timeout=PATIENCE)
            program.stdout.readline()
            for number in range(40):
                assert connection.recv(timeout=PATIENCE) == bytes([number]) * MiB
            assert type(error_of(connection.recv, timeout=PATIENCE)) is ferrule.Closed
    assert program.returncode == 0


def test_without_openssl_only_encryption_fails(peer):
    def run(my):
        encryption._libraries = lambda: ["libabsent.so", "libc.so.6"]
        kit.round_trip(*kit.pair(ferrule, "tcp"))
        with ferrule.listen(LOOPBACK) as listener:
            calls = (ferrule.listen, LOOPBACK), (ferrule.connect, listener.address)
            return [error_of(*call, secret=SECRET) for call in calls]

    for error in peer.call(run):
        assert type(error) is ferrule.TransportUnavailable
        assert "lacks TLS_method" in str(error)
        assert "install libssl3" in str(error)
