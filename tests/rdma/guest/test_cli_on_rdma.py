import json
import os

import pytest

from ferrule._cli import main


@pytest.mark.timeout(400)  # it starts three interpreters, which is slow under emulation
@pytest.mark.provider("siw")  # either would do, and that guest has less to run
def test_info_finds_that_rdma_works_and_describes_the_devices(capsys):
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["transports"]["rdma"]["usable"], report["transports"]
    assert "RDMA in software" in report["transports"]["rdma"]["reason"]
    device = report["rdma_devices"][0]
    assert device["name"] == f"{os.environ['RDMA_VM_PROVIDER']}0"
    assert device["ports"][0]["state"] == "active"
    assert device["abilities"]["max_queue_pairs"] > 0
