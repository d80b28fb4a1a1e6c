import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dask import namespace

ROOT = Path(__file__).parents[2]


def last_line_of(*arguments):
    if package := namespace.missing_package():
        pytest.skip(f"needs the Debian package {package}")
    command = namespace.isolated(sys.executable, *arguments)
    run = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    return run.stdout.splitlines()[-1]


@pytest.mark.timeout(900)
def test_the_back_end():
    summary = last_line_of("-m", "pytest", "-p", "no:cacheprovider", "tests/pytorch/isolated")
    assert "skipped" not in summary


@pytest.mark.timeout(900)
def test_pytorchs_own_suite_passes_with_three_ranks():
    summary = last_line_of("tools/torch_suite.py", "--ranks", "3")
    counts = {state: int(count) for count, state in re.findall(r"(\d+) (\w+)", summary)}
    # Gloo passes 112 on PyTorch 2.13, and skips the 12 of all-to-all.
    assert counts["passed"] + counts.get("refused", 0) >= 124
    assert counts.get("refused", 0) <= 4
