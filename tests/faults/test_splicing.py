"""Long TCP streams within a host, whose bytes the receiver reads from a ring of the sender's."""

import contextlib
import fcntl
import itertools
import os
import random
import resource
import select
import signal
import socket
import struct
import time
from pathlib import Path

import pytest

import ferrule
from ferrule._runtime.reactor import EXIT_DEADLINE
from tests.faults import by_hand as raw
from tests.faults import kit
from tests.faults.kit import PATIENCE, KiB, MiB, background, connect_to, error_of, payload

RING = 8 * MiB


def rings():
    """Nothing else of that size is wiped on a fork."""
    fields = [line.split() for line in Path("/proc/self/smaps").read_text().splitlines()]
    sizes = [int(words[1]) * KiB for words in fields if words[0] == "Size:"]
    flags = [words for words in fields if words[0] == "VmFlags:"]
    return sum(size for size, names in zip(sizes, flags, strict=True) if "wf" in names) // RING


def large_pipes():
    ends = 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            ends += fcntl.fcntl(int(fd), fcntl.F_GETPIPE_SZ) == 512 * KiB
    return ends / 2


class Stream:
    """Numbered messages from one buffer, which is spoilt as soon as each send has returned."""

    def __init__(self, connection):
        self.connection, self.link, self.count = connection, connection._channel.link, 0
        self.link.short_path = True  # which a busy machine may never show

    def send(self, size=MiB, cuts=(), timeout=PATIENCE):
        data = memoryview(bytearray(payload(self.count, size)))
        try:
            if cuts:
                ends = itertools.pairwise([0, *sorted(cuts), size])
                self.connection.send_parts([data[a:b] for a, b in ends], timeout=timeout)
            else:
                self.connection.send(data, timeout=timeout)
        finally:
            data[:] = bytes(size)
        self.count += 1

    def send_until_spliced(self):
        """Splicing is then on trial for a dozen more writes, whether or not it is faster."""
        before = self.link.pinned
        while self.link.pinned == before:
            assert self.count < 2000, "nothing was spliced"
            self.send()
            self.connection.flush(timeout=PATIENCE)
        return self


def count_in_order(connection):
    """Returns how many messages came before a clean close."""
    for count in itertools.count():
        try:
            assert kit.number_of(connection.recv(timeout=PATIENCE)) == count
        except ferrule.Closed:
            return count


def receive_all(my):
    return count_in_order(my.connection)


@pytest.fixture
def stream(peer):
    with connect_to(peer, ferrule, "tcp") as connection:
        peer.start(receive_all)
        stream = Stream(connection).send_until_spliced()
        yield stream
    assert peer.result() == stream.count


@pytest.mark.parametrize("parts", [1, 5, 300])
def test_messages_of_any_shape_go_round_the_ring(stream, parts):
    chance = random.Random(parts)
    while stream.link.pinned < 3 * RING:
        assert stream.count < 2000, "the ring was not reused"
        size = chance.randrange(600 * KiB, 5 * MiB)
        stream.send(
            size, [chance.randrange(size) & -chance.choice([1, MiB]) for _ in range(parts - 1)]
        )
        stream.send(chance.randrange(8, 100 * KiB))


def test_nothing_is_overwritten_while_the_receiver_is_stopped(peer, stream):
    peer.stop()
    with pytest.raises(TimeoutError):
        for _ in range(100):
            stream.send(timeout=0.5)
    assert 0 < stream.link.pinned - stream.link.unpinned <= RING
    peer.resume()
    for _ in range(10):
        stream.send()


def test_what_was_spliced_outlives_the_ring(peer, stream):
    peer.stop()
    before = stream.link.pinned
    stream.send(600 * KiB)
    assert stream.link.pinned > before
    kit.eventually(lambda: rings() == 0, "an idle connection keeps its ring")
    assert large_pipes() == 0
    peer.resume()
    stream.send_until_spliced()


def test_what_the_kernel_holds_for_a_stopped_receiver_arrives_after_the_sender_has_gone(peer):
    """A receipt would draw a reset, as would credit, which this much buffering puts off."""

    def receive_until_lost(my):
        assert type(error_of(count_in_order, my.connection)) is ferrule.PeerLost
        return my.connection.stats()["messages_received"]

    with connect_to(peer, ferrule, "tcp", max_buffered=4096 * MiB) as connection:
        peer.start(receive_until_lost)
        stream = Stream(connection).send_until_spliced()
        peer.stop()
        with pytest.raises(TimeoutError):
            for _ in range(200):
                stream.send(timeout=EXIT_DEADLINE)
        connection.abort()
    assert rings() == 0
    peer.resume()
    assert peer.result() == stream.count


def test_receipts_pause_after_input_has_lain_unread_and_then_resume(peer):
    def ask():
        client.write(raw.frame(raw.WANT, 2**63 + 1))

    def answered():
        ask()
        return select.select([client.sock], [], [], 0.05)[0]

    with raw.RawClient(peer.call(kit.listen_in, "tcp"), "tcp") as client:
        peer.call(kit.accept_in)
        ask()
        client.wait_for(raw.frame(raw.RECEIPT, 1))
        peer.stop()
        client.write(raw.frame(raw.MESSAGE, body=b"stale"))
        time.sleep(1)
        resumed = time.monotonic()
        peer.resume()
        assert peer.call(lambda my: my.connection.recv()) == b"stale"
        kit.eventually(answered)
        assert time.monotonic() - resumed >= 2
        assert client.sock.recv(16) == raw.frame(raw.RECEIPT, 1)


def test_a_full_socket_takes_part_of_a_write(stream):
    with kit.tcp_socket_of(stream.connection) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 100 * KiB)
    before = stream.link.pinned
    for _ in range(10):
        stream.send(3 * MiB + 1)
    assert stream.link.pinned > before


def test_a_process_with_no_descriptor_to_spare_writes_plainly(stream):
    kit.eventually(lambda: large_pipes() == 0, "an idle connection keeps its pipe")
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), stream.link.pinned
    resource.setrlimit(resource.RLIMIT_NOFILE, (16, limits[1]))
    try:
        with contextlib.ExitStack() as files:
            with contextlib.suppress(OSError):
                for _ in range(16):
                    files.callback(os.close, os.dup(0))
            for _ in range(5):
                stream.send()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert stream.link.pinned == before


def test_a_peer_that_sends_no_receipts_is_still_served():
    """As earlier releases do not."""

    def read_messages(count):
        with client.sock.makefile("rb") as frames:
            frames.read(struct.unpack("<BH", frames.read(3))[1])  # the greeting's ACCEPT
            message, numbers = b"", []
            while len(numbers) < count:
                kind, length, word = struct.unpack("<IIQ", frames.read(16))
                body = frames.read(length)
                if kind == raw.OFFER:
                    client.write(raw.frame(raw.WANT, struct.unpack("<QQ", body)[0]))
                elif kind == raw.DATA:
                    message += body
                elif kind == raw.COMMIT:
                    numbers.append(kit.number_of(message))
                    message = b""
                elif kind == raw.WANT and word:
                    asked.append(word)
            return numbers

    asked = []
    with ferrule.listen(kit.LOOPBACK) as listener, raw.RawClient(listener.address, "tcp") as client:
        stream = Stream(listener.accept(timeout=PATIENCE))
        reading = background(read_messages, 150)
        for _ in range(150):
            stream.send()
        assert reading.result(PATIENCE) == list(range(150))
        stream.connection.abort()
    assert 0 < stream.link.pinned - stream.link.unpinned <= RING
    assert asked
    assert all(2**63 < word <= 2**63 + stream.link.pinned for word in asked)


def own_stream():
    client, server = kit.pair(ferrule, "tcp")
    reading = background(count_in_order, server)
    return Stream(client), reading


def splice_to_a_broken_socket(_):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    stream = own_stream()[0].send_until_spliced()
    with kit.tcp_socket_of(stream.connection) as sock:
        sock.shutdown(socket.SHUT_WR)
    return type(error_of(stream.send)), signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_broken_socket_raises_no_signal(peer):
    assert peer.call(splice_to_a_broken_socket) == (ferrule.PeerLost, set())


def fork_beside_a_ring(_):
    stream, reading = own_stream()
    stream.send_until_spliced()
    if not (pid := os.fork()):
        os._exit(rings() or large_pipes() > 0)
    for _ in range(10):
        stream.send()
    stream.connection.close()
    return os.waitpid(pid, 0)[1], reading.result(PATIENCE) - stream.count


def test_a_forked_child_keeps_no_ring_or_pipe(peer):
    assert peer.call(fork_beside_a_ring) == (0, 0)


def test_a_process_has_at_most_eight_rings_and_keeps_one_pipe():
    streams, readers = zip(*(own_stream() for _ in range(10)), strict=True)
    most = most_pipes = 0
    for _ in range(60):
        for stream in streams:
            stream.send()
        most, most_pipes = max(most, rings()), max(most_pipes, large_pipes())
    for stream, reading in zip(streams, readers, strict=True):
        stream.connection.close()
        assert reading.result(PATIENCE) == 60
    assert (most, most_pipes) == (8, 1)
    assert (rings(), large_pipes()) == (0, 0)
