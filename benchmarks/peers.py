"""Measures ferrule beside other libraries: two processes on different cores of one host.

8 B latency, the rate of 64 B messages with one call each, and 1 MiB and 16 MiB bandwidth into
reused buffers. Each cell is the median [range] of the rounds, in which the libraries take turns.
"""

import argparse
import os
import statistics
import sys

from benchmarks import ucx_perftest
from benchmarks.libraries import PEERS, AsyncPeer
from benchmarks.running import memcpy, missing, run
from benchmarks.tables import print_table
from benchmarks.worker import STREAMS

LIMITS = {"socket-spin"}  # not a library: it has no framing, and burns a core while idle


def rivals(rounds, name, via):
    """The other libraries that are used in the same way and reach as far."""
    awaited = issubclass(PEERS[name], AsyncPeer)
    return [
        (other, other_via)
        for other, other_via in rounds
        if other in PEERS.keys() - LIMITS
        and not other.startswith("ferrule")
        and PEERS[other].encrypted == PEERS[name].encrypted
        and (other_via == "tcp") == (via == "tcp")
        and (issubclass(PEERS[other], AsyncPeer) or not awaited)
    ]


def print_ratios(rounds):
    """Taken within each round, against the library whose median is best."""
    ratios = {}
    for name, via in rounds:
        if not name.startswith("ferrule") or not (others := rivals(rounds, name, via)):
            continue
        for key in rounds[name, via][0]:
            power = -1 if key.startswith("latency") else 1
            scores = {row: [r[key] ** power for r in rounds[row]] for row in [(name, via), *others]}
            best = max(others, key=lambda row: statistics.median(scores[row]))
            pairs = zip(scores[name, via], scores[best], strict=True)
            label = f"{name} {via}, {key.split('_')[0]}, against {' '.join(best)}"
            ratios[label] = [{"times better": ours / theirs} for ours, theirs in pairs]
    print_table("cell", ratios)


def kind_of(row):
    """Rivals run one after another, since a shared machine's speed drifts."""
    return row[1] == "tcp", PEERS[row[0]].encrypted, issubclass(PEERS[row[0]], AsyncPeer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=",".join(PEERS), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    names = args.peers.split(",")
    if unknown := set(names) - set(PEERS):
        parser.error(f"unknown peers {sorted(unknown)}; choose from {list(PEERS)}")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("two cores are needed")
    for name in filter(missing, names):
        print(f"leaving out {name}: {missing(name)} is not installed")
    rows = [(name, via) for name in names if not missing(name) for via in PEERS[name].transports]
    rows.sort(key=kind_of)
    in_c = [("ucx_perftest", via) for via in ("tcp", "shm") if ucx_perftest.is_installed()]
    rounds = {row: [] for row in [*rows, *in_c, ("memcpy", "")]}
    for number in range(args.rounds):
        print(f"round {number + 1} of {args.rounds}", file=sys.stderr)
        for row in rows:
            rounds[row].append(run(*row, args.seconds))
        for row in in_c:
            rounds[row].append(ucx_perftest.measure(row[1]))
        copies = {f"{k}_GB_per_s": memcpy(*STREAMS[k], args.seconds) for k in ("1MiB", "16MiB")}
        rounds["memcpy", ""].append(copies)
    print_table("library", {" ".join(row).strip(): results for row, results in rounds.items()})
    print_ratios(rounds)


if __name__ == "__main__":
    main()
