"""A group whose connections are RDMA, whichever way they are opened."""

import array
import time

import pytest

import ferrule
from tests.faults.kit import error_of
from tests.groups.members import each, errors, free_address, threads


def add_up(group, count):
    group.allreduce(data := array.array("i", [group.rank + 1]) * count)
    assert data.count(data[0]) == count
    return data[0]


@pytest.mark.parametrize("scheme", ["", "rdma://"])
def test_a_group_computes_breaks_and_shrinks(scheme):
    def form(rank):
        return ferrule.Group(scheme + address, rank=rank, size=3, transports=["rdma"], timeout=60)

    with free_address() as address:
        groups = each(range(3), form)
    assert all(" over rdma, open" in repr(group) for group in groups)
    for count in 1, 100_001:
        assert each(groups, lambda group, count=count: add_up(group, count)) == [6] * 3
    groups.pop(0).abort()
    assert [error.lost for error in errors(groups, ferrule.Group.barrier)] == [(0,), (0,)]
    groups = each(groups, ferrule.Group.shrink)
    assert each(groups, lambda group: add_up(group, 5)) == [3, 3]
    each(groups, ferrule.Group.close)


def test_a_cancelled_call_never_touches_its_buffer_again():
    with threads(2, transports=["rdma"]) as groups:
        data = [bytearray(b"\1") * (6 << 20) for _ in groups]
        # The last cannot succeed, since rank 1 never makes it.
        started = [[g.iallreduce(data[g.rank]) for _ in range(4 - g.rank)] for g in groups]
        started[0][0].wait()
        assert data[0][0] >= 2 and started[0][-1].cancel()
        for own, calls in zip(data, started, strict=True):
            assert type(error_of(calls[-1].wait)) is not ferrule.Mismatch
            own[:] = bytes(len(own))
        time.sleep(0.2)
        assert not any(own.strip(b"\0") for own in data)
