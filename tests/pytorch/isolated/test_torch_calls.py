"""Collectives and point to point. PyTorch's own suite has the ordinary cases."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import ferrule
from tests.pytorch.ranks import on_ranks, signal_to, total_of, wait_for

Op = dist.ReduceOp


def values_of(rank, dtype=torch.float32, count=6):
    return (torch.arange(count) % 4 + rank).to(dtype)


def stacked(dtype=torch.float32, count=6):
    return torch.stack([values_of(rank, dtype, count) for rank in range(3)])


@on_ranks()
def test_every_operator_and_dtype(rank):
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    integers = torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool
    plain = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    bits = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    for dtype in (*floats, *integers):
        first, second, third = stacked(dtype)
        for op, combine in (plain | (bits if dtype in integers else {})).items():
            dist.all_reduce(tensor := values_of(rank, dtype), op)
            assert_close(tensor, combine(combine(first, second), third))
    for dtype in (*floats, torch.complex64):
        dist.all_reduce(tensor := values_of(rank, dtype), Op.AVG)
        assert_close(tensor, values_of(1, dtype))
    dist.reduce(tensor := values_of(rank, torch.complex64), 0)
    assert rank or torch.equal(tensor, stacked(torch.complex64).sum(0))
    dist.all_reduce(tensor := values_of(rank), Op.PREMUL_SUM(0.5))
    assert_close(tensor, stacked().sum(0) / 2)
    dist.reduce(tensor := values_of(rank), 1, Op.PREMUL_SUM(0.5))
    assert_close(tensor, stacked().sum(0) / 2 if rank == 1 else values_of(rank))
    dist.reduce_scatter_single(out := torch.empty(2), data := values_of(rank), Op.PREMUL_SUM(2.0))
    assert_close((out, data), (2 * stacked().sum(0).view(3, 2)[rank], values_of(rank)))
    dist.broadcast(tensor := values_of(rank, torch.float8_e4m3fn), 2)
    assert_close(tensor.float(), values_of(2))


@on_ranks()
def test_tensors_as_programs_hold_them(rank):
    for async_op in False, True:

        def run(call, *arguments, async_op=async_op):
            if work := call(*arguments, async_op=async_op):
                work.wait()

        whole = values_of(rank, count=12)
        run(dist.all_reduce, whole[::2])
        assert_close(whole[::2], stacked(count=12).sum(0)[::2])
        assert_close(whole[1::2], values_of(rank, count=12)[1::2])
        run(dist.all_reduce, parameter := torch.nn.Parameter(values_of(rank)))
        assert_close(parameter.data, stacked().sum(0))
        run(dist.all_reduce, scalar := torch.tensor(rank))
        assert scalar == 3
        run(dist.all_reduce, torch.empty(0, 3))
        run(dist.all_gather_single, out := torch.empty(6, 3).t(), values_of(rank))
        assert_close(out, stacked())
        run(dist.all_gather_single, out := torch.empty(6), torch.tensor([rank + 0.0]).expand(2))
        assert out.tolist() == [0, 0, 1, 1, 2, 2]
        with torch.inference_mode():
            run(dist.broadcast, tensor := values_of(rank), 1)
        assert_close(tensor, values_of(1))
        out = torch.zeros(3, 6)
        out[rank] = values_of(rank)
        run(dist.all_gather_single, out, out[rank])
        assert_close(out, stacked())
        run(dist.reduce_scatter_single, out[rank], out)
        assert_close(out[rank], 3 * values_of(rank))


@on_ranks(2)
def test_a_tensor_stays_resizable_and_autograd_sees_no_write(rank):
    weight = torch.ones(4, requires_grad=True)
    saved = weight.exp()
    dist.broadcast(saved, 0)
    saved.sum().backward()
    for dtype in torch.float32, torch.bfloat16:
        dist.all_reduce(tensor := torch.ones(4, dtype=dtype))
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        tensor.untyped_storage().resize_(0)
        with pytest.raises(TypeError, match="freed"):
            dist.all_reduce(tensor)


@on_ranks(2)
def test_tensors_without_values_move_nothing(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(4, device="meta"))
        with FakeTensorMode():
            dist.all_gather_single(torch.empty(8), torch.ones(4), async_op=True).wait()
            dist.send(torch.ones(4), 1)
    assert total_of(1) == 2


@on_ranks()
def test_sparse_tensors(rank):
    def dense_of(rank):
        return torch.eye(5, 2).roll(rank, 0) * rank  # so rank 0 has no entries

    dist.all_reduce(tensor := dense_of(rank).to_sparse(1))
    assert tensor.is_sparse
    assert_close(tensor.to_dense(), sum(map(dense_of, range(3))))
    with pytest.raises(ferrule.Mismatch, match="shape"):
        dist.all_reduce(torch.ones(3 + rank).to_sparse())


@on_ranks()
def test_uneven_parts(rank):
    parts = [torch.empty(each) for each in range(3)]
    dist.all_gather(parts, torch.full([rank], rank + 0.0))
    assert [part.tolist() for part in parts] == [[], [1], [2, 2]]
    out = torch.empty(3 * rank, 2)
    dist.all_to_all_single(out, torch.full([3, 2], rank + 0.0), [rank] * 3, [0, 1, 2])
    assert out[:, 0].tolist() == sorted([0, 1, 2] * rank)
    dist.reduce_scatter(out := torch.empty(rank), [torch.ones(each) for each in range(3)])
    assert out.tolist() == [3] * rank
    with pytest.raises(ValueError, match="cannot be split equally among 3"):
        dist.all_to_all_single(torch.empty(4), torch.empty(4))
    with pytest.raises(ValueError, match=r"into \[1, 1, 1\]"):
        dist.all_to_all_single(torch.empty(4), torch.empty(4), [1, 1, 1], [1, 1, 2])
    assert total_of(1) == 3


@on_ranks()
def test_objects(rank):
    dist.all_gather_object(gathered := [None] * 3, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * each} for each in range(3)]
    dist.broadcast_object_list(objects := [rank, {rank}], src=2)
    assert objects == [2, {2}]
    dist.gather_object(rank, gathered if rank == 1 else None, dst=1)
    assert rank != 1 or gathered == [0, 1, 2]
    dist.scatter_object_list(mine := [None], None if rank else ["a", "bb", "ccc"], src=0)
    assert len(mine[0]) == rank + 1
    if rank == 0:
        dist.send_object_list([print], dst=1)
    elif rank == 1:
        assert (dist.recv_object_list(mine, src=0), mine) == (0, [print])


@on_ranks()
def test_functional_collectives(rank):
    world, mine = dist.group.WORLD, values_of(rank)
    assert_close(functional.all_reduce(mine, "sum", world) + 0, stacked().sum(0))
    assert_close(functional.all_gather_single(mine, 0, world) + 0, stacked().flatten())
    scattered = functional.reduce_scatter_single(mine, "avg", 0, world)
    assert_close(scattered + 0, values_of(1).view(3, 2)[rank])
    dist.all_reduce(unwaited := functional.all_reduce(mine, "sum", world))
    assert_close(unwaited + 0, 3 * stacked().sum(0))


@on_ranks(2)
def test_the_short_forms_of_a_groups_methods(rank):
    world, tensor, pair = dist.group.WORLD, torch.tensor([rank + 1]), [torch.tensor([0])] * 2
    world.allreduce(tensor).wait()
    world.allreduce([tensor], op=Op.PRODUCT, timeout=timedelta(seconds=60)).wait()
    assert tensor == 9
    world.broadcast(tensor := torch.tensor([rank]), 1).wait()
    world.reduce(tensor, root=0, op=Op.SUM).wait()
    world.allgather(pair := [each.clone() for each in pair], tensor).wait()
    assert pair == [2, 1]
    world.scatter(tensor, pair[::-1] if rank else [], 1).wait()
    world.gather(pair if rank else [], tensor, 1).wait()
    assert pair == ([1, 2] if rank else [2, 1])
    world.barrier().wait()
    with pytest.raises(TypeError, match="op, timeout"):
        world.allreduce(tensor, root=0)


@on_ranks()
def test_point_to_point(rank):
    after, before, got = (rank + 1) % 3, (rank - 1) % 3, torch.empty(2, 1 << 18)
    ops = [dist.P2POp(dist.isend, values_of(rank, count=1 << 19).view(2, -1), after)]
    for work in dist.batch_isend_irecv([*ops, dist.P2POp(dist.irecv, got, before)]):
        work.wait()
    assert_close(got.flatten(), values_of(before, count=1 << 19))
    for tag in 1, 2:
        dist.send(torch.tensor([tag, tag]), after, tag=tag)
    column = torch.zeros(2, 2, dtype=torch.int64)
    assert dist.recv(column[:, 0], tag=2) == before
    dist.irecv(column[:, 1], before, tag=1).get_future().wait()
    assert column.tolist() == [[2, 1], [2, 1]]


@on_ranks(2)
def test_a_message_of_another_size_is_an_error(rank):
    for tag, count in enumerate([3, 5]):
        if rank == 0:
            dist.send(torch.ones(count), 1, tag=tag)
        else:
            with pytest.raises(RuntimeError, match=f"{4 * count} bytes"):
                dist.recv(torch.empty(4), 0, tag=tag)


@on_ranks(2)
def test_a_receive_that_timed_out_leaves_its_tensor_alone(rank):
    first, second = torch.zeros(2), torch.zeros(2)
    if rank == 1:
        work = dist.irecv(first, 0)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=" timeout "):
                work.wait(timedelta(milliseconds=20))
    dist.barrier()
    if rank == 0:
        dist.send(torch.ones(2), 1)
    else:
        dist.recv(second, 0)
        assert (first.tolist(), second.tolist()) == ([0, 0], [1, 1])


@on_ranks(2)
def test_an_asynchronous_call_returns_before_the_others_come(rank, folder):
    if rank == 1:
        wait_for(folder, "started")
    tensors = [torch.full([1 << power], rank + 1.0) for power in range(0, 21, 4)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    if rank == 0:
        assert not works[0].is_completed()
        with pytest.raises(RuntimeError, match=" timeout "):
            works[0].wait(timedelta(milliseconds=10))
    futures = [work.get_future() for work in works]
    signal_to(folder, "started")
    assert total_of(1) == 2
    for work, future, tensor in zip(works, futures, tensors, strict=True):
        assert work.wait() and future.value()[0] is tensor
        assert work.is_completed() and work.exception() is None and (tensor == 3).all()


@on_ranks(2)
def test_a_callback_may_wait_for_other_futures(rank, folder):
    def start():
        return dist.all_reduce(torch.ones(1), async_op=True).get_future()

    def nest(_):
        return later.wait()[0] + start().then(lambda _: start().wait()[0]).wait()

    if rank == 1:
        wait_for(folder, "started")
    first, later = start(), start()
    nested = first.then(nest)
    signal_to(folder, "started")
    assert nested.wait() == 4


@on_ranks(2)
def test_blocking_calls_hand_nothing_to_another_thread(rank):
    before = threading.enumerate()
    dist.all_reduce(torch.ones(2), async_op=True).wait()
    assert total_of(1) == 2
    assert not set(threading.enumerate()) - set(before)
    ferrule.Group.iallreduce = None
    assert total_of(1) == 2


@on_ranks(4)
def test_subgroups(rank):
    halves = [dist.new_group([0, 2], group_desc="even"), dist.new_group([1, 3], group_desc="odd")]
    mine = halves[rank % 2]
    assert (dist.get_backend(mine), mine.name(), mine.rank()) == ("ferrule", "ferrule", rank // 2)
    assert (mine.group_name, mine.group_desc) == (str(1 + rank % 2), ["even", "odd"][rank % 2])
    assert total_of(rank, mine) == [2, 4][rank % 2]
    assert mine._get_sequence_number_for_group() == 1
    mine.get_group_store().set(f"key{rank}", "value")
    dist.destroy_process_group(mine)
    alone = dist.new_group([rank], use_local_synchronization=True)
    assert (total_of(rank, alone), total_of(rank)) == (rank, 6)
