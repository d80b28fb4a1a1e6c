"""Moves about 64 MiB of scattered blocks between two processes, with ferrule and its peers.

A figure is bytes over the time to describe a batch and move it: the median [range] of the rounds,
in which the libraries take turns. Each round has new random offsets, and every byte of the target
pool is checked. A busy owner computes in Python. It needs a C compiler, `unshare` and `ip`.
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.blocks.isolation import isolate
from benchmarks.blocks.libraries import PEERS
from benchmarks.blocks.pairs import Failed, Pair
from benchmarks.blocks.report import SHAPES, Cell, draw, print_tables
from benchmarks.blocks.side import POOL


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.blocks", description=__doc__)

    def add_list(flag, known):
        def names(text):
            if unknown := set(text.split(",")) - set(known):
                parser.error(f"{flag} does not know {', '.join(sorted(unknown))}")
            return text.split(",")

        parser.add_argument(flag, type=names, default=list(known), help=",".join(known))

    add_list("--peers", PEERS)
    add_list("--transports", ["shm", "tcp"])
    add_list("--owners", ["idle", "busy"])
    add_list("--verbs", ["read", "write"])
    add_list("--shapes", SHAPES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--limit", type=float, default=10, help="seconds that one batch may take")
    parser.add_argument("--chart", help="a file to draw the results in")
    parser.add_argument("--verbose", action="store_true", help="show what the libraries print")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def is_installed(name):
    try:
        return PEERS[name].needs is None or bool(metadata.version(PEERS[name].needs))
    except metadata.PackageNotFoundError:
        print(f"leaving out {name}: {PEERS[name].needs} is not installed")
        return False


def measure_cell(cell, names, pairs, start_pair, options):
    """Returns each library's GB/s in every round. One that fails is left out."""
    (count, size), random = SHAPES[cell.shape], np.random.default_rng(1)
    rates = {name: [] for name in names}
    for number in range(options.rounds + 1):  # the first warms up
        offsets, at = (random.permutation(POOL // size)[:count] * size for _ in range(2))
        batch, busy = (cell.verb == "write", offsets, at, size), cell.owner == "busy" and number > 0
        for index in range(len(names)):
            if (name := names[(number + index) % len(names)]) not in rates:
                continue
            if name not in pairs:
                pairs[name] = start_pair(name)
            try:
                seconds = pairs[name].measure(*batch, busy=busy, limit=options.limit)
                rates[name].append(count * size / seconds / 1e9)
            except Failed as error:
                print(f"{name} failed at {cell.transport}, {cell}: {error}")
                pairs.pop(name).signal(signal.SIGKILL)
                del rates[name]
    return {name: values[1:] for name, values in rates.items()}


def measure_transport(transport, native_path, options):
    def start_pair(name):
        return Pair(name, transport, native_path, options.verbose)

    names = [name for name in options.peers if transport in PEERS[name].transports]
    pairs, results = {}, {}
    try:
        for case in itertools.product(options.owners, options.verbs, options.shapes):
            cell = Cell(transport, *case)
            print(f"{transport}, {cell}", file=sys.stderr)
            results[cell] = measure_cell(cell, names, pairs, start_pair, options)
    finally:
        for pair in pairs.values():
            pair.signal(signal.SIGKILL)
    return results


def main():
    options, results = parse_arguments(), {}
    isolate()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads spin for a while when NumPy is imported
    options.peers = list(filter(is_installed, options.peers))
    with tempfile.TemporaryDirectory() as folder:
        source, native_path = Path(__file__).with_name("native.c"), f"{folder}/native.so"
        subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", native_path], check=True)
        for transport in options.transports:
            results |= measure_transport(transport, native_path, options)
    print_tables(results)
    if options.chart:
        draw(results, options.chart)
    if "ferrule" in options.peers and not all("ferrule" in rates for rates in results.values()):
        sys.exit("ferrule failed")


if __name__ == "__main__":
    main()
