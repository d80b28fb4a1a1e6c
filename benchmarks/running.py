"""Starts the processes of a measurement."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.libraries import PEERS
from benchmarks.worker import page_aligned

ROOT = Path(__file__).parents[1]
# Spares the peers that allocate for each message from faulting in fresh pages.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**27), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
QUIET = {"OPENBLAS_NUM_THREADS": "1"}  # its threads spin for a while when NumPy is imported


def missing(name):
    try:
        for need in PEERS[name].needs:
            metadata.version(need)
    except metadata.PackageNotFoundError as error:
        return error.name
    return None


def run(name, transport, seconds, case="standard", placement="apart"):
    environment = os.environ | MALLOC | QUIET
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        worker = [sys.executable, "-m", "benchmarks.worker", case, placement, name, transport]
        children = [
            subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=ROOT)
            for command in PEERS[name].commands([*worker, str(seconds), folder])
        ]
        deadline = time.monotonic() + 120 + 100 * seconds
        while time.monotonic() < deadline and all(child.poll() is None for child in children):
            time.sleep(0.05)
        for child in children:
            child.terminate()
            child.wait()
        results = [Path(folder, f"result{rank}") for rank in (0, 1)]
        if all(path.exists() for path in results):
            return json.loads(results[0].read_text())
        log.seek(0)
        text = log.read()
        errors = "; ".join(re.findall(r"^\S*Error: .*", text, re.MULTILINE))
        raise RuntimeError(f"{name} over {transport} failed: {errors or text[-300:] or 'no end'}")


def memcpy(size, window, seconds, *, new=False):
    """A limit, in GB/s: one core copying the same windows, or into `new` arrays."""
    rows = page_aligned(window, size), page_aligned(window, size)
    times = [time.perf_counter()]
    while times[-1] < times[0] + seconds or len(times) < 4:
        for target, source in zip(*rows, strict=True):
            if new:
                _latest = source.copy()  # lives until the next is made, as a receiver's does
            else:
                target[:] = source
        times.append(time.perf_counter())
    return size * window / np.median(np.diff(times)) / 1e9
