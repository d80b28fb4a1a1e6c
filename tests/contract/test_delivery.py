"""What was sent arrives, and a receiver can always get at it."""

import gc
import itertools
import os
import signal
import time

import pytest

import ferrule
from tests.contract.fronts import outcome, payload
from tests.contract.remote import PATIENCE


def until_end(connection):
    """The messages, and the name of the error that follows them."""
    messages = []
    while type(got := outcome(connection.recv, timeout=PATIENCE)) is not str:
        messages.append(got)
    return messages, got


@pytest.mark.parametrize("call", ["send", "send_many"])
def test_what_was_sent_outlives_its_sender(route, connection, remote, call):
    sizes = [100] * (100 if route.transport == "rdma" else 1000) + [70_000, 0, 400_000, 5000, 1]

    @remote.start
    def _(connection):
        messages = [payload(size, number) for number, size in enumerate(sizes)]
        if call == "send_many":
            connection.send_many(messages)
        else:
            for message in messages:
                connection.send(message)
        os._exit(0)

    remote.process.wait(PATIENCE)
    messages, end = until_end(connection)
    assert (len(messages), end) == (len(sizes), "PeerLost")
    assert messages == [payload(size, number) for number, size in enumerate(sizes)]


def test_failed_receive_leaves_only_old_or_sent_bytes(connection, remote, large):
    """The sender is killed as soon as some of the message has landed."""
    buffer = bytearray(b"\1" * large)
    receive = connection.irecv_into(buffer)
    remote.start(lambda connection: connection.send(b"\2" * large))
    deadline = time.monotonic() + PATIENCE
    while buffer[0] == 1 and time.monotonic() < deadline:
        pass
    os.kill(remote.process.pid, signal.SIGKILL)
    assert outcome(receive.wait) in ("PeerLost", large)
    assert buffer.count(1) + buffer.count(2) == large


def test_withdrawn_message_leaves_only_old_or_sent_bytes(connection, remote, large):
    buffer = bytearray(b"\1" * large)
    receive = connection.irecv_into(buffer)

    @remote.call
    def withdrawn(connection):
        send = connection.isend(data := bytearray(b"\2" * large))
        time.sleep(0.002)
        withdrawn = send.cancel()
        data[:] = b"\3" * large
        connection.send(b"\2")
        return withdrawn

    assert receive.wait() == (1 if withdrawn else large)
    assert buffer.count(1) + buffer.count(2) == large


@pytest.mark.parametrize("size", [5, 300_000])
def test_dropped_receive_takes_no_message(front, connection, remote, size):
    buffer = bytearray(size)
    for start in connection.irecv, connection.irecv_tree, lambda: connection.irecv_into(buffer):
        assert outcome(front.wait, [start()], timeout=0.01) == "TimeoutError"
    gc.collect()  # `run_until_complete` leaves its caller's frames in a cycle
    remote.call(lambda connection: connection.send_many(payload(size, n) for n in range(3)))
    assert [connection.recv(timeout=10) for _ in range(3)] == [payload(size, n) for n in range(3)]
    assert buffer == bytes(size)


@pytest.mark.parametrize("size", [5, 300_000])
def test_receives_dropped_in_any_order_give_their_messages_back_in_order(connection, remote, size):
    def send_four(connection):
        connection.send_many(payload(size + number) for number in range(4))
        connection.flush()

    for order in itertools.permutations(range(3)):
        receives = [connection.irecv(), connection.irecv_into(bytearray(size + 1))]
        receives.append(connection.irecv())
        remote.call(send_four)
        for index in order:
            receives[index] = None
        for number in range(4):
            assert connection.probe(timeout=10) == (0, size + number)
            assert connection.recv(timeout=10) == payload(size + number)


def test_dropped_send_and_put_go_on_and_a_denial_is_logged(connection, remote, caplog):
    @remote.call
    def key(connection, state):
        state["memory"] = bytearray(3)
        state["region"] = connection.expose(state["memory"], writable=True)
        return state["region"].key

    connection.isend(payload(300_000))
    connection.iput(key, b"new")
    connection.iput(key, b"too long")
    connection.iget(bytes(16), bytearray(1))
    assert outcome(connection.iget(key, bytearray(9)).wait) == "AccessDenied"
    gc.collect()
    assert remote.call(lambda connection: connection.recv()) == payload(300_000)
    deadline = time.monotonic() + 10
    while len(caplog.records) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    get, put = sorted(record.getMessage() for record in caplog.records)
    assert "get" in get and "key is wrong" in get
    assert "put" in put and "8 bytes at offset 0 are out of bounds" in put
    assert {record.levelname for record in caplog.records} == {"WARNING"}
    assert remote.call(lambda memory: memory) == b"new"


@pytest.mark.parametrize("receive", ["recv", "recv_into", "recv_parts", "recv_array", "irecv"])
def test_receive_after_probe_says_that_the_message_was_withdrawn(connect, remote, receive):
    connection = connect(max_buffered=1000)
    remote.call(lambda connection, state: state.update(send=connection.isend(bytes(5000), tag=7)))
    assert connection.probe(**{"tag": 7} if receive == "recv" else {}) == (7, 5000)
    assert remote.call(lambda connection, send: (send.cancel(), connection.flush())[0])
    arguments = [bytearray(5000)] if receive == "recv_into" else []
    with pytest.raises(ferrule.Withdrawn, match="tag 7"):
        if receive == "irecv":
            connection.irecv(tag=7).wait(timeout=10)
        else:
            getattr(connection, receive)(*arguments, tag=7, timeout=10)
    assert outcome(connection.recv, tag=7, timeout=0.01) == "TimeoutError"
    remote.call(lambda connection: connection.send(b"next", tag=7))
    assert connection.recv(tag=7) == b"next"


def test_receive_that_is_under_way_hears_of_a_withdrawal(connect, remote):
    connection = connect(max_buffered=1000)
    remote.call(lambda connection, state: state.update(send=connection.isend(bytes(300_000))))
    assert connection.probe() == (0, 300_000)

    @remote.start
    def withdrawn(send):
        return send.cancel()

    got = outcome(connection.recv, timeout=10)
    assert got == ("Withdrawn" if withdrawn.result() else bytes(300_000))


def test_message_behind_a_withdrawn_one_takes_its_place(connect, remote):
    connection = connect(max_buffered=1000)
    remote.call(lambda connection, state: state.update(send=connection.isend(bytes(5000))))
    assert connection.probe() == (0, 5000)
    remote.call(lambda connection, send: (send.cancel(), connection.send(b"x"), connection.flush()))
    assert connection.recv(timeout=10) == b"x"
    assert outcome(connection.recv, timeout=0.01) == "TimeoutError"


@pytest.mark.parametrize("max_buffered", [0, 1 << 20])
def test_receiver_can_ask_for_any_tag_within_its_memory_bound(route, connect, remote, max_buffered):
    count, size = (1100, 2000) if route.transport == "rdma" else (2000, 100_000)
    connection = connect(max_buffered=max_buffered)

    @remote.call
    def _(connection, state):
        data = memoryview(payload(size + count))
        state["sends"] = [connection.isend(data[tag:][:size], tag=tag) for tag in range(count)]
        state["sends"] += [connection.isend(b"second", tag=count - 1)]

    data = payload(size + count)
    assert connection.probe(tag=count - 2, timeout=30) == (count - 2, size)
    for tag in count - 1, count - 40, 0, count - 2, 1050:
        assert connection.recv(tag=tag, timeout=30) == data[tag:][:size]
        assert connection.stats()["bytes_buffered"] <= max_buffered
    assert connection.recv(tag=count - 1, timeout=30) == b"second"
    late = connection.irecv(tag=count)
    assert outcome(late.wait, timeout=0.05) == "TimeoutError"
    remote.call(lambda connection, sends: sends.append(connection.isend(b"late", tag=count)))
    assert late.wait(timeout=30) == b"late"
