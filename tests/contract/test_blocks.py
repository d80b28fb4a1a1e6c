import array
import os
import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import ferrule
from tests.contract import values
from tests.contract.conftest import WITH_TORCH, Route, name_of
from tests.contract.fronts import outcome, payload
from tests.contract.values import bits, peak_growth, until


@pytest.fixture
def expose(connection, remote):
    """Has the other process expose `payload(sum(sizes))`, cut into `buffers`. Returns the key."""

    def expose(*sizes, writable=True):
        @remote.call
        def _(connection, state):
            import io

            stream = io.BytesIO(payload(sum(sizes)))
            state["buffers"] = [bytearray(stream.read(size)) for size in sizes]
            state["region"] = connection.expose(state["buffers"], writable=writable)
            connection.send(state["region"].key)

        return connection.recv()

    return expose


def owned(remote):
    return remote.call(lambda buffers: b"".join(buffers))


def notices(connection, remote, tag=0):
    """The messages that the owner has had on this tag since it was last asked."""
    connection.send(b"end", tag=tag)
    return remote.call(
        lambda connection: list(iter(lambda: bytes(connection.recv(tag=tag)), b"end"))
    )


def disjoint(rng, sizes, room):
    """A place for each block, in no order."""
    places, end, gap = [0] * len(sizes), 0, (room - sum(sizes)) // len(sizes)
    for index in rng.sample(range(len(sizes)), len(sizes)):
        places[index] = end + rng.choice([0, gap])
        end = places[index] + sizes[index]
    return places


def test_random_batches_across_lists_of_buffers_act_like_slices(route, connection, remote, expose):
    cuts, rng = (100_001, 0, 7, 400_000, 1, 299_991), random.Random(1)
    key, total = expose(*cuts), sum(cuts)
    region = bytearray(payload(total))
    for step in range(8 if route.transport == "rdma" else 40):
        count = rng.choice([1, 5, 60 if route.transport == "rdma" else 1500])
        sizes = [rng.choice([0, 1, total // count // 3, total // count]) for _ in range(count)]
        offsets, at = disjoint(rng, sizes, total), disjoint(rng, sizes, total)
        local = [bytearray(payload(size, step + 1)) for size in reversed(cuts)]
        joined = bytearray().join(local)
        for offset, place, size in zip(offsets, at, sizes, strict=True):
            if step % 2:
                region[offset : offset + size] = joined[place : place + size]
            else:
                joined[place : place + size] = region[offset : offset + size]
        if step % 2:
            connection.put_many(key, offsets, sizes, data=local, at=at)
        else:
            connection.get_many(key, offsets, sizes, into=local, at=at)
        assert b"".join(local) == joined
        assert owned(remote) == region


def test_indices_are_taken_as_people_hold_them(route, connection, expose):
    key, data, wanted = expose(100), payload(100), [40, 20, 0]
    forms = [
        *(wanted, tuple(wanted), range(40, -1, -20), iter(wanted), array.array("H", wanted)),
        *(np.array(wanted, dtype) for dtype in ("i8", "i4", "u1", "u8", ">i8")),
        np.array([[0, 1], [20, 1], [40, 1]])[::-1, 0],
        list(np.array(wanted)),
        np.frombuffer(np.array(wanted).tobytes(), int),
    ]
    sizes = [4, np.int32(4), np.array(4), [4] * 3, np.broadcast_to(4, 3)]
    if WITH_TORCH:
        import torch

        forms += [torch.tensor(wanted), torch.tensor(wanted).int(), list(torch.tensor(wanted))]
        sizes += [torch.tensor(4), torch.full((3,), 4)]
    for offsets, size in [(form, 4) for form in forms] + [(wanted, size) for size in sizes]:
        connection.get_many(key, offsets, size, into=(into := bytearray(13)))
        assert into == data[40:44] + data[20:24] + data[:4] + b"\0"


def test_buffers_are_taken_as_people_hold_them(connection, remote, expose, make):
    key = expose(64)
    for form in list, tuple, iter, lambda layers: dict(enumerate(layers)).values():
        layers = [make((2, 8), "bfloat16", seed) for seed in (1, 2)]
        connection.get_many(key, [0], 64, into=form(layers))
        assert b"".join(map(bits, layers)) == payload(64)
        with connection.expose(form(layers)) as region:
            ours = region.key

            @remote.call
            def seen(connection):
                connection.get(ours, into := bytearray(8), offset=28)  # noqa: B023
                return into

        assert seen == payload(64)[28:36]
    for unordered in {b"a", b"b"}, {"layer": b"a"}:
        with pytest.raises(TypeError, match=type(unordered).__name__):
            connection.expose(unordered)


def test_put_takes_strided_data_in_c_order(connection, remote, expose, make):
    key, data = expose(800), make((10, 20)).T
    connection.put_many(key, [400, 0], 400, data=data)
    assert owned(remote) == bits(data)[400:] + bits(data)[:400]


def test_indices_may_change_once_a_batch_has_started(connection, remote, expose):
    key, offsets, into = expose(100), np.array([50, 10]), bytearray(4)
    with remote.stopped():
        operation = connection.iget_many(key, offsets, 2, into=into)
        offsets[:] = 0
    operation.wait()
    assert into == payload(100)[50:52] + payload(100)[10:12]


def test_bad_arguments_move_nothing_and_hold_nothing(connection, remote, expose):
    key, buffer = expose(100), bytearray(b"\1" * 8)
    for offsets, size, at, error, words in (
        ([0, -1], 1, None, ValueError, "block 1"),
        ([0, 1], [1, -1], None, ValueError, "block 1"),
        ([0, 1], 5, None, ValueError, "block 1.*outside"),
        ([0, 1], 1, [0, 8], ValueError, "block 1.*outside"),
        ([0, 1], 2**63 - 1, [0, 0], ValueError, "block 0.*outside"),
        ([0, 1], [1], None, ValueError, "size has 1"),
        ([0, 1], 1, [0], ValueError, "at has 1"),
        ([2**63], 1, None, ValueError, r"2\*\*63"),
        (np.array([2**63], "u8"), 1, None, ValueError, r"2\*\*63"),
        (np.zeros((2, 2), int), 1, None, ValueError, "ravel"),
        (np.broadcast_to(0, 1 << 40), 0, None, ValueError, "split"),
        (range(1 << 40), 0, None, ValueError, "split"),
        ([0.0], 1, None, TypeError, "integers"),
        (np.zeros(1), 1, None, TypeError, "integers"),
        (np.ones(1, bool), 1, None, TypeError, "integers"),
        ([True, False], 1, None, TypeError, "integers"),
        ({0, 1}, 1, None, TypeError, "set"),
        (0, 1, None, TypeError, "offsets"),
        ([0], 1.0, None, TypeError, "size"),
        ([0], np.array(1.0), None, TypeError, "integer"),
    ):
        with pytest.raises(error, match=words):
            connection.get_many(key, offsets, size, into=buffer, at=at, notify=b"no")
        with pytest.raises(error, match=words):
            connection.iput_many(key, offsets, size, data=buffer, at=at, notify=b"no")
    with pytest.raises(TypeError, match="encode"):
        connection.put_many(key, [0], 8, data=buffer, notify="text")
    assert (buffer, owned(remote), notices(connection, remote)) == (b"\1" * 8, payload(100), [])
    buffer.clear()  # which raises while the buffer is held


def test_first_bad_block_is_named_and_nothing_moves_or_is_notified(connection, remote, expose):
    read_only, key, buffer = expose(100, writable=False), expose(60, 40), bytearray(40)
    for used, offsets, words in (
        (key, [0, 90, 91, 500], "index 2"),
        (key, [0, 2**63 - 1], "index 1"),
        (bytes(16), [0], "key"),
        (bytes(16), [], "key"),
    ):
        with pytest.raises(ferrule.AccessDenied, match=words):
            connection.get_many(used, offsets, 10, into=buffer, notify=b"no")
        with pytest.raises(ferrule.AccessDenied, match=words):
            connection.put_many(used, offsets, 10, data=buffer, notify=b"no")
    with pytest.raises(ferrule.AccessDenied, match="writable"):
        connection.put_many(read_only, [0], 10, data=buffer, notify=b"no")
    assert (buffer, owned(remote), notices(connection, remote)) == (bytes(40), payload(100), [])


def test_empty_batches_succeed_and_notify(connection, remote, expose):
    key = expose(10)
    for offsets, size in ([], 4), ([], []), (np.array([]), 4), ([10, 0], 0):
        connection.get_many(key, offsets, size, into=[], notify=b"got", tag=5)
        connection.put_many(key, offsets, size, data=b"", notify=b"", tag=5)
    assert notices(connection, remote, 5) == [b"got", b""] * 4


def test_notice_comes_once_every_block_has_landed(connection, remote, expose, large):
    size = large // 400
    key, total = expose(50 * size, 50 * size), 100 * size
    offsets, into = np.arange(100) * size, bytearray(total)

    @remote.start
    def reuse(connection, buffers):
        notice = connection.recv(tag=3)
        for buffer in buffers:
            buffer[:] = bytes(len(buffer))
        return notice

    operation = connection.iget_many(key, offsets, size, into=into, notify=payload(99_999), tag=3)
    assert reuse.result() == payload(99_999)  # though nobody has waited for the batch
    operation.wait()
    assert into == payload(total)
    look = remote.start(lambda connection, buffers: (connection.recv(), b"".join(buffers)))
    connection.iput_many(key, offsets, size, data=payload(total, 1), notify=b"in place")
    assert look.result() == (b"in place", payload(total, 1))


def test_cancelled_batch_notifies_only_if_it_finished(connection, remote, expose, large):
    key, into = expose(large), bytearray(large)
    with remote.stopped():
        operation = connection.iget_many(key, [0], large, into=into, notify=b"done")
        cancelled = operation.cancel()
        into[:] = bytes(large)
    assert notices(connection, remote) == ([] if cancelled else [b"done"])
    connection.get(key, bytearray(1))
    assert into == bytes(large)


@pytest.mark.parametrize("route", [Route("tcp", "blocking", "tcp://127.0.0.1:0", {})], ids=name_of)
def test_batch_is_one_request_on_the_wire(connection, remote, expose):
    """A stopped owner's socket gets 16 bytes for each block, and one header with one key."""
    key, count = expose(2000), 1000
    ends = (
        f"0100007F:{connection.peer_address.port:04X} 0100007F:{connection.local_address.port:04X}"
    )

    def unread():
        return int(re.search(rf"{ends} 01 \w+:(\w+)", Path("/proc/net/tcp").read_text())[1], 16)

    with remote.stopped():
        operation = connection.iget_many(key, range(0, 2000, 2), 1, into=(into := bytearray(count)))
        until(lambda: unread() >= 16 * count)
        assert unread() < 16 * count + 200
    operation.wait()
    assert into == payload(2000)[::2]


@pytest.mark.unsanitized
def test_million_blocks_take_memory_in_proportion(route, connection, remote, expose):
    """Time that grew with the square of the count would take hours."""
    count = 2000 if route.transport == "rdma" else 1_000_000
    key, rng = expose(*[count // 100] * 800), np.random.default_rng(1)
    offsets, at = rng.permutation(count) * 8, rng.permutation(count) * 4
    local = values.array((count,), "u4", 1)

    def both_ways():
        connection.get_many(key, offsets, 4, into=local, at=at)
        connection.put_many(key, offsets + 4, 4, data=local, at=at)

    assert peak_growth(both_ways) < (8 << 20) + 200 * count
    expected = np.frombuffer(payload(8 * count), "u4")[::2]
    assert np.array_equal(local[at // 4], expected[offsets // 8])
    assert owned(remote) == expected.repeat(2).tobytes()


def test_batches_fail_when_the_owner_dies(connection, remote, expose, large):
    key, offsets = expose(large), np.arange(large // 8192) * 8192
    into = bytearray(large)
    with remote.stopped():
        operations = [connection.iget_many(key, offsets, 4096, into=into) for _ in range(3)]
        os.kill(remote.process.pid, signal.SIGKILL)
    remote.process.wait()
    for operation in operations:
        if outcome(operation.wait) != "PeerLost":  # it needed nothing of the owner
            operation.wait()
            assert into[4096:8192] == payload(large)[8192:12288]
    assert outcome(connection.get_many, key, offsets, 4096, into=into) == "PeerLost"
    assert outcome(connection.put_many, key, offsets, 4096, data=into) == "PeerLost"


@pytest.mark.parametrize("call", ["get_many", "put_many"])
def test_region_closed_midway_is_denied_and_left_alone(connection, remote, call, large):
    count = large // 4 // 8192
    layers = [bytearray(count * 4096) for _ in range(2)]
    region = connection.expose(layers, writable=True)
    connection.send(region.key)

    @remote.start
    def hammer(connection):
        key, local = connection.recv(), bytearray(b"\1" * count * 4096)
        options = {"into" if call == "get_many" else "data": local, "notify": b"done"}
        offsets = range(0, count * 8192, 8192)
        for done in range(100_000):
            if failure := outcome(getattr(connection, call), key, offsets, 4096, **options):
                connection.send(b"end")
                return failure, done, 2 in local

    connection.recv()
    region.close()
    for layer in layers:
        layer[:] = b"\2" * len(layer)
    notified = 1 + len(list(iter(connection.recv, b"end")))
    assert hammer.result() == ("AccessDenied", notified, False)
    assert layers == [b"\2" * count * 4096] * 2


def test_batch_in_too_many_pieces_is_denied_and_the_connection_lives(connection, remote):
    count = 70_000  # more buffers than can be reached directly

    @remote.call
    def _(connection, state):
        memory = memoryview(bytearray(2 * count))
        state["region"] = connection.expose([memory[at : at + 1] for at in range(0, 2 * count, 2)])
        connection.send(state["region"].key)

    key, into = connection.recv(), bytearray(count)
    with pytest.raises(ferrule.AccessDenied, match="split the batch"):
        connection.get_many(key, [0] * 70, count, into=into, at=[0] * 70)
    connection.get(key, into)
