"""`ferrule ping`: which transport a connection gets and why, and how long things take."""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator

import ferrule
from ferrule._cli.arguments import read_protection
from ferrule._cli.failures import step
from ferrule._cli.output import Report, show, size_text, time_text
from ferrule._cli.service import ECHO, HEALTH_CHECK, WELCOME, Payloads, Server, round_trips


def run(given: argparse.Namespace) -> None:
    server = Server(given.address, given.transports, read_protection(given), given.timeout)
    start = time.perf_counter()
    check = server.dial(HEALTH_CHECK)
    report = _about(check, time.perf_counter() - start)
    check.abort()
    if check.private_data == WELCOME:
        report = _time_echoes(server, given.count, given.size)
    report["reply"] = check.private_data.decode("utf-8", "replace")
    show(report, given.json, _describe)


def _about(connection: ferrule.Connection, connect_seconds: float) -> Report:
    stats = connection.stats()
    return {
        "peer": str(connection.peer_address),
        "transport": connection.transport,
        "encrypted": connection.encrypted,
        "passed_over": stats["passed_over"],
        "slow_path": stats["slow_path"],
        "connect_seconds": connect_seconds,
        "count": 0,
    }


def _time_echoes(server: Server, count: int, size: int) -> Report:
    start = time.perf_counter()
    with server.connect(ECHO) as connection:
        connect_seconds = time.perf_counter() - start
        trips = round_trips(connection, Payloads(size).of(size), server.timeout)
        with step(f"exchanging messages over {connection.transport}"):
            times = list(itertools.islice(trips, count))
        report = _about(connection, connect_seconds)
    summary = {"min": min(times), "median": statistics.median(times), "max": max(times)}
    return {**report, "count": len(times), "size": size, "round_trip_seconds": summary}


def _describe(report: Report) -> Iterator[str]:
    took = time_text(report["connect_seconds"])
    how = ", encrypted" if report["encrypted"] and report["transport"] != "shm" else ""
    yield f"connected to {report['peer']} over {report['transport']} in {took}{how}"
    for transport, reason in report["passed_over"].items():
        yield f"  not {transport}: {reason}"
    if report["slow_path"]:
        yield f"  note: {report['slow_path']}"
    if not report["count"]:
        saying = f", and says {report['reply']!a}" if report["reply"] else ""
        yield f"it is listening{saying}; only `ferrule serve` answers round trips"
        return
    times = (f"{name} {time_text(value)}" for name, value in report["round_trip_seconds"].items())
    yield f"{report['count']} round trips of {size_text(report['size'])}: {', '.join(times)}"
