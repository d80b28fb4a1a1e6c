"""Gets and puts that the device serves, beyond what tests/contract asks of every transport."""

import contextlib
import time

import pytest

import ferrule
from tests.contract.fronts import outcome, payload
from tests.contract.remote import Remote
from tests.rdma.guest.support import (
    PATIENCE,
    A,
    B,
    await_rails,
    eventually,
    kernel_resources,
    netem,
    overflowing_network,
    pair,
)

SIZE = 1_300_000


@pytest.fixture(scope="module")
def remote():
    remote = Remote("blocking")
    yield remote
    remote.kill()


@pytest.fixture
def target(remote):
    """A connection, and the key of the other process's `memory`, which is `region`."""
    size = SIZE
    with ferrule.listen(f"rdma://{A}:0") as listener:
        address, source = str(listener.address), B

        @remote.start
        def _(state):
            state["connection"] = connection = ferrule.connect(address, source=source)
            state["memory"] = bytearray(payload(size))
            state["region"] = connection.expose(state["memory"], writable=True)
            connection.send(state["region"].key)

        connection = listener.accept(timeout=PATIENCE)
    key = connection.recv(timeout=PATIENCE)
    remote.result()
    eventually(lambda: remote.call(lambda connection: connection.stats()["adapters"]))
    await_rails(connection)
    connection.get(key, bytearray(1), timeout=PATIENCE)
    yield connection, key
    connection.abort()
    remote.call(lambda connection: connection.abort())


def test_get_and_put_work_while_the_target_is_stopped(remote, target):
    connection, key = target
    into, data, block = memoryview(bytearray(SIZE)), payload(SIZE, 1), SIZE // 50
    with remote.stopped():
        connection.get(key, into, timeout=PATIENCE)
        assert into == payload(SIZE)
        connection.put(key, data, timeout=PATIENCE)
        places = range(0, SIZE, block)
        for get in [connection.iget(key, into[at : at + block], offset=at) for at in places]:
            get.wait(timeout=PATIENCE)
        assert into == data
        # Whereas this is the target's to refuse, which shows that it really is stopped.
        assert outcome(connection.get, key, into, offset=1, timeout=0.3) == "TimeoutError"
    assert remote.call(lambda memory: memory) == data


def test_get_ends_while_a_large_message_is_arriving(remote, target):
    connection, key = target
    size, into = SIZE, bytearray(SIZE)
    remote.start(lambda connection: [connection.send(data) for data in (payload(size), b"next")])
    get = connection.iget(key, into)
    assert connection.recv(timeout=PATIENCE) == payload(SIZE)
    assert connection.recv(timeout=PATIENCE) == b"next"
    get.wait(timeout=PATIENCE)
    assert into == payload(SIZE)


def test_registrations_end_with_the_access_the_region_and_the_connection(remote, target):
    connection, key = target
    before = kernel_resources()["mr"]
    connection.get(key, bytearray(10))
    connection.put(key, bytes(SIZE))
    connection.expose(bytes(10)).close()
    assert kernel_resources()["mr"] == before
    regions = [connection.expose(bytearray(10)) for _ in range(3)]
    assert kernel_resources()["mr"] == before + len(regions)
    connection.iget(key, bytearray(SIZE))
    connection.abort()
    eventually(lambda: kernel_resources()["mr"] == 0)


@pytest.mark.parametrize("verb", ["iget", "iput"])
def test_access_that_is_still_queued_is_cancelled_without_waiting_for_those_ahead(verb):
    with pair() as (client, owner), owner.expose(bytearray(SIZE), writable=True) as region:
        owner.send(region.key)
        client.recv(timeout=PATIENCE)
        await_rails(client, owner)
        start = getattr(client, verb)
        with netem("loss 100%", "veth1"):
            ahead, queued = start(region.key, bytearray(SIZE)), start(region.key, bytearray(8))
            assert queued.cancel()
        ahead.wait(timeout=PATIENCE)


def test_get_has_every_byte_or_fails_when_the_network_queue_overflows():
    """Linux 6.1's Soft-RoCE then ends queue pairs, and reports the read under way as a success."""
    data = payload(64 << 10)
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(pair()) for _ in range(8)]
        regions = [stack.enter_context(owner.expose(data)) for _, owner in ends]
        for (reader, owner), region in zip(ends, regions, strict=True):
            owner.send(region.key)
            reader.recv(timeout=PATIENCE)
            await_rails(reader, owner)
        gets = []
        with overflowing_network():
            for (reader, _), region in list(zip(ends, regions, strict=True)) * 12:
                with contextlib.suppress(ferrule.PeerLost):
                    gets.append((into := bytearray(len(data)), reader.iget(region.key, into)))
            time.sleep(2)
        for into, get in gets:
            with contextlib.suppress(ferrule.PeerLost):
                get.wait(timeout=PATIENCE)
                assert into == data
