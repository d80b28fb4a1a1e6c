"""The real XRC objects and data path, between two ends in this process."""

import contextlib
import ipaddress
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ferrule._transports import rdma
from ferrule.compat import libfabric
from tests.rdma import xrc_checks


def own_addresses_on(device):
    """RoCE's ports name their interfaces, and InfiniBand's are found under the adapter."""
    interfaces = {name for port in device["ports"] for name in port["interfaces"]}
    adapter = Path("/sys/class/infiniband", device["name"], "device")
    interfaces.update(path.name for path in adapter.glob("net/*"))
    for link in json.loads(subprocess.check_output(["ip", "-json", "address", "show", "up"])):
        if link.get("ifname") in interfaces and link["operstate"] == "UP":
            hosts = [entry["local"] for entry in link["addr_info"]]
            yield from (host for host in hosts if not ipaddress.ip_address(host).is_link_local)


def test_connections_share_queue_pairs_and_carry_messages(monkeypatch, tmp_path):
    def pair():
        dialing = pool.submit(libfabric.connect, listener.address, source=hosts[0], xrc=True)
        server = stack.enter_context(listener.accept(timeout=xrc_checks.PATIENCE))
        return stack.enter_context(dialing.result()), server

    devices = [device for device in rdma.devices() if device["abilities"].get("xrc")]
    hosts = [host for device in devices for host in own_addresses_on(device)]
    if not hosts:
        pytest.skip("needs XRC hardware")
    monkeypatch.setenv("FI_VERBS_XRCD_FILENAME", str(tmp_path / "domain"))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        listener = stack.enter_context(libfabric.listen((hosts[0], 0), xrc=True))
        first = pair()
        xrc_checks.exchange(*first)
        xrc_checks.share_and_outlive(first, pair())
