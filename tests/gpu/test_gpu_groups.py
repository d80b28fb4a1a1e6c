"""Collectives on arrays that are on a device."""

import threading
import tracemalloc

import numpy as np
import pytest

import ferrule
from tests.faults.kit import background, error_of
from tests.gpu import fake_cupy
from tests.gpu.values import noise, same
from tests.groups.members import PATIENCE, each, threads

MiB = 1 << 20


def test_collectives_read_and_write_a_device(gpu):
    hosts = [noise((2, 50_001), "f4", seed) for seed in range(2)]

    def member(group):
        rank = group.rank
        data, out = gpu.put(hosts[rank]), gpu.put(np.zeros((50_001, 2), "f4"))
        group.allreduce(data, out=out.T)
        assert same(gpu.get(out).T, sum(hosts)) and same(gpu.get(data), hosts[rank])
        started = group.iallgather(data[rank], out=[data[0], data[1]])
        assert ferrule.wait([started]) == [started]
        assert same(gpu.get(data), np.stack([hosts[0][0], hosts[1][1]]))
        tree = group.broadcast({"weight": (own := gpu.put(hosts[rank])), "step": rank}, root=1)
        assert tree["weight"] is own and same(gpu.get(own), hosts[1]) and tree["step"] == 1
        if rank:
            group.send(own, 0)
        else:
            group.recv_into(data, 1)
            assert same(gpu.get(data), hosts[1])

    with threads(2) as groups:
        each(groups, member)


def test_a_call_that_fails_writes_nothing_to_the_device(gpu):
    with threads(2) as groups:
        out = gpu.put(noise(8, "f4"))
        started = groups[0].iallreduce(gpu.put(noise(8, "f4")), out=out)
        assert started.cancel()
        assert same(gpu.get(out), noise(8, "f4"))


def floats(count, seed):
    return np.random.default_rng(seed).random(count, "f4")


@pytest.mark.parametrize(("size", "row"), [(2, 2 * MiB + 1), (2, MiB), (3, 1_500_007)])
def test_long_calls_give_the_same_bits_on_a_device_as_on_the_host(gpu, size, row):
    hosts = [floats((size, row), rank) for rank in range(size)]
    total = sum(hosts[1:], hosts[0])

    def member(group):
        rank = group.rank
        put, get = (np.copy, np.asarray) if rank == 1 else (gpu.put, gpu.get)
        data, out, own = put(hosts[rank]), put(np.zeros_like(total)), put(np.zeros(row, "f4"))
        group.allreduce(data, out=out)
        assert same(get(out), total)
        group.reduce_scatter(data, out=own)
        assert same(get(own), total[rank])
        group.iallgather(data[0], out=[out[at] for at in range(size)]).wait(timeout=PATIENCE)
        assert same(get(out), np.stack([host[0] for host in hosts]))
        group.alltoall(data, out=out)
        assert same(get(out), np.stack([host[rank] for host in hosts]))
        for root in range(2):
            group.scatter(data, out=own, root=root)
            assert same(get(own), hosts[root][rank])
            group.gather(own, out=out, root=root)
            assert rank != root or same(get(out), hosts[root])
            group.broadcast(shared := put(hosts[rank]), root=root)
            assert same(get(shared), hosts[root])
            group.reduce(summed := put(hosts[rank]), root=root)
            assert same(get(summed), total if rank == root else hosts[rank])

    with threads(size) as groups:
        each(groups, member)


def test_rows_may_be_unequal_and_partly_on_the_host(gpu):
    hosts = [floats(2 * MiB + 3, 0), floats(5, 1)]

    def member(group):
        rank = group.rank
        rows = [np.zeros_like(host) for host in hosts]
        rows[rank] = gpu.put(rows[rank])
        group.allgather(hosts[rank], out=rows)
        assert same(gpu.get(rows[rank]), hosts[rank]) and same(rows[1 - rank], hosts[1 - rank])
        group.reduce_scatter(rows, out=(out := np.zeros_like(hosts[rank])))
        assert same(out, 2 * hosts[rank])

    with threads(2) as groups:
        each(groups, member)


def test_out_may_overlap_data_in_any_way(gpu):
    host = floats((1600, 1600), 0)

    def member(group):
        square, flat = gpu.put(host), gpu.put(host.ravel())
        group.allreduce(square, out=square.T)
        group.allreduce(flat[:-9], out=flat[9:])
        assert same(gpu.get(square), 2 * host.T) and same(gpu.get(flat)[9:], 2 * host.ravel()[:-9])

    with threads(2) as groups:
        each(groups, member)


def test_host_memory_does_not_grow_with_the_arrays_or_the_calls_that_wait(fake):
    with threads(2) as groups:
        data = [fake.put(np.full((2, 10 * MiB), rank + 1, "f4")) for rank in range(2)]

        def member(group):
            """Each call reads what the one before has written."""
            rows = data[group.rank]
            own = rows[group.rank]
            started = [
                group.ireduce_scatter(rows, out=own),
                group.iallgather(own, out=rows),
                group.iallreduce(rows),
                group.ibroadcast(rows),
            ]
            return [call.wait() for call in started]

        tracemalloc.start()
        try:
            each(groups, member)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 16 * MiB <= peak < 2 * 20 * MiB
        assert all((rows.items == 6).all() for rows in data)


def test_a_device_that_fails_breaks_the_group(fake):
    def fail(what):
        if what == "upload":
            raise RuntimeError("it fell off the bus")

    with threads(2) as groups:
        other = groups[1].iallreduce(np.ones(3 * MiB, "f4"))
        data = fake.put(np.ones(3 * MiB, "f4"))
        fake_cupy.hooks.append(fail)
        assert "fell off the bus" in str(error_of(groups[0].allreduce, data))
        assert type(error_of(other.wait)) is ferrule.GroupBroken


@pytest.mark.parametrize("stop", ["cancel", "break"])
def test_a_call_does_not_end_while_a_copy_to_its_array_is_under_way(fake, stop):
    copying, proceed = threading.Event(), threading.Event()

    def hold(what):
        if what == "upload":
            copying.set()
            assert proceed.wait(PATIENCE)

    with threads(2) as groups:
        other = groups[1].iallreduce(np.ones(3 * MiB, "f4"))
        data = fake.put(np.ones(3 * MiB, "f4"))
        fake_cupy.hooks.append(hold)
        started = groups[0].iallreduce(data)
        assert copying.wait(PATIENCE)
        if stop == "break":
            assert other.cancel()
        ending = background(error_of, started.cancel if stop == "cancel" else started.wait)
        with pytest.raises(TimeoutError):
            ending.result(0.2)
        proceed.set()
        ending.result(PATIENCE)
        assert type(error_of(groups[0].barrier)) is ferrule.GroupBroken
        assert data.items[0] == 2 and data.items[-1] == 1
