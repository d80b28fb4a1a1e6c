import re
import sys

import pytest

from tests.rdma.guest.support import program
from tests.rdma.harness import ROOT


@pytest.mark.timeout(400)
@pytest.mark.provider("siw")  # that guest has less to run; `make soak-rdma` takes both
def test_brief_soak_accounts_for_every_message():
    with program(sys.executable, ROOT / "tools/soak.py", "--seconds", "15") as soak:
        output = soak.communicate()[0]
    assert soak.returncode == 0, output
    assert all(f"'{fault}'" in output for fault in ("kill", "cut")), output
    for what in "ended by a clean close", "received and checked", "cancelled":
        assert re.search(rf"^ *[1-9][\d,]* \w+ {what}$", output, re.MULTILINE), output
