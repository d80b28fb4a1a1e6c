import select
import time

import pytest

import ferrule
from tests.contract.fronts import outcome, payload
from tests.contract.remote import PATIENCE


@pytest.fixture
def selector(front):
    with front.Selector() as selector:
        yield selector


def is_readable(selector, timeout):
    return bool(select.select([selector.fileno()], [], [], timeout)[0])


def test_a_connection_is_ready_while_it_has_a_message_and_once_it_ends(
    connection, remote, selector
):
    selector.register(connection)
    assert selector.select(timeout=0.01) == []
    for size in (3, 300_000):
        remote.start(lambda connection: connection.send(payload(size), tag=7))  # noqa: B023
        assert selector.select(timeout=PATIENCE) == selector.select(timeout=0) == [connection]
        assert is_readable(selector, 0)
        assert connection.recv(tag=7, timeout=0) == payload(size)
        assert selector.select(timeout=0) == []
    remote.start(lambda connection: connection.close())
    assert is_readable(selector, PATIENCE)
    assert selector.select(timeout=PATIENCE) == [connection]
    assert outcome(connection.recv, timeout=0) == "Closed"
    selector.unregister(connection)
    assert selector.select(timeout=0) == []


def test_a_message_that_waits_to_be_asked_for_makes_it_ready(connect, remote, selector):
    connection = connect(max_buffered=1000)
    selector.register(connection)
    remote.start(lambda connection: connection.send(payload(100_000)))
    assert selector.select(timeout=PATIENCE) == [connection]
    assert connection.recv() == payload(100_000)


def test_an_operation_is_ready_once_done_and_its_message_is_its_own(connection, remote, selector):
    receive = connection.irecv()
    selector.register(receive)
    selector.register(connection)
    assert selector.select(timeout=0) == []
    remote.start(lambda connection: connection.send(payload(300_000)))
    assert selector.select(timeout=PATIENCE) == [receive]
    assert receive.wait(timeout=0) == payload(300_000)


def test_a_listener_is_ready_while_a_client_waits_and_once_closed(route, front, remote, selector):
    with front.listen(route.address, **route.options) as listener:
        selector.register(listener)
        assert selector.select(timeout=0) == []
        address, options = str(listener.address), {"source": route.source, **route.options}
        remote.start(
            lambda front, state: state.update(connection=front.connect(address, **options))
        )
        assert selector.select(timeout=PATIENCE) == [listener]
        connection = listener.accept(timeout=PATIENCE)
        assert selector.select(timeout=0) == []
        remote.result()
        connection.abort()
    assert selector.select(timeout=PATIENCE) == [listener]


def test_discard_drops_one_message_now_or_when_it_comes(connect, remote):
    connection = connect(max_buffered=50_000)
    remote.call(lambda connection: connection.send(b"early", tag=1) or connection.flush())
    for tag in range(1, 6):
        connection.discard(tag=tag)

    @remote.start
    def reply(connection):
        for tag, size in enumerate([0, 40_000, 40_000, 300_000], 2):
            connection.send(payload(size), tag=tag)
        connection.send(b"kept", tag=5)

    assert connection.recv(tag=5, timeout=PATIENCE) == b"kept"
    stats = connection.stats()
    assert (stats["queued_by_tag"], stats["bytes_buffered"]) == ({}, 0)
    assert stats["messages_received"] == 1
    connection.abort()
    connection.discard(tag=6)


def test_iterating_yields_tag_0_until_a_clean_end(connection, remote):
    @remote.start
    def speak(connection):
        connection.send(b"aside", tag=1)
        connection.send_many([b"one", b"", b"three"])
        connection.close()

    assert list(connection) == [b"one", b"", b"three"]


def test_iterating_raises_at_any_other_end(connection, remote):
    remote.call(lambda connection: connection.abort())
    with pytest.raises(ferrule.PeerLost):
        list(connection)


def test_stats_and_timeouts_say_what_is_stuck(connect, remote):
    connection = connect(max_buffered=50_000)
    sends = [connection.isend(bytes(40_000), tag=4) for _ in range(3)]
    receive = connection.irecv(tag=9)
    sends[0].wait()
    remote.call(lambda connection: connection.send_many([b"", b""], tag=2) or connection.flush())
    stats = connection.stats()
    assert (stats["sends_pending"], stats["receives_pending"]) == (2, 1)
    assert (stats["queued_by_tag"], stats["blocked_on"]) == ({2: 2}, "max_buffered")
    peer = connection.peer_address
    with pytest.raises(TimeoutError, match=f"tag 4 to {peer}.*max_buffered of 50000 bytes unread"):
        connection.send(bytes(40_000), tag=4, timeout=0.01)
    with pytest.raises(TimeoutError, match="over the peer's max_buffered"):
        connection.send(bytes(60_000), timeout=0.01)
    with pytest.raises(TimeoutError, match=f"tag 0 from {peer}; messages are queued with tag 2$"):
        connection.recv(timeout=0.01)
    with pytest.raises(TimeoutError, match=r"carries on waiting for a message with tag 9.*tag 2$"):
        receive.wait(timeout=0)
    remote.call(lambda connection: [connection.recv(tag=4) for _ in range(3)] and None)
    sends[2].wait()
    assert (connection.stats()["sends_pending"], connection.stats()["blocked_on"]) == (0, None)


def test_stats_count_gets_and_puts_and_the_time_since_any_traffic(connection, remote):
    def expose(connection, state):
        state["region"] = connection.expose(bytearray(100), writable=True)
        return state["region"].key

    key = remote.call(expose)
    connection.get(key, bytearray(30))
    connection.put_many(key, [0, 50], 20, data=bytes(40))
    assert (connection.stats()["bytes_got"], connection.stats()["bytes_put"]) == (30, 40)
    deadline = time.monotonic() + PATIENCE
    while connection.stats()["idle_seconds"] < 0.1:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    before = time.monotonic()
    connection.send(b"")
    assert connection.stats()["idle_seconds"] < time.monotonic() - before + 0.05


def test_a_listener_answers_a_health_check_itself(serve, dial, remote):
    check = dial(serve(ping_reply=b"well"), private_data=b"\x89ferrule ping")
    assert check.private_data == b"well"
    assert outcome(check.recv, timeout=PATIENCE) == "PeerLost"
    assert remote.call(lambda listener: outcome(listener.accept, timeout=0)) == "TimeoutError"
