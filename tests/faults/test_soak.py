import re
import subprocess
import sys

import pytest

from tests.faults import hosts
from tests.faults.puppet import ROOT


@pytest.mark.timeout(400)
def test_half_a_minute_of_soak_accounts_for_every_message():
    hosts.require_namespaces()
    command = [sys.executable, ROOT / "tools/soak.py", "--seconds", "30"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    for what in "ended by a clean close", "ended by a kill", "received and checked", "cancelled":
        assert re.search(rf"^ *[1-9][\d,]* \w+ {what}$", run.stdout, re.MULTILINE), run.stdout


def test_many_threads_on_shared_connections_get_their_own_bytes():
    command = [sys.executable, ROOT / "tools/thread_soak.py", "--seconds", "5"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert not run.stdout.startswith("0 messages")
