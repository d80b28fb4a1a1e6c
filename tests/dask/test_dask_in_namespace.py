import subprocess
import sys
from pathlib import Path

import pytest

from tests.dask import namespace

FOLDER = Path(__file__).parent


@pytest.mark.timeout(600)
@pytest.mark.parametrize("suite", sorted(path.name for path in FOLDER.glob("isolated/test_*.py")))
def test_suite_passes_in_a_network_namespace(suite):
    if package := namespace.missing_package():
        pytest.skip(f"needs the Debian package {package}")
    pytest_command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--durations=5"]
    command = namespace.isolated(*pytest_command, FOLDER / "isolated" / suite)
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert "skipped" not in run.stdout.splitlines()[-1]
