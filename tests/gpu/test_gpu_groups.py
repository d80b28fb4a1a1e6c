"""Collectives on arrays that are on a device."""

import numpy as np

import ferrule
from tests.gpu.values import noise, same
from tests.groups.members import each, threads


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
