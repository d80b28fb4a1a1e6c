"""Whole programs, each in a new interpreter."""

import os
import subprocess
import sys

from tests.docs.pages import ROOT, blocks

EXITING = """
import sys, threading, torch, torch.distributed as dist, ferrule.torch

def compute(_):
    inside.set()
    for _ in range(200):
        torch.ones(200, 200) @ torch.ones(200, 200)
    print("the callback has finished")

rank, inside = int(sys.argv[1]), threading.Event()
dist.init_process_group("ferrule", sys.argv[2], rank=rank, world_size=2)
if rank == 0:
    never = dist.irecv(torch.ones(1), 1, tag=1).get_future()
    future = dist.irecv(torch.ones(1), 1).get_future().then(compute)
    dist.barrier()
    inside.wait()
else:
    dist.barrier()
    dist.send(torch.ones(1), 0)
    try:
        dist.recv(torch.ones(1), 0)
    except RuntimeError:
        print("rank 0 has left")
"""


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, *arguments], env=environment, **pipes)


def ending_of(process):
    return (*process.communicate(), process.returncode)


def test_the_example_survives_a_death_and_reaches_the_reference():
    lines = [f"rank {rank} has the reference weights after 12 steps\n" for rank in (1, 2)]
    output = "".join(["ranks [1, 2] go on\n", *lines])
    assert ending_of(start(ROOT / "examples/surviving_ddp.py")) == (output, "", 0)


def test_the_program_in_the_manual_runs_under_torchrun(tmp_path):
    (program := tmp_path / "train.py").write_text(blocks(ROOT / "docs/pytorch.md", "python")[0])
    (command, *_) = blocks(ROOT / "docs/pytorch.md", "sh")
    launcher, *options, name = command.split()
    assert (launcher, name) == ("torchrun", program.name)
    output, errors, status = ending_of(start("-m", "torch.distributed.run", *options, program))
    assert status == 0, errors
    assert output == "2 ranks have trained over ferrule\n"


def test_exit_waits_for_a_callback_but_not_for_a_message(tmp_path):
    ranks = [start("-c", EXITING, rank, f"file://{tmp_path}/store") for rank in "01"]
    assert ending_of(ranks[0]) == ("the callback has finished\n", "", 0)
    assert ending_of(ranks[1]) == ("rank 0 has left\n", "", 0)
