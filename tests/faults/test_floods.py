"""A flood of messages to a receiver that does not read, and very large messages."""

import mmap

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, KiB, MiB, connect_to, error_of, payload

MAX_BUFFERED = 16 * MiB
SLACK = 6 * MiB  # rings, offers, and what the allocator and a huge page round up to


def flood(my, front_name, address, size, tags):
    """Returns how many messages left before the sender was held up, and how much it grew."""
    connection, message = kit.front_named(front_name).connect(address), b"x" * size
    before, inner = kit.footprint()["memory"], getattr(connection, "inner", connection)

    def held_up():
        return inner.stats()["messages_sent"] * (size + 384) + size + 384 > MAX_BUFFERED

    count, my.connection = 0, connection
    while not held_up():
        operation = inner.isend(message, tag=count % tags)
        kit.eventually(operation.done)
        count += 1
    errors = {type(error_of(connection.send, message, timeout=0.01)) for _ in range(5)}
    return count, errors, kit.footprint()["memory"] - before


def take_all(my, count, tags):
    return {len(my.connection.recv(tag=n % tags, timeout=PATIENCE)) for n in range(count)}


@pytest.mark.parametrize(
    ("size", "tags", "front_name"),
    [
        (0, 1, "blocking"),
        (1, 1 << 30, "asyncio"),
        (5 * KiB, 1, "asyncio"),
        (300 * KiB, 7, "blocking"),
        (5 * MiB, 1, "blocking"),
        (40 * MiB, 1, "asyncio"),
    ],
)
@pytest.mark.unsanitized
def test_memory_stays_within_max_buffered(front_name, transport, size, tags, peer, lasting_peer):
    address = peer.call(kit.listen_in, transport, {"max_buffered": MAX_BUFFERED})
    peer.call(kit.start_bystander, "blocking", transport)
    before = peer.call(lambda my: kit.footprint()["memory"])
    peer.start(kit.accept_in)
    count, errors, senders_growth = lasting_peer.call(flood, front_name, address, size, tags)
    peer.result()
    lasting_peer.call(lambda my: my.connection.flush(timeout=PATIENCE))
    assert errors == {TimeoutError}
    assert senders_growth < SLACK
    assert kit.status("RssAnon", peer.pid) - before < MAX_BUFFERED + SLACK
    assert peer.call(lambda my: my.connection.stats()["bytes_buffered"]) <= MAX_BUFFERED
    assert peer.call(take_all, count, tags) == ({size} if count else set())
    peer.call(kit.finish_bystander)


@pytest.mark.unsanitized
def test_sends_that_wait_cost_their_receiver_next_to_nothing(front, transport, peer):
    connection, message = connect_to(peer, front, transport, max_buffered=MiB), bytes(2 * MiB)
    before = kit.status("RssAnon", peer.pid)
    inner = getattr(connection, "inner", connection)
    sends = [inner.isend(message, tag=number) for number in range(5000)]
    assert peer.call(lambda my: len(my.connection.recv(tag=1000, timeout=PATIENCE))) == 2 * MiB
    assert kit.status("RssAnon", peer.pid) - before < 2 * MiB + SLACK
    assert sum(send.done() for send in sends) == 1
    connection.abort()


HUGE = 4096 * MiB + 5


def marked(size):
    """Untouched pages take no memory, so only the marks do."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for offset in [*range(0, size - 8, MiB - 3), size - 8]:
        memory[offset : offset + 8] = offset.to_bytes(8, "little")
    return memory


def same(one, other):
    with memoryview(one) as left, memoryview(other) as right:
        pieces = (slice(start, start + MiB) for start in range(0, len(left), MiB))
        return len(left) == len(right) and all(bytes(left[p]) == bytes(right[p]) for p in pieces)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("transport", "front_name"), [("tcp", "asyncio"), ("shm", "blocking")])
def test_message_of_over_4_gib_arrives_intact(front, transport, peer):
    with connect_to(peer, front, transport) as connection:
        peer.start(lambda my: my.connection.send(marked(HUGE)))
        assert same(connection.recv(), marked(HUGE))
        peer.result()


def test_message_past_the_limit_is_refused_at_once_by_name(front, transport, lasting_peer):
    with connect_to(lasting_peer, front, transport, max_message_size=MiB) as connection:
        lasting_peer.start(lambda my: kit.echo(my.connection))
        too_large = bytes(MiB + 1)
        for call, argument in [
            (connection.send, too_large),
            (connection.send_parts, [bytes(MiB), b"x"]),
        ]:
            with pytest.raises(ferrule.MessageTooLarge, match=f"{MiB}.*max_message_size"):
                call(argument, timeout=0)
        assert connection.stats()["bytes_sent"] == 0
        connection.send(payload(1, MiB))
        assert connection.recv(timeout=PATIENCE) == payload(1, MiB)
    lasting_peer.result()
