"""Kills members at random while they compute, shrink and admit, and starts newcomers for them.

    python -m tests.groups.soak --size 7 --kills 200

Each member logs the members of every group that it computes in. No member may fail, no result may
be wrong, and the members of one group must agree on who is in it.
"""

import argparse
import array
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ferrule
from ferrule._protocol.membership import Membership
from tests.faults.kit import eventually
from tests.faults.puppet import ROOT
from tests.groups.members import PATIENCE, free_address

COUNTS = 1, 1, 5000, 300_000


def catch_up(group, step):
    """Survivors can be a call apart, and newcomers know nothing."""
    rows = array.array("q", [0, 0] * group.size)
    group.allgather(array.array("q", [os.getpid(), step]), out=rows)
    return rows[::2].tolist(), max(rows[1::2])


def compute(group, members, step):
    data = array.array("q", [os.getpid() * step]) * COUNTS[step % len(COUNTS)]
    started = group.iallreduce(data)
    if step % 3:
        group.barrier()
    started.wait()
    assert data.count(sum(members) * step) == len(data)


def serve(group, log):
    step, members = 0, None
    while True:
        try:
            if members is None:
                members, step = catch_up(group, step)
                assert members[group.rank] == os.getpid()
                log.write(json.dumps([group._mesh.name, members, str(group.address)]) + "\n")
            compute(group, members, step)
            step += 1
            if step % 5 == 0 and (larger := group.admit()) is not group:
                group, members = larger, None
        except ferrule.GroupBroken:
            group, members = group.shrink(), None


def die_in_next_agreement(*_):
    def start(*arguments, **options):
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + random.expovariate(300))
        return original(*arguments, **options)

    original, Membership.start = Membership.start, start


def be_member(folder, address, rank, size):
    signal.signal(signal.SIGUSR1, die_in_next_agreement)
    with open(Path(folder, str(os.getpid())), "w", buffering=1) as log:
        if int(rank) >= 0:
            serve(ferrule.Group(address, rank=int(rank), size=int(size), timeout=PATIENCE), log)
        serve(ferrule.Group.join(address, timeout=PATIENCE), log)


def entries(folder, pid):
    path = folder / str(pid)
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def run(folder, size, kills, seed):
    rng, alive = random.Random(seed), []

    def start(address, rank=-1):
        program = "import sys, tests.groups.soak as soak; soak.be_member(*sys.argv[1:])"
        command = [sys.executable, "-c", program, *map(str, (folder, address, rank, size))]
        alive.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT)))
        stack.callback(alive[-1].kill)

    def all_are_in():
        assert all(process.poll() is None for process in alive), "a member has failed"
        pids = {process.pid for process in alive}
        return all((log := entries(folder, pid)) and set(log[-1][1]) == pids for pid in pids)

    with contextlib.ExitStack() as stack, free_address() as address:
        for rank in range(size):
            start(address, rank)
        eventually(all_are_in)
        while kills > 0:
            # A majority is always left. The second dies during the shrink or the admit.
            sponsor, first, second = rng.sample(alive, 3)
            during = rng.choice(["shrink", "admit"])
            if during == "shrink":
                second.send_signal(signal.SIGUSR1)
            time.sleep(rng.uniform(0, 0.05))
            alive.remove(first)
            first.kill()
            if during == "admit":
                eventually(all_are_in)
                second.send_signal(signal.SIGUSR1)
            alive.remove(second)
            for _ in range(2):
                start(entries(folder, sponsor.pid)[-1][2])
            assert second.wait(PATIENCE) == -signal.SIGALRM
            kills -= 2
            eventually(all_are_in)
        for process in alive:
            process.send_signal(signal.SIGSTOP)  # so that none reports the end of the others
    groups = {}
    for path in folder.iterdir():
        for name, members, _ in entries(folder, path.name):
            assert groups.setdefault(name, members) == members
    return len(groups)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=7, help="at least 5")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as logs:
        print(run(Path(logs), **vars(parser.parse_args())), "groups, and no fault")
