"""What `ferrule bench` adds over RDMA: bandwidth beside the line rate, and what held it back.

The client names a size. The server exposes room for a window of such messages, sends the key, and
receives into that room in turn. It answers an empty message with what holds its own side back.
"""

import collections
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator

import ferrule
from ferrule._cli.output import Report, bandwidth_text, size_text, table, time_text
from ferrule._transports import rdma

MIN_SIZE, MAX_SIZE = 128 << 10, 4 << 20  # of a message; the largest is spread over four adapters
WINDOW = 8
BLOCK = 32 << 10
_RAIL_WAIT = 2.0


def serve(connection: ferrule.Connection) -> None:
    size = int.from_bytes(connection.recv()[:8], "little")
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise OSError(f"it asked for messages of {size} bytes")
    pool = memoryview(bytearray(WINDOW * size))
    places = itertools.cycle([pool[start : start + size] for start in range(0, len(pool), size)])
    with ferrule.register(pool), connection.expose(pool) as region:
        connection.send(region.key)
        receives = collections.deque(connection.irecv_into(next(places)) for _ in range(WINDOW))
        while True:
            if not receives.popleft().wait():
                connection.send("\n".join(_hindrances(connection)).encode())
            receives.append(connection.irecv_into(next(places)))


def measure(connection: ferrule.Connection, size: int, duration: float, timeout: float) -> Report:
    size = max(MIN_SIZE, min(size, MAX_SIZE)) // BLOCK * BLOCK
    message, pool = bytearray(random.randbytes(size)), bytearray(WINDOW * size)
    offsets = random.sample(range(0, len(pool), BLOCK), len(pool) // BLOCK)
    connection.send(size.to_bytes(8, "little"), timeout=timeout)
    key = bytes(connection.recv(timeout=timeout))
    deadline = time.monotonic() + _RAIL_WAIT
    while not connection.stats()["adapters"] and time.monotonic() < deadline:
        if connection.stats()["slow_path"]:
            break
        time.sleep(0.01)

    def ask_peer() -> list[str]:
        connection.send(b"", timeout=timeout)
        lines = connection.recv(timeout=timeout)[:4096].decode(errors="replace").splitlines()
        return ["".join(filter(str.isprintable, line)) for line in lines]

    def send_for(seconds: float) -> float:
        start, count = time.perf_counter(), WINDOW
        sends = collections.deque(connection.isend(message) for _ in range(WINDOW))
        while sends:
            sends.popleft().wait(timeout=timeout)
            if time.perf_counter() - start < seconds:
                sends.append(connection.isend(message))
                count += 1
        ask_peer()
        return count * size / (time.perf_counter() - start)

    def get_blocks() -> None:
        connection.get_many(key, offsets, BLOCK, into=pool, at=offsets, timeout=timeout)

    send_for(0)  # which pays for page faults
    rates = {"unregistered": send_for(duration)}
    with ferrule.register([message, pool]):
        rates["registered"] = send_for(duration)
        rates["blocks"] = len(pool) / _median_time(get_blocks, duration)
    if pool != message * WINDOW:
        raise OSError(f"{connection.peer_address} holds other bytes than it was sent")
    word = bytearray(8)
    adapters = connection.stats()["adapters"]
    return {
        "adapters": adapters,
        "line_rate": sum(map(_line_rate, _described(adapters))) or None,
        "size": size,
        "bytes_per_second": rates,
        "get_seconds": _median_time(lambda: connection.get(key, word, timeout=timeout), duration),
        "held_back": {"here": list(_hindrances(connection)), "at the peer": ask_peer()},
    }


def _median_time(call: Callable[[], object], duration: float) -> float:
    end, times = time.perf_counter() + duration, list[float]()
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _described(names: list[str]) -> list[Report]:
    return [device for device in rdma.devices() if device["name"] in names]


def _line_rate(device: Report) -> float:
    """In bytes a second, from text such as "400 Gb/sec (4X NDR)"."""
    ports = [port for port in device["ports"] if port["state"] == "active" and port["rate"]]
    return max((float(port["rate"].split()[0]) * 1e9 / 8 for port in ports), default=0)


def _hindrances(connection: ferrule.Connection) -> Iterator[str]:
    stats = connection.stats()
    if stats["slow_path"]:
        yield stats["slow_path"]
    for device in _described(stats["adapters"]):
        if device["software"]:
            yield f"{device['name']} is RDMA in software, so its line rate means nothing"
        if not device["near"]:
            yield f"{device['name']} is on another NUMA node than this process may run on"


def describe(report: Report) -> Iterator[str]:
    line_rate, size = report["line_rate"], size_text(report["size"])
    labels = {
        "unregistered": f"messages of {size}, not registered",
        "registered": f"messages of {size}, registered",
        "blocks": f"batches of {size_text(BLOCK)} blocks, registered",
    }
    rows = [
        (labels[case], bandwidth_text(rate), f"{rate / line_rate:.0%}" if line_rate else "unknown")
        for case, rate in report["bytes_per_second"].items()
    ]
    yield from table([("rdma", "bandwidth", "of line rate"), *rows])
    yield ""
    yield f"A get of 8 B takes {time_text(report['get_seconds'])}."
    if line_rate:
        yield f"The line rate of {' and '.join(report['adapters'])} is {bandwidth_text(line_rate)}."
    for side, reasons in report["held_back"].items():
        for reason in reasons:
            yield f"Held back {side}: {reason}"
