"""PyTorch's kinds of parallelism reach what one process computes alone."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.pytorch.models import (
    batch_of,
    gradients,
    loss_of,
    make_model,
    mean_gradients,
    sgd,
    train,
    trained_alone,
)
from tests.pytorch.ranks import on_ranks


def whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


@on_ranks()
def test_ddp(rank):
    for options in (
        {},
        {"find_unused_parameters": True},
        {"static_graph": True},
        {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4},
    ):
        model = make_model()
        if rank:
            nn.init.zeros_(model[0].weight)  # which rank 0's must replace
        train(DistributedDataParallel(model, **options), sgd(model), [rank])
        assert_close(model.state_dict(), trained_alone())


@on_ranks()
def test_ddp_with_hooks(rank):
    ddp = DistributedDataParallel(make_model())
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    loss_of(ddp, rank).backward()
    assert_close(gradients(ddp), mean_gradients(make_model(), range(3)), atol=1e-3, rtol=1e-2)

    # At full rank it loses nothing. Its callbacks wait for further collectives.
    state = powerSGD_hook.PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0)
    ddp = DistributedDataParallel(make_model())
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(4):
        ddp.zero_grad()
        loss_of(ddp, rank, step).backward()
    assert_close(gradients(ddp), mean_gradients(make_model(), range(3), 3), atol=1e-3, rtol=1e-2)


@on_ranks()
def test_ddp_with_uneven_inputs(rank):
    model = make_model()
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    with ddp.join(divide_by_initial_world_size=False):
        train(ddp, torch.optim.SGD(model.parameters(), lr=0.1), [rank], steps=rank + 1)
    alone = make_model()
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.1)
    for step in range(3):
        means = mean_gradients(alone, range(step, 3), step)
        for parameter, mean in zip(alone.parameters(), means, strict=True):
            parameter.grad = mean
        optimizer.step()
    assert_close(model.state_dict(), alone.state_dict())


@on_ranks()
def test_ddp_with_sparse_gradients(rank):
    ddp = DistributedDataParallel(nn.Embedding(5, 2, sparse=True))
    ddp(torch.tensor([rank, 4, 4])).sum().backward()
    gradient = ddp.module.weight.grad
    assert gradient.is_sparse
    assert_close(gradient.to_dense()[:, 0], torch.tensor([1 / 3, 1 / 3, 1 / 3, 0, 2]))


@on_ranks(2)
def test_compiled_ddp(rank):
    model = make_model()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo does not know how to trace")
        train(torch.compile(DistributedDataParallel(model), backend="eager"), sgd(model), [rank])
    assert_close(model.state_dict(), trained_alone(2))


@on_ranks()
def test_zero(rank):
    model = make_model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    train(DistributedDataParallel(model), optimizer, [rank])
    assert_close(model.state_dict(), trained_alone())


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["sharded", "hybrid"])
@on_ranks(4)
def test_fsdp2(rank, shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    model = make_model()
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    train(model, sgd(model), [rank])
    assert_close(whole(model), trained_alone(4))


@on_ranks(4)
def test_dtensor_on_a_mesh_of_two_dimensions(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    assert dist.get_process_group_ranks(mesh.get_group("data")) == [rank % 2, rank % 2 + 2]
    matrix = torch.arange(35.0).view(5, 7)
    sharded = distribute_tensor(matrix * (rank == 0), mesh, [Shard(0), Shard(1)])
    assert_close((sharded @ sharded.t()).full_tensor(), matrix @ matrix.t())
    assert_close(sharded.redistribute(mesh, [Replicate(), Shard(0)]).full_tensor(), matrix)
    partial = DTensor.from_local(matrix, mesh["model"], [Partial()])
    assert_close(partial.redistribute(placements=[Shard(0)]).full_tensor(), 2 * matrix)


@on_ranks(2)
def test_tensor_parallelism(rank):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model(), init_device_mesh("cpu", (2,)), plan)
    train(model, sgd(model), range(3))
    assert_close(whole(model), trained_alone())


@on_ranks(2)
def test_pipeline_parallelism(rank):
    model = make_model()
    part = model[2:] if rank else model[:2]
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    if rank == 0:
        schedule.step(batch_of(0))
    else:
        schedule.step(target=torch.zeros(4, 6))
    expected = mean_gradients(make_model(), [0])
    assert_close(gradients(part), expected[2:] if rank else expected[:2])


@on_ranks()
def test_checkpoints(rank, folder):
    mesh, matrix = init_device_mesh("cpu", (3,)), torch.arange(30.0).view(5, 6)
    state = {"matrix": distribute_tensor(matrix, mesh, [Shard(0)])}
    checkpoint.save(state, checkpoint_id=f"{folder}/now")
    checkpoint.async_save(state, checkpoint_id=f"{folder}/later").result()
    for name in "now", "later":
        loaded = {"matrix": distribute_tensor(torch.zeros(5, 6), mesh, [Shard(1)])}
        checkpoint.load(loaded, checkpoint_id=f"{folder}/{name}")
        assert_close(loaded["matrix"].full_tensor(), matrix)
