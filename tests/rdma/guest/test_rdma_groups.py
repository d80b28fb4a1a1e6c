"""A group whose connections are RDMA, whichever way they are opened."""

import array

import pytest

import ferrule
from tests.groups.members import each, errors, free_address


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
