"""Deaths, timeouts and mistakes, and going on with the survivors."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import ferrule.torch
from tests.pytorch.models import gradients, loss_of, make_model, mean_gradients
from tests.pytorch.ranks import die, join, listening, on_ranks, signal_to, total_of, wait_for


def die_when_all_are_ready(rank, folder, victims, size=3):
    signal_to(folder, f"ready{rank}")
    if rank in victims:
        wait_for(folder, *(f"ready{each}" for each in range(size)))
        die()


def check_steps(ddp, steps=3):
    for step in range(steps):
        ddp.zero_grad()
        loss_of(ddp, dist.get_rank(), step).backward()
        expected = mean_gradients(make_model(), range(dist.get_world_size()), step)
        assert_close(gradients(ddp), expected)


@on_ranks(killed=[1])
def test_every_kind_of_wait_names_the_dead(rank, folder):
    if rank != 1:
        work = dist.all_reduce(torch.ones(2), async_op=True)
        future, receive = work.get_future(), dist.irecv(torch.ones(2), 1)
    die_when_all_are_ready(rank, folder, [1])
    for call in work.wait, receive.wait, dist.barrier:
        with pytest.raises(dist.DistBackendError) as caught:
            call()
        assert isinstance(caught.value, ferrule.GroupBroken)
        assert list(caught.value.lost) == [1]
    with pytest.raises(RuntimeError, match=r"GroupBroken.*rank 1\b"):
        future.wait()
    assert isinstance(work.exception(), ferrule.GroupBroken)


@on_ranks(killed=[2])
def test_ddp_raises_when_a_rank_dies(rank, folder):
    ddp = DistributedDataParallel(make_model())
    loss = loss_of(ddp, rank)
    if rank == 2:
        die_when_all_are_ready(rank, folder, [2])
    # The gradients are under way before the death, so the error has to come through a future.
    at_the_end = torch.autograd.Variable._execution_engine.queue_callback
    loss.register_hook(lambda _: at_the_end(lambda: signal_to(folder, f"ready{rank}")))
    with pytest.raises(RuntimeError, match=r"GroupBroken.*rank 2\b"):
        loss.backward()


def time_out_without_rank_2(rank, folder):
    """Rank 0's timeout is the short one, and it starts once rank 1 is in the call."""
    if rank == 0:
        wait_for(folder, "entered", "idle")
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    work = dist.all_reduce(torch.ones(2), async_op=True)
    signal_to(folder, "entered")
    with pytest.raises(RuntimeError, match=" timeout ") as caught:
        work.wait()
    dist.group.WORLD.set_timeout(timedelta(seconds=60))
    return caught.value


@on_ranks(killed=[2])
def test_a_timeout_names_the_late_and_they_can_be_left_out(rank, folder):
    if rank == 2:
        signal_to(folder, "idle")
        wait_for(folder, "done0", "done1")
        die()
    error = time_out_without_rank_2(rank, folder)
    assert (error.late, error.lost) == ((2,), ())
    assert ferrule.torch.shrink(exclude=error.late) == [0, 1]
    assert total_of(1) == 2
    signal_to(folder, f"done{rank}")


@on_ranks()
def test_a_monitored_barrier_names_the_late(rank, folder):
    world = dist.group.WORLD
    world.monitored_barrier(timedelta(seconds=60))
    signal_to(folder, f"ready{rank}")
    if rank == 2:
        wait_for(folder, "failed0", "failed1")
        return
    wait_for(folder, "ready0", "ready1", "ready2")
    with pytest.raises(RuntimeError, match="Ranks 2 failed to pass monitoredBarrier"):
        world.monitored_barrier(timedelta(seconds=3), wait_all_ranks=True)
    signal_to(folder, f"failed{rank}")


@on_ranks(2)
def test_ranks_that_differ_get_an_error_and_no_sum(rank):
    with pytest.raises(RuntimeError, match=r"(?s)int32.*float32|float32.*int32") as caught:
        dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))
    assert isinstance(caught.value, ferrule.Mismatch)


@on_ranks()
def test_a_rank_that_aborts_is_the_one_named(rank, folder):
    signal_to(folder, f"ready{rank}")
    if rank == 1:
        wait_for(folder, "ready0", "ready2")
        dist.distributed_c10d._abort_process_group()
        return
    with pytest.raises(ferrule.GroupBroken) as caught:
        dist.barrier()
    assert list(caught.value.lost) == [1]


@on_ranks(4, killed=[3])
def test_survivors_that_leave_are_not_blamed(rank, folder):
    die_when_all_are_ready(rank, folder, [3], size=4)
    if rank:
        wait_for(folder, f"left{rank - 1}")
    with pytest.raises(ferrule.GroupBroken) as caught:
        dist.barrier()
    assert list(caught.value.lost) == [3]
    dist.distributed_c10d._abort_process_group()
    signal_to(folder, f"left{rank}")


@pytest.mark.parametrize(
    "options",
    [{}, {"find_unused_parameters": True}, {"static_graph": True, "gradient_as_bucket_view": True}],
    ids=["plain", "unused", "static"],
)
@on_ranks(killed=[1])
def test_after_a_shrink_ddp_divides_by_the_new_size(rank, folder, options):
    ddp = DistributedDataParallel(make_model(), bucket_cap_mb=1e-4, **options)
    check_steps(ddp)
    die_when_all_are_ready(rank, folder, [1])
    with pytest.raises(RuntimeError) as caught:
        loss_of(ddp, rank).backward()
    assert "GroupBroken" in repr(caught.value)  # whether or not it came through a future
    assert ferrule.torch.shrink(ddp) == [0, 2]
    assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
    check_steps(ddp)


@on_ranks(killed=[2])
def test_survivors_of_whom_only_one_has_reordered_its_buckets_agree_again(rank, folder):
    ddp = DistributedDataParallel(make_model())
    check_steps(ddp, 1)
    if rank == 0:
        # As if the death had come when only this rank was through with that broadcast.
        ddp.reducer._update_process_group(dist.new_group([0], use_local_synchronization=True))
        assert ddp.reducer._rebuild_buckets()
    die_when_all_are_ready(rank, folder, [2])
    with pytest.raises(ferrule.GroupBroken):
        dist.barrier()
    ferrule.torch.shrink(ddp)
    check_steps(ddp)


@on_ranks(4, killed=[0, 1], init=False)
def test_subgroups_can_be_made_after_the_stores_host_has_died_twice(rank, folder):
    join(rank, 4, "tcp://127.0.0.1:29500")
    for victim, survivors in (0, [1, 2, 3]), (1, [1, 2]):
        subgroup = dist.new_group()
        assert total_of(1, subgroup) == 4 - victim
        signal_to(folder, f"ready{victim}{rank}")
        if rank == victim:
            wait_for(folder, *(f"ready{victim}{each}" for each in range(victim, 4)))
            die()
        with pytest.raises(ferrule.GroupBroken):
            dist.barrier()
        assert ferrule.torch.shrink() == survivors
        assert listening() == {"127.0.0.1"}
        with pytest.raises(ferrule.Error):
            subgroup.barrier().wait()
    assert total_of(rank, dist.new_group()) == 5


@on_ranks(4, killed=[0, 1])
def test_a_death_during_a_shrink_is_part_of_it(rank, folder):
    ddp = DistributedDataParallel(make_model())
    die_when_all_are_ready(rank, folder, [0], size=4)
    with pytest.raises(ferrule.GroupBroken):
        dist.barrier()
    if rank == 1:
        ddp._update_process_group = lambda _: die()
    assert ferrule.torch.shrink(ddp) == [2, 3]
    check_steps(ddp)


@on_ranks(killed=[1, 2])
def test_a_minority_goes_on_only_if_told_to(rank, folder):
    ddp = DistributedDataParallel(make_model())
    die_when_all_are_ready(rank, folder, [1, 2])
    with pytest.raises(ferrule.GroupBroken):
        dist.barrier()
    with pytest.raises(TypeError, match="not Sequential"):
        ferrule.torch.shrink(ddp.module)
    with pytest.raises(RuntimeError, match="min_size"):
        ferrule.torch.shrink(ddp)
    assert dist.get_world_size() == 3
    assert ferrule.torch.shrink(torch.compile(ddp, backend="eager"), min_size=1) == [0]
    check_steps(ddp)
