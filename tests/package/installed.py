"""What the tests of the sdist and of the wheels share."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BENCH = ["bench", "--json", "--sizes", "8,1M", "--duration", "0.01"]


def run(*command, cwd="/", **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FERRULE_", "GIT_", "PYTHON"))
    }
    environment = inherited | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def bench(environment, **variables):
    """Returns why RDMA is missing, having checked that the rest ran."""
    report = json.loads(run(environment / "bin/ferrule", *BENCH, **variables))
    assert {result["transport"] for result in report["results"]} >= {"shm", "tcp"}
    return report["missing"].get("rdma", "")


def sources(*patterns):
    source = ROOT / "src"
    found = (path for pattern in patterns for path in (source / "ferrule").rglob(pattern))
    return {str(path.relative_to(source)) for path in found}
