"""One thread that serves many connections with a selector, of which one is busy."""

import struct
import time

import ferrule
from benchmarks.alone import PING, SELECTOR_REPORT, server

SECONDS = 2  # so that every connection's ticks are counted


def among_idle(transport, count):
    """The server's processor time for each request and while nothing comes, and its memory."""

    def report():
        busy.send(b"")
        return struct.unpack(SELECTOR_REPORT, busy.recv())

    with server("selector", transport) as address:
        connections = [ferrule.connect(address) for _ in range(count)]
        for connection in connections:
            connection.send(PING)
            connection.recv()
        busy, made = connections[0], 0
        first, _ = report()
        time.sleep(SECONDS)
        second, _ = report()
        end = time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            busy.send(PING)
            busy.recv()
            made += 1
        third, resident = report()
        for connection in connections:
            connection.abort()
    return {
        "requests/s": made / SECONDS,
        "server_us_per_request": (third - second) / made * 1e6,
        "idle_percent_of_a_core": (second - first) / SECONDS * 100,
        "server_MiB": resident / 1024,
    }
