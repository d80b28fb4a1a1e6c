"""Measures speed outside the ideal case. Each cell is the median [range] of the rounds."""

import argparse
import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

from benchmarks import alone, selecting, tasks
from benchmarks.running import MALLOC, QUIET, memcpy, missing, run
from benchmarks.tables import print_table
from benchmarks.worker import SWEEP, window_for

OURS = [("ferrule", "shm"), ("ferrule", "tcp")]
SOCKETS = [("socket", "unix"), ("socket", "tcp")]
MPI = [] if missing("mpi4py") else [("mpi4py", "shm"), ("mpi4py", "tcp")]
TRANSPORTS = ("shm", "tcp")
WITH_STREAMS = (*TRANSPORTS, "streams")


def beside(rows, measure):
    return {" ".join(row): partial(measure, *row) for row in rows}


def four_pairs(name, via):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: run(name, via, 1.0, "crowded", "two"), range(4))
        return {"mean_latency_us": statistics.mean(r["mean_latency_us"] for r in results)}


def in_new_process(function, *args):
    """So that memory which an earlier case freed does not flatter this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def varied(function, *settings, transports=TRANSPORTS):
    return {
        " ".join(map(str, (via, *numbers))): partial(in_new_process, function, via, *numbers)
        for numbers in settings
        for via in transports
    }


def copies():
    return {
        f"{kind} {size}": memcpy(size, window_for(size), 0.02, new=kind == "recv")
        for size in SWEEP[10:]
        for kind in ("into", "recv")
    }


CASES = {
    "sizes": {
        **beside(OURS + MPI, partial(run, seconds=0.03, case="sweep")),
        "memcpy": partial(in_new_process, copies),
    },
    "one-core": beside(OURS + SOCKETS, partial(run, seconds=0.3, case="crowded", placement="one")),
    "eight-processes": beside(OURS + SOCKETS, four_pairs),
    "computing": beside(OURS + SOCKETS, partial(run, seconds=0.5, case="computing")),
    "paced": beside(OURS + SOCKETS, partial(run, seconds=0.4, case="paced")),
    "timer": varied(tasks.timer_delay, [1, 64], [1, 16 << 20], [50, 64], [8, 1 << 20]),
    "callers": varied(tasks.callers, [2, 1], [50, 1], [1000, 1], transports=WITH_STREAMS)
    | varied(tasks.callers, [1, 2], [1, 100]),
    "selector": varied(selecting.among_idle, [30], [1000], [10_000]),
    "fan-out": varied(tasks.fan_out, [2], [50], transports=WITH_STREAMS),
    "connections": varied(alone.many_connections, [10], [100], [1000]),
    "sleepers": varied(alone.beside_sleepers, [1], [100]),
    "tags": varied(alone.matching, [100_000]),
    "opening": {
        "empty, per second": partial(in_new_process, alone.opening, 0),
        "with one request": partial(in_new_process, alone.opening, 1),
    },
    "import": {"ferrule": alone.importing},
}


def medians(results, kind):
    """For each size that was measured in this way."""
    keys = {size: f"{kind} {size}" for size in SWEEP if f"{kind} {size}" in results[0]}
    return {size: statistics.median(r[key] for r in results) for size, key in keys.items()}


def cliffs(results, kind):
    """Each size is set against the one before it in the same round, since the machine drifts."""
    sizes = list(medians(results, kind))
    for smaller, size in itertools.pairwise(sizes):
        ratio = statistics.median(r[f"{kind} {size}"] / r[f"{kind} {smaller}"] for r in results)
        if ratio < 0.75:
            yield f"{size} B ({ratio - 1:.0%})"


def report_sizes(rounds, chart):
    columns = {}
    for label, results in rounds.items():
        for kind in ("into", "recv"):
            if medians(results, kind):
                name = label + (" recv" if kind == "recv" else "")
                columns[name] = results, kind
                drops = ", ".join(cliffs(results, kind))
                print(f"{name}: falls by over a quarter at {drops or 'no size'}")
    table = {
        str(size): [
            {
                name: results[number][f"{kind} {size}"]
                for name, (results, kind) in columns.items()
                if f"{kind} {size}" in results[number]
            }
            for number in range(len(rounds["memcpy"]))
        ]
        for size in SWEEP
    }
    print_table("GB/s by size", table)
    if chart:
        draw(rounds, chart)


def draw(rounds, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    panels = {"latency": "one-way latency (µs)", "into": "bandwidth (GB/s)"}
    for axis, (kind, title) in zip(axes, panels.items(), strict=True):
        for label, results in rounds.items():
            if points := medians(results, kind):
                color = {"ferrule": "C0", "mpi4py": "C1"}.get(label.split()[0], "grey")
                style = "--" if label.endswith("tcp") else "-"
                axis.loglog(points.keys(), points.values(), style, color=color, label=label)
        axis.set(xlabel="message size (bytes)", ylabel=title)
        axis.grid(alpha=0.3)
        axis.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="FILE", help="draw the sizes, with matplotlib")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}")
    os.environ.update(MALLOC | QUIET)
    alone.allow_many_descriptors()
    for case in args.cases or CASES:
        rounds = {label: [] for label in CASES[case]}
        for _ in range(args.rounds):
            for label, measure in CASES[case].items():
                rounds[label].append(measure())
        if case == "sizes":
            report_sizes(rounds, args.chart)
        else:
            print_table(case, rounds)


if __name__ == "__main__":
    main()
