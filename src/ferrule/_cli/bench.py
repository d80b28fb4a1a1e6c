"""`ferrule bench`: latency and bandwidth by size, over each transport that can be had."""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ferrule._cli import fabric
from ferrule._cli.arguments import read_protection
from ferrule._cli.failures import Exit, Failure, step
from ferrule._cli.local import local_server
from ferrule._cli.output import Progress, Report, bandwidth_text, show, size_text, table, time_text
from ferrule._cli.service import (
    ECHO,
    FABRIC,
    SINK,
    TRANSPORTS,
    TRANSPORTS_VARIABLE,
    Payloads,
    Server,
    round_trips,
    stream,
)


def run(given: argparse.Namespace) -> None:
    scheme, marked, _ = (given.address or "").strip().lower().partition("://")
    demanded = given.transports or ([scheme] if marked and scheme in TRANSPORTS else [])
    transports = list(dict.fromkeys(demanded or _default_transports()))
    report: Report = {"peer": given.address, "results": [], "missing": {}, "slow_paths": {}}
    protection, payloads = read_protection(given), Payloads(max(given.sizes))
    with Progress(len(transports) * len(given.sizes)) as progress:
        for index, transport in enumerate(transports):
            try:
                with _server(given, transport, protection) as server:
                    for done, size in enumerate(_measure(server, given, payloads, report)):
                        label = f"{transport}, {size_text(size)}"
                        progress.show(index * len(given.sizes) + done, label)
            except Failure as failure:
                if demanded or failure.status is not Exit.UNAVAILABLE:
                    raise
                report["missing"][transport] = failure.reason
    if not report["results"]:
        raise Failure("connecting", "; ".join(report["missing"].values()), Exit.UNAVAILABLE)
    show(report, given.json, _describe)


def _default_transports() -> Sequence[str]:
    names = os.environ.get(TRANSPORTS_VARIABLE, "").replace(",", " ").split()
    if not set(names) <= set(TRANSPORTS):
        reason = f"it must list some of shm, rdma and tcp, not {names!r}"
        raise Failure(f"reading {TRANSPORTS_VARIABLE}", reason, Exit.USAGE)
    return names or TRANSPORTS


def _server(
    given: argparse.Namespace, transport: str, protection: dict[str, Any]
) -> AbstractContextManager[Server]:
    if given.address is None:
        return local_server(transport, given.timeout)
    return contextlib.nullcontext(Server(given.address, [transport], protection, given.timeout))


def _measure(
    server: Server, given: argparse.Namespace, payloads: Payloads, report: Report
) -> Iterator[int]:
    """Adds to the report, and yields each size as it begins."""
    with server.connect(ECHO) as echo, server.connect(SINK) as sink:
        for size in given.sizes:
            yield size
            pair = payloads.of(size)
            with step(f"exchanging messages of {size_text(size)} over {echo.transport}"):
                latency = _median(round_trips(echo, pair, given.timeout), given.duration) / 2
                stream(sink, pair[0], 0, given.timeout)  # the server sizes its buffer
                rate = stream(sink, pair[1], given.duration, given.timeout)
            report["results"].append(
                {
                    "transport": echo.transport,
                    "size": size,
                    "latency_seconds": latency,
                    "bytes_per_second": rate * size,
                    "messages_per_second": rate,
                }
            )
        if slow_path := echo.stats()["slow_path"]:
            report["slow_paths"][echo.transport] = slow_path
    if echo.transport == "rdma":
        with server.connect(FABRIC) as connection, step("measuring zero-copy over rdma"):
            largest = max(given.sizes)
            report["rdma"] = fabric.measure(connection, largest, given.duration, given.timeout)


def _median(trips: Iterator[float], duration: float) -> float:
    next(trips)  # the first one pays for page faults
    end = time.perf_counter() + duration
    times = [next(trips)]
    while time.perf_counter() < end:
        times.append(next(trips))
    return statistics.median(times)


def _describe(report: Report) -> Iterator[str]:
    rows = [
        (
            result["transport"],
            size_text(result["size"]),
            time_text(result["latency_seconds"]),
            bandwidth_text(result["bytes_per_second"]),
            f"{result['messages_per_second']:,.0f}",
        )
        for result in report["results"]
    ]
    yield from table([("transport", "size", "latency", "bandwidth", "messages/s"), *rows])
    yield ""
    if "rdma" in report:
        yield from fabric.describe(report["rdma"])
        yield ""
    yield f"The peer was {report['peer'] or 'a second process on this host'}."
    yield "Latency is half the median round trip. Every echo matched what was sent."
    for transport, reason in report["slow_paths"].items():
        yield f"{transport} took a slow path: {reason}"
    for transport, reason in report["missing"].items():
        yield f"{transport} is missing: {reason}"
