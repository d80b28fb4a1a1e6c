import json
import os
import re

import pytest

from ferrule._cli import main


@pytest.mark.timeout(400)  # it starts three interpreters, which is slow under emulation
def test_info_finds_that_rdma_works_and_describes_the_devices(capsys):
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["transports"]["rdma"]["usable"], report["transports"]
    assert "RDMA in software" in report["transports"]["rdma"]["reason"]
    device = report["rdma_devices"][0]
    assert device["name"] == f"{os.environ['RDMA_VM_PROVIDER']}0"
    assert device["ports"][0]["state"] == "active"
    assert device["abilities"]["max_queue_pairs"] > 0


@pytest.mark.timeout(400)
def test_bench_gives_bandwidth_beside_the_line_rate_and_what_held_it_back(capsys):
    assert main(["bench", "-t", "rdma", "--sizes", "128K", "--duration", "1e-3"]) == 0
    output = capsys.readouterr().out
    for case in ("128 KiB, not registered", "128 KiB, registered", "32 KiB blocks, registered"):
        assert re.search(rf"{case} +[0-9.]+ [kMG]B/s +[0-9]+%", output)
    assert re.search("Held back at the peer: .* is RDMA in software", output)
    assert ("no memory windows" in output) == (os.environ["RDMA_VM_PROVIDER"] == "siw")
