import mmap
import os
import random
import signal

import pytest

import ferrule
from tests.contract.fronts import outcome, payload


@pytest.fixture
def expose(connection, remote):
    """Has the other process expose `payload(size)`, as `memory` and `region`. Returns the key."""

    def expose(size, writable=True):
        @remote.call
        def _(connection, state):
            state["memory"] = bytearray(payload(size))
            state["region"] = connection.expose(state["memory"], writable=writable)
            connection.send(state["region"].key)

        return bytes(connection.recv())

    return expose


def fetched(connection, key, size, offset=0):
    into = bytearray(size)
    connection.get(key, into, offset=offset)
    return into


def test_random_gets_and_puts_act_like_slices(route, connection, remote, expose, large):
    """The other process is blocked on its pipe throughout, and makes no call."""
    key, model, rng = expose(large), bytearray(payload(large)), random.Random(1)
    for step in range(16 if route.transport == "rdma" else 100):
        size = rng.choice([0, 1, 100, 5000, 70_000, 300_000])
        offset = rng.choice([0, large - size, rng.randrange(large - size)])
        if rng.random() < 0.5:
            model[offset : offset + size] = data = payload(size, step)
            connection.put(key, data, offset=offset)
        else:
            assert fetched(connection, key, size, offset) == model[offset : offset + size]
    assert fetched(connection, key, large) == model
    assert connection.stats()["messages_sent"] == 0


def test_many_blocks_are_in_flight_at_once(route, connection, remote, expose):
    count, size = (40, 3000) if route.transport == "rdma" else (700, 3000)
    key, data = expose(count * size), payload(count * size, 1)
    into = memoryview(bytearray(len(data)))
    for start, buffer in ((connection.iput, data), (connection.iget, into)):
        places = range(0, len(data), size)
        for operation in [start(key, buffer[at : at + size], offset=at) for at in places]:
            operation.wait()
    assert into == data


def test_message_after_a_put_finds_the_data_in_place(connection, remote, expose, large):
    key = expose(large)
    for seed, size in enumerate((8, 100_000, large), 1):

        @remote.start
        def look(connection, memory):
            expected = payload(size, seed)  # noqa: B023
            connection.recv()
            return memory[: len(expected)][-8:] == expected[-8:] and memory.startswith(expected)

        connection.put(key, payload(size, seed))
        connection.send(b"done")
        assert look.result()


def test_get_sees_what_the_owner_wrote_after_exposing(connection, remote):
    with mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE) as memory, connection.expose(memory) as region:
        memory[-3:] = b"new"
        connection.send(region.key)

        @remote.call
        def seen(connection):
            connection.get(connection.recv(), into := bytearray(3), offset=(1 << 16) - 3)
            return into

        assert seen == b"new"


def test_mistakes_are_denied_and_leave_the_connection_usable(connection, remote, expose):
    read_only, key = expose(100, writable=False), expose(100)
    for call, used, size, offset, reason in (
        (connection.put, read_only, 1, 0, "writable"),
        (connection.get, bytes(16), 1, 0, "key"),
        (connection.put, bytes(16), 300_000, 0, "key"),
        (connection.get, key[:-1], 1, 0, "key"),
        (connection.get, key, 101, 0, "bounds"),
        (connection.get, key, 0, 101, "bounds"),
        (connection.put, key, 2, 99, "bounds"),
        (connection.put, key, 2, 2**63 - 1, "bounds"),
    ):
        buffer = bytearray(size)
        with pytest.raises(ferrule.AccessDenied, match=reason):
            call(used, buffer, offset=offset)
        assert buffer == bytes(size)
    with pytest.raises(ValueError, match="offset"):
        connection.get(key, bytearray(1), offset=-1)
    for call in (lambda: connection.get(key, b"x"), lambda: connection.expose(b"x", writable=True)):
        with pytest.raises(TypeError, match="writable"):
            call()
    with pytest.raises(ValueError, match="contiguous"):
        connection.expose(memoryview(bytes(4))[::2])
    assert fetched(connection, key, 100) == fetched(connection, read_only, 100) == payload(100)


def test_key_is_good_for_one_connection(connect, connection, remote, expose):
    key = expose(10)
    assert expose(10) != key
    remote.call(lambda connection, state: state.update(first=connection))
    assert outcome(fetched, connect(), key, 10) == "AccessDenied"
    assert fetched(connection, key, 10) == payload(10)
    remote.call(lambda state: state.pop("first").abort() and None)


def test_closed_region_is_denied_and_its_buffer_is_free(connection, remote, expose):
    key = expose(10)
    assert fetched(connection, key, 10) == payload(10)
    remote.call(lambda region, memory: (region.close(), region.close(), memory.clear()))
    assert outcome(fetched, connection, key, 10) == "AccessDenied"
    assert outcome(connection.put, key, b"x") == "AccessDenied"
    assert fetched(connection, expose(10), 10) == payload(10)


@pytest.mark.parametrize("ending", ["region", "connection"])
def test_memory_is_left_alone_after_closing_in_the_midst_of_accesses(connection, remote, ending):
    size = 400_000
    memory = bytearray(size)
    region = connection.expose(memory, writable=True)
    connection.send(region.key)

    @remote.start
    def hammer(connection):
        key, into = connection.recv(), bytearray(size)
        connection.put(key, b"\1" * size)
        connection.send(b"started")
        for _ in range(100_000):
            both = outcome(connection.iput, key, b"\1" * size), outcome(connection.iget, key, into)
            ends = {each if type(each) is str else outcome(each.wait) for each in both}
            if failures := ends - {None}:
                return failures, 2 in into

    assert connection.recv() == b"started"
    (region if ending == "region" else connection).close()
    memory[:] = b"\2" * size
    assert hammer.result() == ({"AccessDenied" if ending == "region" else "Closed"}, False)
    assert memory == b"\2" * size


@pytest.mark.parametrize("ending", ["region", "connection"])
def test_stopped_peer_cannot_hold_on_to_a_region(connection, remote, ending, large):
    memory = bytearray(large)
    region = connection.expose(memory, writable=True)
    connection.send(region.key)
    remote.call(lambda connection, state: state.update(key=connection.recv()))
    connection.flush()  # or a close would wait to hear that the key had arrived
    with remote.stopped():
        (region if ending == "region" else connection).close()
        memory.clear()  # which raises while the buffer is held
    denial = remote.call(lambda connection, key: outcome(connection.put, key, b"x"))
    assert denial == ("AccessDenied" if ending == "region" else "Closed")


def test_cancelled_accesses_let_go_of_their_buffers(connection, remote, expose, large):
    key = expose(large)
    source, into = bytearray(b"\1" * large), bytearray(large)
    remote.call(lambda memory: memory.__setitem__(slice(None), bytes(len(memory))))
    with remote.stopped():
        for operation in (connection.iput(key, source), connection.iget(key, into)):
            operation.cancel()
            assert operation.done()
        source[:] = into[:] = b"\2" * large
    assert 2 not in fetched(connection, key, large)
    assert into == b"\2" * large


def test_accesses_fail_when_the_target_dies(connection, remote, expose, large):
    key = expose(large)
    with remote.stopped():
        operations = [connection.iget(key, bytearray(large)) for _ in range(2)]
        os.kill(remote.process.pid, signal.SIGKILL)
    remote.process.wait()
    assert {outcome(operation.wait) for operation in operations} <= {None, "PeerLost"}
    assert outcome(fetched, connection, key, 1) == "PeerLost"
