"""What each collective computes, on every path that its size or its memory can take."""

import array
import contextlib
import functools
import random
import weakref

import ml_dtypes
import numpy as np
import pytest

import ferrule
from tests.faults.kit import TRANSPORTS, background, eventually
from tests.groups.members import PATIENCE, each, threads

# Carried by the roll call, in one slice, and in more slices than there are slots.
COUNTS = 0, 1, 1001, 70_001, 2_200_003
SHAPES = [(size, transport) for size in (2, 3) for transport in TRANSPORTS] + [(1, TRANSPORTS[0])]


@pytest.fixture(scope="module", params=SHAPES, ids=str)
def groups(request):
    with threads(request.param[0], transports=[request.param[1]]) as members:
        yield members


@pytest.fixture(scope="module")
def trio():
    with threads(3) as members:
        yield members


@functools.cache
def noise(seed):
    return np.random.default_rng(seed).standard_normal(max(COUNTS), "f4")


def values(rank, count):
    return noise(rank)[:count].copy()


def total(size, count):
    return functools.reduce(np.add, (values(rank, count) for rank in range(size)))


def strided(values):
    view = np.zeros(2 * len(values), values.dtype)[::-2]
    view[:] = values
    return view


def unaligned(values):
    view = np.zeros(values.nbytes + 1, "u1")[1:].view(values.dtype)
    view[:] = values
    return view


def same(one, other):
    return one.dtype == other.dtype and one.tobytes() == other.tobytes()


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("layout", [np.copy, strided, unaligned])
def test_reductions_add_in_the_order_of_ranks_whatever_the_length(groups, count, layout):
    expected, root = total(len(groups), count), len(groups) - 1

    def member(group):
        own = values(group.rank, count)
        data, out = layout(own), layout(np.zeros_like(own))
        group.allreduce(data, out=out)
        assert same(out, expected) and same(data, own)
        group.reduce(data, root=root)
        assert same(data, expected if group.rank == root else own)
        data = layout(own)
        group.allreduce(data)
        assert same(data, expected)

    each(groups, member)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("layout", [np.copy, strided])
def test_broadcast(groups, count, layout):
    def member(group):
        for root in {0, group.size - 1}:
            data = layout(values(group.rank, count))
            assert group.broadcast(data, root=root) is data
            assert same(data, values(root, count))

    each(groups, member)


@pytest.mark.parametrize("count", [0, 5, 200_001])
def test_rows_of_one_array(groups, count):
    size = len(groups)
    matrices = np.stack([values(rank, size * count).reshape(size, count) for rank in range(size)])

    def member(group):
        rank, root = group.rank, size // 2
        own, rows, row = matrices[rank], np.zeros((count, size), "f4").T, np.zeros(count, "f4")
        group.allgather(own[0], out=rows)
        assert same(rows, matrices[:, 0])
        group.alltoall(own, out=rows)
        assert same(rows, matrices[:, rank])
        group.gather(own[-1], out=rows if rank == root else None, root=root)
        assert same(rows, matrices[:, -1 if rank == root else rank])
        group.scatter(own if rank == root else None, out=row, root=root)
        assert same(row, matrices[root, rank])
        group.reduce_scatter(own, out=row)
        assert same(row, functools.reduce(np.add, matrices[:, rank]))

    each(groups, member)


@pytest.mark.parametrize("unit", [3, 150_001])
def test_lists_of_rows_whose_sizes_differ(groups, unit):
    ranks = range(len(groups))

    def member(group):
        rank, row = group.rank, np.zeros(group.rank * unit, "f4")
        rows = [np.zeros(other * unit, "f4") for other in ranks]
        group.allgather(values(rank, rank * unit), out=rows)
        assert all(same(rows[other], values(other, other * unit)) for other in ranks)
        group.scatter([-each for each in rows], out=row)
        assert same(row, -values(rank, rank * unit))
        group.gather(row, out=rows)
        assert rank or all(same(rows[other], -values(other, other * unit)) for other in ranks)
        group.reduce_scatter([values(rank, other * unit) for other in ranks], out=row)
        assert same(row, total(group.size, rank * unit))
        rows = [np.zeros((2 * other + rank) * unit, "f4") for other in ranks]
        group.alltoall([values(rank, (2 * rank + other) * unit) for other in ranks], out=rows)
        assert all(same(rows[other], values(other, len(rows[other]))) for other in ranks)

    each(groups, member)


@pytest.mark.parametrize("count", [4, 300_000])
def test_data_and_out_may_share_memory(trio, count):
    matrices = np.stack([values(rank, 3 * count).reshape(3, count) for rank in range(3)])

    def member(group):
        rank = group.rank
        group.allgather((rows := matrices[rank].copy())[rank], out=rows)
        assert same(rows, matrices[range(3), range(3)])
        group.alltoall(rows := matrices[rank].copy(), out=rows)
        assert same(rows, matrices[:, rank])
        for target in rank, 0:
            group.reduce_scatter(rows := matrices[rank].copy(), out=rows[target])
            assert same(rows[target], total(3, 3 * count).reshape(3, count)[rank])
        group.allreduce((flat := values(rank, count + 1))[:-1], out=flat[1:])
        assert same(flat[1:], total(3, count))

    each(trio, member)


FUNCTIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def reduced(groups, operands, op):
    def member(group):
        group.allreduce(operands[group.rank], op=op, out=(out := np.empty_like(operands[0])))
        return out

    first, *others = each(groups, member)
    assert all(same(first, other) for other in others)
    return first


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_every_operator_on_integers(trio, dtype):
    bits = np.random.default_rng(1).integers(0, 256, (3, 8 * 1237), "u1")
    operands = bits > 127 if dtype == "?" else bits.view(dtype)
    for op, function in FUNCTIONS.items():
        assert same(reduced(trio, operands, op), functools.reduce(function, operands)), op


def test_a_half_gets_the_same_bits_from_the_processor_as_from_software(trio):
    """Fewer than eight items are always converted in software."""
    odd = [0x7C01, 0xFDFF, 0x7E55, 0xFFFF, 0x8001, 0x03FF, 0x7BFF]
    operands = np.array([odd, [0x3800] * 7, [0x3E00] * 7], "u2").view("f2")
    for op in "sum", "prod", "min", "max", "mean":
        few, many = reduced(trio, operands, op), reduced(trio, np.tile(operands, 8), op)
        assert many.tobytes() == few.tobytes() * 8, op


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4", "f8"])
def test_every_operator_on_floats_of_which_the_short_ones_are_rounded_once(trio, dtype):
    rng, short = np.random.default_rng(2), np.dtype(dtype).itemsize == 2
    if short:  # every bit pattern, beside any other and beside its neighbours
        every = np.arange(1 << 16, dtype="u2")
        rows = [np.r_[rng.permutation(every), every + rank] for rank in range(3)]
        operands = np.stack(rows).view(dtype)
    else:
        operands = rng.choice([*rng.standard_normal(20), np.nan, np.inf], (3, 5001)).astype(dtype)
    with np.errstate(all="ignore"):
        wide = operands.astype("f4") if short else operands
        for op in "sum", "prod", "min", "max", "mean":
            expected = functools.reduce(FUNCTIONS.get(op, np.add), wide) / (
                3 if op == "mean" else 1
            )
            found = reduced(trio, operands, op).astype("f8")
            np.testing.assert_array_equal(found, expected.astype(dtype).astype("f8"), op)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_numbers(trio, dtype):
    parts = 3 * np.random.default_rng(3).integers(-9, 9, (2, 3, 1001))
    operands = (parts[0] + 1j * parts[1]).astype(dtype)
    for op in "sum", "prod", "mean":
        np.testing.assert_allclose(reduced(trio, operands, op), getattr(operands, op)(0), 1e-6)


def test_a_tensor_an_array_and_a_buffer_of_one_dtype_match(trio):
    import torch

    parameter = torch.nn.Parameter(torch.ones(3, 2).T)
    own = [parameter, np.ones(6, "f4"), array.array("f", [1] * 6)]
    version = parameter._version
    each(trio, lambda group: group.allreduce(own[group.rank]))
    assert parameter.flatten().tolist() == own[1].tolist() == own[2].tolist() == [3] * 6
    assert parameter._version > version
    own = [torch.ones(2, dtype=torch.bfloat16), *np.ones((2, 2), ml_dtypes.bfloat16)]
    each(trio, lambda group: group.allreduce(own[group.rank]))
    assert own[0].tolist() == own[1].tolist() == [3, 3]


def test_bad_arguments_raise_here_and_leave_the_group_whole(trio):
    group, ones = trio[0], np.ones(6)
    for kind, text, call in [
        (ValueError, "op is one of sum", lambda: group.allreduce(ones, op="add")),
        (TypeError, "float64 has no xor", lambda: group.allreduce(ones, op="xor")),
        (TypeError, "int64 has no mean", lambda: group.allreduce(np.arange(3), op="mean")),
        (TypeError, "byte order", lambda: group.allreduce(ones.astype(">f4"))),
        (TypeError, "writable", lambda: group.allreduce(b"abc")),
        (TypeError, "not list", lambda: group.allreduce([1.0])),
        (TypeError, "float64 and float32", lambda: group.allreduce(ones, out=ones.astype("f4"))),
        (ValueError, "6 items .* room for 5", lambda: group.allreduce(ones, out=np.ones(5))),
        (ValueError, "each of 3 ranks", lambda: group.allgather(ones, out=np.ones(19))),
        (ValueError, "2 rows", lambda: group.allgather(ones, out=[ones, ones])),
        (TypeError, "needs `out`", lambda: group.gather(ones)),
        (ValueError, "root must be from 0 to 2", lambda: group.broadcast(ones, root=3)),
        (ValueError, "timeout", lambda: group.barrier(timeout=-1)),
        (TypeError, "set", lambda: group.broadcast({"a": set()})),
        (ValueError, "this member", lambda: group.send(ones, 0)),
        (ValueError, "rank must be", lambda: group.send(ones, -1)),
        (ValueError, "share", lambda: group.allreduce(np.ndarray(6, "f8", ones, strides=[0]))),
    ]:
        with pytest.raises(kind, match=text):
            call()
    each(trio, lambda group: group.barrier())


def test_every_call_and_its_twin_on_both_fronts(front):
    def member(group):
        rank, one = group.rank, np.array([group.rank + 1])
        for prefix in "", "i":
            rows, outs = np.array([10, 20]) + rank, np.zeros((8, 2), int)
            outs[0] = rank + 7
            started = [
                getattr(group, prefix + name)(*arguments, **options)
                for name, arguments, options in [
                    ("barrier", [], {}),
                    ("broadcast", [outs[0]], {"root": 1}),
                    ("allreduce", [rows], {"out": outs[1], "op": "max"}),
                    ("reduce", [rows], {"out": outs[2], "root": 1}),
                    ("reduce_scatter", [rows], {"out": outs[3, :1]}),
                    ("allgather", [one], {"out": outs[4]}),
                    ("gather", [one], {"out": outs[5], "root": 1}),
                    ("scatter", [rows], {"out": outs[6, :1], "root": 1}),
                    ("alltoall", [rows], {"out": outs[7]}),
                    ("broadcast", [[rank]], {"root": 1}),
                    ("send", [one, 1 - rank], {"tag": 5}),
                    ("recv_into", [outs[6, 1:], 1 - rank], {"tag": 5}),
                ]
            ]
            results = [each.wait() for each in reversed(started)][::-1] if prefix else started
            assert results[-3:] == [[1], None, 8]
            assert outs.tolist() == [
                [8, 8],
                [11, 21],
                [21 * rank, 41 * rank],
                [21 + 20 * rank, 0],
                [1, 2],
                [rank, 2 * rank],
                [11 + 10 * rank, 2 - rank],
                [10 + 10 * rank, 11 + 10 * rank],
            ]
        group.close()

    with threads(2, front) as groups:
        each(groups, member)


def test_started_calls_end_in_order_with_nobody_waiting(trio):
    data = [[values(rank, count) for count in (900_000, 3) * 4] for rank in range(3)]
    started = [[group.iallreduce(each) for each in data[group.rank]] for group in trio]
    with ferrule.Selector() as selector:
        selector.register(started[0][-1])
        assert selector.select(timeout=PATIENCE) == [started[0][-1]]
    assert all(operation.done() for operation in started[0])
    assert ferrule.wait(started[1][-1:], timeout=PATIENCE)
    each(trio, lambda group: group.barrier())
    assert all(same(found, total(3, len(found))) for own in data for found in own)


def test_a_wait_that_times_out_leaves_the_call_running(trio):
    first = trio[0].ibarrier()
    with pytest.raises(TimeoutError, match="carries on"):
        first.wait(timeout=0.01)
    each(trio[1:], lambda group: group.barrier())
    first.wait(timeout=PATIENCE)


def test_a_dropped_call_goes_on_and_then_lets_go_of_its_buffer(trio):
    data = np.ones(3)
    trio[0].iallreduce(data)
    held = weakref.ref(data)
    del data
    assert held() is not None
    each(trio[1:], lambda group: group.allreduce(np.ones(3)))
    eventually(lambda: held() is None)


def test_a_tree_lands_in_place_or_in_new_memory(trio):
    import torch

    def state(rank):
        weight = torch.full((300, 200), float(rank))
        return {"step": rank, "tied": (weight, weight), "more": [np.full(5, rank)[::2], str(rank)]}

    given = [state(0), state(1), None]
    weight = given[0]["tied"][0]
    trees = each(trio, lambda group: group.broadcast(given[group.rank], root=1))
    assert trees[0] is given[0] and trees[0]["tied"][0] is weight
    for tree in trees:
        assert (
            tree["step"] == 1 and tree["more"][0].tolist() == [1, 1, 1] and tree["more"][1] == "1"
        )
        assert all(leaf.eq(1).all() for leaf in tree["tied"])


def test_a_blocking_call_may_follow_a_tree_that_was_only_started():
    def member(group):
        started = group.ibroadcast({"rank": group.rank})
        group.barrier()
        return started.wait()

    with threads(2) as groups:
        assert each(groups, member) == [{"rank": 0}] * 2
        assert groups[1].ibroadcast(None).cancel()


def test_a_receive_may_be_strided_time_out_or_be_cancelled(trio):
    target = np.zeros(6)[::2]
    with pytest.raises(TimeoutError):
        trio[0].recv_into(target, 1, timeout=0.01)
    assert trio[0].irecv_into(target, 1).cancel()
    trio[1].send(np.arange(3.0), 0)
    assert trio[0].recv_into(target, 1) == 24 and target.tolist() == [0, 1, 2]


def test_receives_from_any_rank_each_get_one_message(trio):
    buffers = [bytearray(8) for _ in range(4)]
    assert trio[0].irecv_into(buffers[0], ferrule.ANY, tag=3).cancel()
    started = [trio[0].irecv_into(buffer, ferrule.ANY, tag=3) for buffer in buffers[:3]]
    for rank in 2, 1, 2, 1:
        trio[rank].send(bytes([rank] * rank), 0, tag=3)
    found = [operation.wait(timeout=PATIENCE) for operation in started]
    found.append(trio[0].recv_into(buffers[3], ferrule.ANY, tag=3))
    assert sorted(found) == [(1, 1), (1, 1), (2, 2), (2, 2)]
    assert [buffer[0] for buffer in buffers] == [rank for rank, _ in found]


@pytest.mark.parametrize("options", [{"max_buffered": 0}, {"secret": "s", "transports": ["tcp"]}])
def test_options_reach_the_connections(options):
    with threads(3, **options) as groups:
        for count in 3, 600_000:
            assert same(
                reduced(groups, [values(r, count) for r in range(3)], "sum"), total(3, count)
            )
        channels = groups[1]._mesh.channels.values()
        assert all(channel.opened.encrypted == ("secret" in options) for channel in channels)


def test_any_thread_may_take_over_the_driving_at_any_moment(trio):
    def member(group):
        order, own = random.Random(0), random.Random(group.rank)
        started, waiters = [], []
        for number in range(300):
            data = np.full(order.choice([1, 1, 1, 20_000, 150_000]), number, "i4")
            started.append((data, group.iallreduce(data) if own.random() < 0.7 else None))
            if started[-1][1] is None:
                group.allreduce(data)
            elif own.random() < 0.3:
                waiters.append(background(started[-1][1].wait))
            if (operation := own.choice(started[-3:])[1]) is not None:
                with contextlib.suppress(TimeoutError):
                    operation.wait(timeout=own.choice([0, 1e-4, 1e-3]))
        group.barrier()
        assert not any(waiter.result(PATIENCE) for waiter in waiters)
        assert all((data == 3 * number).all() for number, (data, _) in enumerate(started))

    each(trio, member)
