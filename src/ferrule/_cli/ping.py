"""`ferrule ping`: which transport a connection gets and why, and how long things take."""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator

from ferrule._cli.arguments import read_protection
from ferrule._cli.failures import step
from ferrule._cli.output import Report, show, size_text, time_text
from ferrule._cli.service import ECHO, Payloads, Server, round_trips


def run(given: argparse.Namespace) -> None:
    server = Server(given.address, given.transports, read_protection(given), given.timeout)
    start = time.perf_counter()
    with server.connect(ECHO) as connection:
        connect_seconds = time.perf_counter() - start
        trips = round_trips(connection, Payloads(given.size).of(given.size), given.timeout)
        with step(f"exchanging messages over {connection.transport}"):
            times = list(itertools.islice(trips, given.count))
        stats = connection.stats()
    report = {
        "peer": str(connection.peer_address),
        "transport": connection.transport,
        "encrypted": connection.encrypted,
        "passed_over": stats["passed_over"],
        "slow_path": stats["slow_path"],
        "connect_seconds": connect_seconds,
        "count": len(times),
        "size": given.size,
        "round_trip_seconds": {
            "min": min(times),
            "median": statistics.median(times),
            "max": max(times),
        },
    }
    show(report, given.json, _describe)


def _describe(report: Report) -> Iterator[str]:
    took = time_text(report["connect_seconds"])
    how = ", encrypted" if report["encrypted"] and report["transport"] != "shm" else ""
    yield f"connected to {report['peer']} over {report['transport']} in {took}{how}"
    for transport, reason in report["passed_over"].items():
        yield f"  not {transport}: {reason}"
    if report["slow_path"]:
        yield f"  note: {report['slow_path']}"
    times = (f"{name} {time_text(value)}" for name, value in report["round_trip_seconds"].items())
    yield f"{report['count']} round trips of {size_text(report['size'])}: {', '.join(times)}"
