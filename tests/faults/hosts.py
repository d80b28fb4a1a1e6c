"""Two hosts on one machine: network namespaces, joined by a cable that can be cut."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.faults.kit import shell
from tests.faults.puppet import Puppet

NEAR, FAR = "192.0.2.1", "192.0.2.2"


def require_namespaces():
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    for program, package in {"unshare": "util-linux", "ip": "iproute2", "nft": "nftables"}.items():
        if not shutil.which(program, path=path):
            pytest.skip(f"needs the Debian package {package}")
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs unprivileged user namespaces")


def run(_my, *commands):
    shell(*commands)


@contextlib.contextmanager
def two_hosts():
    """Yields a process on each. Neither has a route to anywhere but the other."""
    require_namespaces()
    with Puppet("unshare", "-rn") as near:
        near.call(run, "ip link set lo up")
        enter = "nsenter", "--target", near.pid, "--user", "--preserve-credentials"
        with Puppet(*enter, "unshare", "-n") as far:
            far.call(run, "ip link set lo up")
            near.call(run, f"ip link add name cable type veth peer name cable netns {far.pid}")
            for host, address in (near, NEAR), (far, FAR):
                host.call(run, f"ip address add {address}/24 dev cable", "ip link set cable up")
            yield near, far
