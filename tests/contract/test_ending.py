from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from tests.contract.fronts import outcome, payload


def test_clean_close_delivers_everything_first(connection, remote, large):
    connection.send(b"one")
    connection.isend(payload(large))
    connection.close()
    connection.close()
    assert connection.closed
    assert [outcome(connection.send, b"x"), outcome(connection.recv)] == ["Closed"] * 2

    @remote.call
    def seen(connection):
        intact = [connection.recv() == data for data in (b"one", payload(large))]
        calls = connection.recv, connection.probe, connection.flush, lambda: connection.send(b"x")
        return intact, [outcome(call) for call in calls], connection.closed, connection.close()

    assert seen == ([True, True], ["Closed"] * 4, True, None)


def test_closing_at_once_delivers_both_ways(connection, remote):
    @remote.start
    def peer(connection):
        connection.recv(tag=1)
        connection.send(payload(700_000, 1))
        connection.send(b"", tag=1)
        connection.close()
        return [outcome(connection.recv) for _ in range(2)]

    connection.send(payload(700_000, 2))
    connection.send(b"", tag=1)
    connection.recv(tag=1)
    connection.close()
    assert [outcome(connection.recv) for _ in range(2)] == [payload(700_000, 1), "Closed"]
    assert peer.result() == [payload(700_000, 2), "Closed"]


def test_close_ends_the_peers_waiting_calls(connect, remote):
    connection = connect(max_buffered=0)
    waiting = [connection.irecv(), connection.isend(b"nobody asks for this")]
    remote.call(lambda connection: connection.close())
    assert [outcome(operation.wait) for operation in waiting] == ["Closed"] * 2


def test_close_that_cannot_deliver_times_out_and_aborts(connect, remote):
    connection = connect(max_buffered=0)
    send = connection.isend(b"nobody asks for this")
    with pytest.raises(TimeoutError, match="aborted"):
        connection.close(timeout=0.1)
    assert outcome(send.wait) == "Closed"
    assert remote.call(lambda connection: outcome(connection.recv, tag=1)) == "PeerLost"


def test_abort_is_a_lost_peer_to_the_other_side(connection, remote):
    receive = connection.irecv()
    connection.abort()
    connection.abort()
    connection.close()
    assert [outcome(receive.wait), outcome(connection.recv)] == ["Closed"] * 2
    assert remote.call(lambda connection: outcome(connection.recv)) == "PeerLost"


def test_dropped_connection_closes_cleanly(connection, remote):
    remote.call(lambda state: state.pop("connection").send(b"last"))
    assert [outcome(connection.recv) for _ in range(2)] == [b"last", "Closed"]


def test_killed_peer_fails_every_waiter_and_no_other_connection(route, front, connect, remote):
    connection = connect(max_buffered=1000)
    with ThreadPoolExecutor() as pool, ferrule.listen(route.address, **route.options) as listener:
        accepting = pool.submit(listener.accept)
        healthy = front.connect(listener.address, source=route.source, **route.options)
        remote.call(lambda connection: connection.send(b"last", tag=3) or connection.flush())
        waiting = [connection.irecv(), connection.irecv_into(bytearray(1), tag=1)]
        waiting.append(connection.isend(bytes(2000)))
        remote.kill()
        with pytest.raises(ferrule.PeerLost) as caught:
            connection.recv(tag=2)
        assert isinstance(caught.value, ConnectionResetError)
        assert str(connection.peer_address) in str(caught.value)
        assert [outcome(operation.wait) for operation in waiting] == ["PeerLost"] * 3
        assert [outcome(connection.send, b""), outcome(connection.flush)] == ["PeerLost"] * 2
        assert connection.closed
        assert connection.recv(tag=3) == b"last"
        connection.close()
        with healthy, accepting.result() as other_end:
            healthy.send(b"still here")
            assert other_end.recv() == b"still here"
