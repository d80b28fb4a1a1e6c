"""`send_many` keeps its messages apart and in order, and counts exactly those that went."""

import itertools

import pytest

import ferrule
from tests.contract.fronts import outcome, payload


def sent_before(remote, connection):
    """All that the peer gets with tag 0 before a message that is sent now."""

    @remote.start
    def messages(connection):
        return list(iter(lambda: bytes(connection.recv(timeout=30)), b"the end"))

    connection.send(b"the end", timeout=30)
    return messages.result()


def test_messages_of_any_size_and_type_keep_their_order(route, connection, remote):
    sizes = [0, 9, 65536, 3, 65537, 300_000, 1] + [20] * (50 if route.transport == "rdma" else 5000)
    messages = [payload(size, number) for number, size in enumerate(sizes)]
    kinds = itertools.cycle([bytes, bytearray, memoryview])
    connection.send_many([])
    connection.send_many([next(kinds)(message) for message in messages])
    connection.send_many([memoryview(b"a-b-c")[::2]])
    connection.send_many((b"tagged",), tag=4)
    assert connection.stats()["messages_sent"] == len(messages) + 2
    assert sent_before(remote, connection) == [*messages, b"abc"]
    assert remote.call(lambda connection: connection.recv(tag=4)) == b"tagged"


@pytest.mark.parametrize("max_buffered", [3000, 64 << 20])
def test_generator_may_reuse_its_buffer(connect, remote, max_buffered):
    def refill(buffer):
        for number, size in enumerate(sizes):
            buffer[:] = payload(size, number)  # which raises if a buffer of another size is held
            yield buffer

    sizes = [100, 100, 70_000, 8, 300_000, 300_000, 5] * 3
    connection = connect(max_buffered=max_buffered)
    remote.start(lambda connection: [connection.recv() for _ in sizes])
    connection.send_many(refill(bytearray()))
    assert remote.result() == [payload(size, number) for number, size in enumerate(sizes)]


def test_generator_may_wait_for_the_peer_to_get_what_it_has_yielded(connection, remote):
    def one_at_a_time():
        for number in range(5):
            remote.start(lambda connection: connection.recv(timeout=10))
            yield payload(50, number)
            seen.append(remote.result())

    seen = []
    connection.send_many(one_at_a_time())
    assert seen == [payload(50, number) for number in range(5)]


@pytest.mark.parametrize(
    "size, held_up_by",
    [(100, "credit"), (300_000, "credit"), (3000, "a stopped peer"), (300_000, "a stopped peer")],
)
def test_timeout_counts_those_that_went(route, connect, remote, size, held_up_by):
    def send_until_timeout():
        with pytest.raises(TimeoutError) as caught:
            connection.send_many(map(numbered, itertools.count()), timeout=0.1)
        return caught.value.sent

    def numbered(number):
        return number.to_bytes(size, "little")

    fills_the_link = held_up_by != "credit" and route.transport != "rdma"
    connection = connect(max_buffered=8 << 20 if fills_the_link else 1 << 20)
    if held_up_by == "credit":
        sent = send_until_timeout()
    else:
        with remote.stopped():
            sent = send_until_timeout()
    assert connection.stats()["messages_sent"] == sent
    assert sent_before(remote, connection) == [numbered(number) for number in range(sent)]


@pytest.mark.parametrize("good", [0, 3])
def test_bad_message_or_failing_generator_counts_those_before_it(connect, remote, good):
    def failing():
        yield from before
        raise LookupError

    connection, before = connect(max_message_size=1000), [b"%d" % n for n in range(good)]
    for messages, error in (
        ([*before, "text", b"never"], TypeError),
        ([*before, None, b"never"], TypeError),
        ([*before, bytes(1001), b"never"], ferrule.MessageTooLarge),
        (failing(), LookupError),
    ):
        with pytest.raises(error) as caught:
            connection.send_many(messages)
        assert caught.value.sent == good
        assert sent_before(remote, connection) == before


def test_one_message_is_not_taken_for_many(connection, remote):
    for mistake in b"abc", bytearray(3), "abc", 5:
        with pytest.raises(TypeError):
            connection.send_many(mistake)
    assert sent_before(remote, connection) == []


def test_end_of_the_connection_counts_those_that_went(connection, remote):
    def close_midway():
        yield from [b"one", b"two"]
        seen.extend(remote.call(lambda connection: [connection.recv(), connection.recv()]))
        remote.call(lambda connection: connection.close())
        yield b"three"

    seen = []
    with pytest.raises(ferrule.Closed) as caught:
        connection.send_many(close_midway())
    assert (caught.value.sent, seen) == (2, [b"one", b"two"])
    assert outcome(connection.send_many, [b"x"]) == "Closed"
