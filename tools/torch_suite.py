"""Runs the CPU part of PyTorch's own distributed suite, from the installed wheel, on a back end.

Each test gets freshly forked ranks, which meet through a file. The suite decides what to skip by
the back end's name, so a name that it does not know gets every test that Gloo or MPI would get.
The exit status is 1 if a test failed. It needs torch, numpy and expecttest.
"""

import argparse
import collections
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import traceback
import types
import unittest
from datetime import timedelta
from pathlib import Path

SUITE = "torch.testing._internal.distributed.distributed_test"
# PyTorch 2.13 says this to every other back end, without asking it.
REFUSAL = "monitored_barrier is only implemented for GLOO"
# What every rank would otherwise import for itself.
PRELOADED = [
    *("torch", "torch._dynamo", "torch._inductor.config", "ferrule.torch"),
    *("ferrule._connect.groups.forming", "ferrule._connect.client", "ferrule._transports.shm"),
]
FORK = multiprocessing.get_context("fork")


def load(backend, like, ranks):
    """Imports the suite as it is for the back end `like`, and points it at `backend`."""
    from torch.testing._internal import common_distributed

    for feature in "ddp", "subgroup", "plugin":
        common_distributed.DistTestCases.backend_feature[feature].add(backend)
    if ranks >= 3:  # The tests of subgroups ask for 8 ranks, and use ranks 1 and 2.
        common_distributed.skip_if_small_worldsize = lambda test: test
    # These would skip only once the ranks had met.
    common_distributed.skip_if_no_gpu = no_gpu = unittest.skip("needs a GPU")
    common_distributed.skip_if_lt_x_gpu = lambda _, allow_cpu=False: (
        (lambda test: test) if allow_cpu else no_gpu
    )
    os.environ["BACKEND"] = like
    sys.modules.pop(SUITE, None)
    suite = importlib.import_module(SUITE)
    os.environ["BACKEND"] = backend

    class Name(str):
        """Some tests branch on the name, and have no branch for a stranger."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return other in (backend, like)

        def __ne__(self, other):
            return not self == other

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        module = suite

    suite.BACKEND = Name(backend)
    # Its barrier looks at files ten times a second, which would be most of the run's time.
    sync = suite.Barrier.sync.__func__
    hasty = types.SimpleNamespace(time=time.time, sleep=lambda _: time.sleep(0.005))
    names = vars(suite) | {"time": hasty}
    suite.Barrier.sync = classmethod(
        types.FunctionType(sync.__code__, names, argdefs=sync.__defaults__)
    )
    return Tests


def why_skipped(tests, name):
    method = getattr(tests, name)
    return getattr(method, "__unittest_skip__", "") and (method.__unittest_skip_why__ or "skipped")


def plan(options):
    """Each test's name, and a class in which it is not skipped, if there is one."""
    found = {}
    for like in ["gloo"] if options.backend == "gloo" else ["gloo", "mpi"]:
        tests = load(options.backend, like, options.ranks)
        for name in filter(options.k.search, unittest.defaultTestLoader.getTestCaseNames(tests)):
            if name not in found or why_skipped(found[name], name):
                found[name] = tests
    return dict(sorted(found.items()))


def run_test(tests, name, rank, options, folder):
    import torch.distributed as dist
    from torch.testing._internal.common_utils import set_rng_seed

    suite = sys.modules[SUITE] = tests.module  # Some tests pickle the suite's classes.
    suite.INIT_METHOD = f"file://{folder}/init_dir/again"
    os.environ.update(TEMP_DIR=folder, INIT_METHOD=suite.INIT_METHOD)
    test = tests(name)
    test.rank, test.file_name = rank, f"{folder}/store"
    limit = min(suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout), options.timeout)
    dist.init_process_group(
        options.backend, test.init_method, timedelta(seconds=limit), options.ranks, rank
    )
    test._barrier(timeout=options.timeout)
    set_rng_seed()
    getattr(test, name)()
    test._barrier(wait_for=options.ranks, timeout=options.timeout)
    if dist.is_initialized():
        dist.destroy_process_group()


def be_rank(pipe, tests, name, rank, options, folder):
    from torch.testing._internal.common_distributed import TEST_SKIPS

    log = os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        run_test(tests, name, rank, options, folder)
        outcome = "passed", ""
    except unittest.SkipTest as why:
        outcome = "skipped", str(why)
    except SystemExit as end:
        why = [skip.message for skip in TEST_SKIPS.values() if skip.exit_code == end.code]
        outcome = ("skipped", why[0]) if why else ("failed", f"exit {end.code}")
    except BaseException as error:
        traceback.print_exc()
        text = f"{type(error).__name__}: {error}".partition("To execute this test")[0]
        outcome = "refused" if REFUSAL in text else "failed", " ".join(text.split())[:200]
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(outcome)
    if outcome[0] != "passed":  # If it left, another rank might report that first.
        time.sleep(options.timeout)
    os._exit(0)


def outcome_of(ranks, timeout):
    """The first that is not a pass."""
    waiting, deadline = set(ranks), time.monotonic() + timeout
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            return "failed", f"no end after {timeout:g} s"
        waiting.remove(pipe := ready[0])
        try:
            if (outcome := pipe.recv())[0] != "passed":
                return outcome
        except EOFError:
            ranks[pipe].join(5)
            return "failed", f"a rank died with status {ranks[pipe].exitcode}"
    return "passed", ""


def run(tests, name, options):
    if why := why_skipped(tests, name):
        return "skipped", why
    with tempfile.TemporaryDirectory() as folder:
        for part in "barrier", "test_dir", "init_dir":
            Path(folder, part).mkdir()
        ranks = {}
        try:
            for rank in range(options.ranks):
                ours, theirs = FORK.Pipe(duplex=False)
                arguments = theirs, tests, name, rank, options, folder
                ranks[ours] = FORK.Process(target=be_rank, args=arguments)
                ranks[ours].start()
                theirs.close()
            state, why = outcome_of(ranks, options.timeout)
        finally:
            for process in ranks.values():
                process.kill()
            for pipe, process in ranks.items():
                process.join()
                pipe.close()
        if state == "failed":
            for log in sorted(Path(folder).glob("log*")):
                print(f"--- {name}, {log.name}\n{log.read_text()[-3000:]}")
    return state, why


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ferrule", choices=["ferrule", "gloo"])
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("-k", type=re.compile, default="", help="a pattern for the tests' names")
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each test")
    parser.add_argument("--json", type=Path, help="a file for each test's outcome")
    return parser.parse_args()


def main():
    options = parse_arguments()
    os.environ.update(WORLD_SIZE=str(options.ranks), INIT_METHOD="file://set-for-each-test")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    torch, *_ = map(importlib.import_module, PRELOADED)

    began, states = time.monotonic(), {}
    for name, tests in plan(options).items():
        start = time.monotonic()
        states[name], why = run(tests, name, options)
        print(f"{states[name]:8}{time.monotonic() - start:6.1f} s  {name}  {why}", flush=True)

    counts = collections.Counter(states.values())
    summary = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    print(f"\n{options.backend} on torch {torch.__version__}, {options.ranks} ranks", end=", ")
    print(f"{time.monotonic() - began:.0f} s: {summary}")
    if options.json:
        options.json.write_text(json.dumps(states, indent=1))
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
