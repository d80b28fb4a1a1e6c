"""A limit: the same four measurements by UCX's own benchmark, in C. It is in Debian's ucx-utils."""

import csv
import os
import shutil
import subprocess

from benchmarks.worker import STREAMS

# It listens on every address, so it gets a network of its own. The client retries until it does.
SCRIPT = """
ip link set lo up
ucx_perftest -c {cores[1]} >/dev/null &
for try in 1 2 3 4 5; do sleep 0.2; ucx_perftest 127.0.0.1 -c {cores[0]} -f -v "$@" && break; done
"""
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]


def is_installed():
    return shutil.which("ucx_perftest") is not None


def last_row(transport, test, size, count, window=1):
    script = SCRIPT.format(cores=sorted(os.sched_getaffinity(0)))
    arguments = ["-t", test, "-s", size, "-n", count, "-w", count // 10, "-O", window]
    layers = {"UCX_TLS": "sm,self" if transport == "shm" else "tcp,self", "UCX_NET_DEVICES": "lo"}
    if transport == "tcp":
        layers["UCX_RNDV_SCHEME"] = "put_zcopy"
    output = subprocess.check_output(
        [*ALONE, "sh", "-c", script, "sh", *map(str, arguments)],
        env=os.environ | layers,
        text=True,
        timeout=60,
    )
    return list(csv.DictReader(line for line in output.splitlines() if "," in line))[-1]


def measure(transport):
    scale = 10 if transport == "shm" else 1
    ping = last_row(transport, "tag_lat", 8, 20_000 * scale)
    result = {"latency_us": float(ping["50.0_percentile_lat"])}
    for label, (size, window) in STREAMS.items():
        count = 30_000 * scale**2 if label == "rate" else (1 << 30) // size
        rate = float(last_row(transport, "tag_bw", size, count, min(window, 32))["overall_mr"])
        if label == "rate":
            result["rate_M_per_s"] = rate / 1e6
        else:
            result[f"{label}_GB_per_s"] = rate * size / 1e9
    return result
