"""What the two processes of a measurement do. Rank 0 sends and keeps the time.

Latency is half the median round trip. Streams go in acknowledged windows, and the median window
counts. Both ends of every message carry a sequence number that the receiver checks, and the first
window is compared in full. The kernel's TCP counters confirm the transport.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np

from benchmarks.counters import tcp_bytes_received
from benchmarks.libraries import PEERS

STREAMS = {"rate": (64, 2048), "1MiB": (1 << 20, 8), "16MiB": (16 << 20, 2)}
PINGS_PER_BATCH = 200
SWEEP = [1 << power for power in range(3, 29)]


def page_aligned(rows, size):
    """Copies slow severalfold on some CPUs when buffers are a few bytes out of step."""
    raw = np.ones(rows * size + 4096, np.uint8)
    return raw[-raw.ctypes.data % 4096 :][: rows * size].view("i8").reshape(rows, -1)


def ordinary(rows, size):
    """Wherever NumPy puts them, as a user's are."""
    return np.ones((rows, size // 8), "i8")


def window_for(size):
    return max(1, min(2048, (8 << 20) // size))


def measure(peer, size, window, seconds, **how):
    """Returns the median seconds per message, and the payload bytes that were moved."""
    samples, moved = time_windows(peer, size, window, seconds, **how)
    return statistics.median(samples), moved


def time_windows(peer, size, window, seconds, *, ping=False, allocate=page_aligned, new=False):
    data, landing = allocate(window, size), allocate(window, size)
    data[:] = np.arange(size // 8) * 2654435761 + np.arange(window)[:, None]
    outs, ins = ([row.data.cast("B") for row in rows] for rows in (data, landing))
    ends = np.s_[:, :: max(1, size // 8 - 1)]
    stamps, more = data[ends].copy(), memoryview(bytearray(b"\1" * 8))
    samples = []
    windows, deadline = 0, float("inf")
    while more[0]:
        start = time.perf_counter()
        if ping:
            calls = (peer.recv, peer.send) if peer.rank else (peer.send, peer.recv)
            pairs = zip(ins if peer.rank else outs, ins, strict=True)
            samples += (np.diff(peer.trade(*calls, pairs)) / 2e9).tolist()
        elif peer.rank == 0:
            peer.send_all(outs)
        elif new:
            for row in ins:
                message = peer.recv_new()
                if windows:
                    row[:8], row[-8:] = message[:8], message[-8:]
                else:
                    row[:] = message
        else:
            peer.recv_all(ins)
        if ping or peer.rank == 1:
            got, want = (landing[ends], stamps) if windows else (landing, data)
            if not np.array_equal(got, want):
                raise RuntimeError(f"a {size} B payload arrived wrong")
        stamps += 1
        if peer.rank == 1:
            deadline = min(deadline, time.perf_counter() + seconds)
            more[0] = time.perf_counter() < deadline or windows < 3
            peer.send_all([more])
        else:
            peer.recv_all([more])
            data[ends] = stamps
            if not ping:
                samples.append((time.perf_counter() - start) / window)
        windows += 1
    warm = samples[len(samples) // 5 + 1 :] or [1.0]
    return warm, windows * window * size


def standard(peer, seconds):
    before = tcp_bytes_received()
    peer.swap("counted")
    latency, moved = measure(peer, 8, PINGS_PER_BATCH, seconds, ping=True)
    result = {"latency_us": latency * 1e6}
    for label, (size, window) in STREAMS.items():
        each, count = measure(peer, size, window, seconds)
        moved += count
        if label == "rate":
            result["rate_M_per_s"] = 1e-6 / each
        else:
            result[f"{label}_GB_per_s"] = size / each / 1e9
    by_tcp = (tcp_bytes_received() - before) / moved
    if peer.rank == 1 and (by_tcp < 1 if peer.transport == "tcp" else by_tcp > 1e-4):
        raise RuntimeError(f"not {peer.transport}: TCP carried {by_tcp:.2%} of the payload")
    return result


def sweep(peer, seconds):
    result = {}
    for size in SWEEP:
        window = window_for(size)
        for new in (False, True) if peer.recv_new else (False,):
            each, _ = measure(peer, size, window, seconds, allocate=ordinary, new=new)
            result[f"{'recv' if new else 'into'} {size}"] = size / each / 1e9
        if size <= 1 << 20:
            pings = max(8, min(window, PINGS_PER_BATCH))
            latency, _ = measure(peer, size, pings, seconds, ping=True, allocate=ordinary)
            result[f"latency {size}"] = latency * 1e6
    return result


def crowded(peer, seconds):
    """The mean, since the median hides what a scheduler does to a few messages."""
    start = time.perf_counter()
    _, moved = measure(peer, 8, PINGS_PER_BATCH, seconds, ping=True)
    return {"mean_latency_us": (time.perf_counter() - start) / (moved / 8) / 2 * 1e6}


def computing(peer, seconds):
    """Means again, while another process computes on the core of each rank."""
    with subprocess.Popen([sys.executable, "-c", "for _ in range(10**9): pass"]) as rival:
        try:
            result = crowded(peer, seconds)
            for label, size in {"256KiB": 256 << 10, "16MiB": 16 << 20}.items():
                samples, _ = time_windows(peer, size, window_for(size), seconds)
                result[f"{label}_GB_per_s"] = size / statistics.mean(samples) / 1e9
            return result
        finally:
            rival.kill()


def paced(peer, seconds):
    """A request each millisecond. The server's CPU use is sent back with the last reply."""
    message, trips = memoryview(bytearray(8)), []
    start, cpu = time.perf_counter(), time.process_time()
    for _ in range(int(seconds * 1000)):
        if peer.rank == 0:
            time.sleep(0.001)
            before = time.perf_counter()
            peer.send(message)
            peer.recv(message)
            trips.append((time.perf_counter() - before) * 1e6)
        else:
            peer.recv(message)
            peer.send(message)
    share = (time.process_time() - cpu) / (time.perf_counter() - start)
    server_share = float(peer.swap("cpu", str(share).encode()))
    median, worst = np.percentile(trips or [0], [50, 99])
    return {"trip_us": median, "p99_us": worst, "server_cpu_percent": 100 * server_share}


def pin(placement, rank):
    cores = sorted(os.sched_getaffinity(0))
    share = min(2, len(cores) // 2)  # a second core, if spare, serves I/O threads
    chosen = {"apart": cores[rank * share : (rank + 1) * share], "one": cores[:1], "two": cores[:2]}
    os.sched_setaffinity(0, chosen[placement])


def main(case, placement, name, transport, seconds, folder, rank):
    pin(placement, int(rank))
    os.environ.update(UCX_TLS="sm,self", UCX_NET_DEVICES="lo", FI_TCP_IFACE="lo")
    if transport == "tcp":  # UCX's default scheme is several times slower over TCP
        os.environ.update(UCX_TLS="tcp,self", UCX_RNDV_SCHEME="put_zcopy")
    peer = PEERS[name](transport, int(rank), Path(folder))
    cases = {each.__name__: each for each in (standard, sweep, crowded, computing, paced)}
    peer.swap("result", json.dumps(cases[case](peer, float(seconds))).encode())
    os._exit(0)  # teardown is not measured, and some peers hang in it


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        os._exit(1)
