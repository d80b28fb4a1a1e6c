"""DDP trains on three processes. Rank 0 is killed, and the other two go on without a restart.

    python examples/surviving_ddp.py

Their weights are then compared with those that one process gets from the same batches.
"""

import multiprocessing
import os
import signal
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ferrule.torch

RANKS, STEPS, FATAL_STEP = 3, 12, 5


def make_model():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def loss_of(model, step, rank):
    inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(step * RANKS + rank))
    return (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()


def catch_up(model, optimizer, sizes):
    """A survivor may have finished the step that failed on another, so all follow the foremost."""
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, len(sizes))
    state = [model.state_dict(), optimizer.state_dict(), sizes]
    dist.broadcast_object_list(state, src=steps.index(max(steps)))
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return state[2]


def train(rank, folder):
    dist.init_process_group("ferrule", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model, optimizer = make_model()
    ddp = DistributedDataParallel(model)
    sizes, has_shrunk = [], False  # `sizes` has the number of ranks in each step so far
    while len(sizes) < STEPS:
        try:
            if has_shrunk:
                sizes, has_shrunk = catch_up(model, optimizer, sizes), False
                continue
            optimizer.zero_grad()
            loss = loss_of(ddp, len(sizes), dist.get_rank())
            if rank == 0 and len(sizes) == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
        except RuntimeError as error:
            if "GroupBroken" not in repr(error):
                raise
            survivors, has_shrunk = ferrule.torch.shrink(ddp), True
            if dist.get_rank() == 0:
                print(f"ranks {survivors} go on", flush=True)
        else:
            optimizer.step()
            sizes.append(dist.get_world_size())
    torch.save((model.state_dict(), sizes), f"{folder}/result{rank}")
    dist.destroy_process_group()


def reference(sizes):
    model, optimizer = make_model()
    for step, size in enumerate(sizes):
        optimizer.zero_grad()
        (sum(loss_of(model, step, rank) for rank in range(size)) / size).backward()
        optimizer.step()
    return model.state_dict()


def main():
    # Not torchrun or torch.multiprocessing.spawn: those end the survivors when one process dies.
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        processes = [spawn.Process(target=train, args=(rank, folder)) for rank in range(RANKS)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        for rank in range(1, RANKS):
            weights, sizes = torch.load(f"{folder}/result{rank}")
            torch.testing.assert_close(weights, reference(sizes))
            print(f"rank {rank} has the reference weights after {len(sizes)} steps")


if __name__ == "__main__":
    main()
