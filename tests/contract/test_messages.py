import array
import hashlib
from pathlib import Path

import pytest

import ferrule
from benchmarks.counters import tcp_bytes_received
from tests.contract.fronts import outcome, payload

# Around each size at which a link or the protocol changes its way.
SIZES = [0, 1, 8, 104, 105, 2032, 2033, 4080, 4097, 32832, 65536, 65537, 196607, 196608, 300_001]


def test_every_size_comes_back_intact(connection, remote, large):
    sizes = [*SIZES, large]

    @remote.start
    def echo(connection):
        buffer = bytearray(sizes[-1] + 3)
        for _ in sizes:
            size = connection.recv_into(memoryview(buffer)[3:])
            connection.send(memoryview(buffer)[3 : 3 + size])

    for size in sizes:
        connection.send(payload(size, size))
        back = connection.recv()
        assert type(back) is bytearray
        assert back == payload(size, size), size
    echo.result()
    stats = connection.stats()
    assert stats["messages_sent"] == stats["messages_received"] == len(sizes)
    assert stats["bytes_sent"] == stats["bytes_received"] == sum(sizes)


def wire_bytes():
    """What crossed between the guest's two RDMA devices."""
    counters = Path("/sys/class/net").glob("veth[01]/statistics/rx_bytes")
    return sum(int(counter.read_text()) for counter in counters)


def test_the_kernel_sees_the_payload_on_the_transport_named(route, connection, remote):
    by_tcp, by_wire = tcp_bytes_received(), wire_bytes()
    remote.start(lambda connection: [connection.send(payload(n)) for n in [1000] * 50 + [500_000]])
    size = sum(len(connection.recv()) for _ in range(51))
    remote.result()
    by_tcp, by_wire = tcp_bytes_received() - by_tcp, wire_bytes() - by_wire
    maps = Path("/proc/self/maps").read_text()
    assert by_tcp >= size if route.transport == "tcp" else by_tcp < 1000
    if route.transport == "shm":
        assert "memfd:ferrule" in maps
    if route.transport == "rdma":  # no socket of ours carried it, so the devices did
        assert by_wire >= size
    assert connection.stats()["slow_path"] is None


def test_any_buffer_is_sent_as_its_bytes(connection, remote):
    buffers = [
        array.array("d", [1.5, 2.5]),
        memoryview(payload(200_000))[::2],
        memoryview(payload(24)).cast("I", (2, 3)),
        memoryview(b"abc")[::-1],
    ]
    for buffer in buffers:
        connection.send(buffer)
    got = remote.call(lambda connection: [connection.recv() for _ in range(4)])
    assert got == [memoryview(buffer).tobytes() for buffer in buffers]


def test_buffer_is_the_callers_again_when_send_returns(connection, remote):
    for size in (10, 60_000, 500_000):
        buffer = bytearray(b"a" * size)
        connection.send(buffer)
        buffer[:] = b"b" * size
        buffer.clear()  # fails while anything still holds it
        assert remote.call(lambda connection: connection.recv()) == b"a" * size


def test_tags_keep_their_own_order(connection, remote):
    tags = [0, 7, 2**63 - 1]
    for number in range(12):
        connection.send(payload(100_000 if number % 4 == 0 else 10, number), tag=tags[number % 3])
    got = remote.call(
        lambda connection: [connection.recv(tag=tag) for tag in tags[::-1] for _ in range(4)]
    )
    order = [number for start in (2, 1, 0) for number in range(start, 12, 3)]
    assert got == [payload(100_000 if number % 4 == 0 else 10, number) for number in order]


@pytest.mark.parametrize("sizes", [[], [0], [3, 0, 5], [7] * 3000, [1, 300_000, 0, 2, 250_000]])
def test_parts_keep_their_boundaries(connection, remote, sizes):
    @remote.start
    def sender(connection):
        for _ in range(3):
            connection.send_parts([payload(size, 1) for size in sizes], tag=4)
        connection.send(b"plain", tag=4)

    parts = [payload(size, 1) for size in sizes]
    buffer = bytearray(sum(sizes))
    assert connection.recv_parts(tag=4) == parts
    assert connection.recv(tag=4) == b"".join(parts)
    assert connection.recv_into(buffer, tag=4) == sum(sizes)
    assert buffer == b"".join(parts)
    assert connection.recv_parts(tag=4) == [b"plain"]
    sender.result()


def test_probe_reports_the_oldest_message_and_leaves_it(connection, remote):
    with pytest.raises(TimeoutError):
        connection.probe(timeout=0)
    remote.start(lambda connection: [connection.send(bytes(n), tag=n) for n in (9, 200_000, 5)])
    assert connection.probe(tag=5).size == 5
    for size in (9, 200_000, 5):
        found = connection.probe()
        assert (found.tag, found.size) == (size, size)
        assert len(connection.recv(tag=found.tag)) == size
    remote.result()


@pytest.mark.parametrize("size", [10, 300_000])
def test_message_stays_queued_when_the_buffer_is_too_small(connection, remote, size):
    remote.start(lambda connection: connection.send(payload(size)))
    with pytest.raises(ferrule.BufferTooSmall) as caught:
        connection.recv_into(bytearray(size - 1))
    assert caught.value.size == size
    assert connection.recv() == payload(size)
    remote.result()


def test_message_over_the_peers_limit_is_refused_and_the_connection_lives(serve, dial, remote):
    address = serve(max_message_size=1000)
    remote.start(lambda listener, state: state.update(connection=listener.accept()))
    connection = dial(address)
    for send, data in ((connection.send, bytes(1001)), (connection.send_parts, [bytes(501)] * 2)):
        with pytest.raises(ferrule.MessageTooLarge, match="at most 1000"):
            send(data)
    connection.send(bytes(1000))
    remote.call(lambda connection: connection.send(connection.recv() * 2))
    assert len(connection.recv()) == 2000


def test_bad_argument_raises_before_anything_is_sent(connection, remote):
    for error, call, args, kwargs in [
        (TypeError, connection.send, ["text"], {}),
        (TypeError, connection.send, [b"x"], {"tag": "1"}),
        (TypeError, connection.send, [b"x"], {"tag": ferrule.ANY}),
        (ValueError, connection.send, [b"x"], {"tag": -1}),
        (ValueError, connection.isend, [b"x"], {"tag": 2**63}),
        (ValueError, connection.send, [b"x"], {"timeout": -1}),
        (ValueError, connection.send_parts, [[b"x"]], {"timeout": float("nan")}),
        (TypeError, connection.send_parts, [[b"x", "y"]], {}),
        (TypeError, connection.send_parts, [b"xy"], {}),
        (TypeError, connection.recv_into, [b"fixed"], {}),
        (ValueError, connection.recv_into, [memoryview(bytearray(8))[::2]], {}),
        (TypeError, connection.recv, [], {"timeout": "1"}),
        (TypeError, connection.recv, [4096], {"timeout": 0}),
        (TypeError, connection.recv_into, [bytearray(8), 0], {"timeout": 0}),
        (TypeError, connection.probe, [], {"tag": None}),
        (ValueError, connection.close, [], {"timeout": -1}),
    ]:
        with pytest.raises(error):
            call(*args, **kwargs)
    connection.send(b"first")
    assert remote.call(lambda connection: connection.recv(tag=connection.probe().tag)) == b"first"


def test_receiver_that_does_not_read_blocks_the_sender(connect, remote):
    connection = connect(max_buffered=200_000)
    for number in range(19):
        connection.send(payload(10_000, number))
    assert outcome(connection.send, bytes(10_000), timeout=0.2) == "TimeoutError"
    connection.flush()
    assert 190_000 < remote.call(lambda connection: connection.stats()["bytes_buffered"]) <= 200_000
    remote.start(lambda connection: [connection.recv() for _ in range(60)])
    for number in range(19, 60):
        connection.send(payload(10_000, number))
    assert remote.result() == [payload(10_000, number) for number in range(60)]


def test_wanted_tag_passes_messages_that_fill_the_buffer(connect, remote):
    connection = connect(max_buffered=1000)
    unwanted = [connection.isend(payload(900, number), tag=1) for number in range(5)]
    remote.start(lambda connection: hashlib.sha256(connection.recv(tag=2)).digest())
    connection.send(payload(400_000), tag=2)
    assert remote.result() == hashlib.sha256(payload(400_000)).digest()
    assert not unwanted[-1].done()
    got = remote.call(lambda connection: [connection.recv(tag=1) for _ in range(5)])
    assert got == [payload(900, number) for number in range(5)]


def test_both_sides_can_send_before_they_receive(connection, remote, large):
    @remote.start
    def peer(connection):
        connection.send(payload(large, 1))
        return connection.recv() == payload(large, 2)

    connection.send(payload(large, 2))
    assert connection.recv() == payload(large, 1)
    assert peer.result()


def test_burst_arrives_with_no_further_call_by_the_sender(connection, remote):
    for number in range(700):
        connection.send(b"%d" % number)
    got = remote.call(lambda connection: [int(connection.recv()) for _ in range(700)])
    assert got == list(range(700))


def test_flush_returns_when_an_idle_peer_holds_everything(connection, remote):
    connection.isend(payload(700_000))
    connection.send(b"small")
    connection.flush()
    connection.abort()
    got = remote.call(lambda connection: [outcome(connection.recv) for _ in range(3)])
    assert got == [payload(700_000), b"small", "PeerLost"]
