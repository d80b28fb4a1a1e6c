"""Times collectives: the back end for PyTorch beside Gloo, and `ferrule.Group` beside mpi4py.

In each round every library has one turn at a case, in rotating order. A turn's figure is the
slowest rank's mean time for one call. Each cell is the median [range] of the rounds, and ratios are
taken within a round. Gloo always uses TCP. It needs `unshare` and `ip`.
"""

import argparse
import contextlib
import re
import sys
import tempfile

from benchmarks.blocks.isolation import isolate
from benchmarks.blocks.report import by_round
from benchmarks.groups.rank import CASES, LIBRARIES
from benchmarks.groups.teams import Team
from benchmarks.running import missing
from benchmarks.tables import print_table

PLACES = {"shm": "one host", "tcp": "TCP"}
LABELS = {"gloo": "Gloo", "ferrule": "back end", "Group": "Group", "mpi4py": "mpi4py"}
RIVALS = {"ferrule": "gloo", "Group": "mpi4py"}


def calls_per_turn(team, case, turn):
    if (seconds := team.turn(case, 1)) is None:
        return None
    if seconds < turn / 4:
        seconds = team.turn(case, min(int(turn / 4 / seconds) + 1, 500))
    return max(2, min(int(turn / seconds), 100_000))


def measure_case(teams, case, options):
    """The seconds of each round, by library and transport."""
    counts = {team: calls_per_turn(team, case, options.seconds) for team in teams}
    order = [team for team in teams if counts[team]]
    times = {(team.name, team.transport): [] for team in order}
    for _ in range(options.rounds):
        for team in order:
            times[team.name, team.transport].append(team.turn(case, counts[team]))
        order = order[1:] + order[:1]
    return times


def measure(ranks, options):
    rows = [
        (name, transport)
        for name in options.libraries
        for transport in (["tcp"] if name == "gloo" else options.transports)
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        teams = [
            stack.enter_context(Team(*row, ranks, f"{folder}/{number}"))
            for number, row in enumerate(rows)
        ]
        for team in teams:  # Nothing is timed while another team is still starting.
            team.turn("barrier", 1)
        results = {}
        for case in filter(options.k.search, CASES):
            print(f"{ranks} ranks, {case}", file=sys.stderr)
            results[case] = measure_case(teams, case, options)
    return results


def columns_of(times, transport):
    here = {
        name: rounds for (name, via), rounds in times.items() if via == transport or name == "gloo"
    }
    columns = {f"{LABELS[name]}, µs": [1e6 * each for each in here[name]] for name in here}
    for name, rival in RIVALS.items():
        if name in here and rival in here:
            ratios = [theirs / ours for ours, theirs in zip(here[name], here[rival], strict=True)]
            columns[f"{LABELS[name]}, times {LABELS[rival]}'s speed"] = ratios
    return by_round(columns)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.groups", description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--transports", nargs="+", choices=PLACES, default=list(PLACES))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="that a turn should last")
    parser.add_argument("-k", type=re.compile, default="", help="a pattern for the cases' names")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.ranks) < 1:
        parser.error("--rounds and --ranks must be at least 1")
    return options


def main():
    options = parse_arguments()
    isolate()  # Open MPI listens on every interface.
    if "mpi4py" in options.libraries and (package := missing("mpi4py")):
        print(f"leaving out mpi4py: {package} is not installed")
        options.libraries.remove("mpi4py")
    for ranks in options.ranks:
        results = measure(ranks, options)
        for transport in options.transports:
            rows = {case: columns_of(times, transport) for case, times in results.items() if times}
            print_table(f"{ranks} ranks, {PLACES[transport]}", rows)


if __name__ == "__main__":
    main()
