"""Runs tests against real kernel RDMA, in the emulated guest of tools/rdma-vm.

python -m tests.rdma.harness rxe tests/rdma/guest -k reject
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEERS = ROOT / "tests/peers"
SUITES = ["tests/rdma/guest", "tests/contract"]
TIME_LIMIT = 900

PACKAGES = [
    *("qemu-system-x86", "busybox-static", "cpio", "kmod", "xz-utils", "iproute2"),
    *("librdmacm-dev", "libibverbs-dev", "ibverbs-providers"),
    *("rdmacm-utils", "libfabric-bin", "libfabric-dev", "libucx-dev"),
]
# C programs that the guest finds in $RDMA_VM_SCRATCH, and their libraries.
PROGRAMS = {"uct_cm_peer": ["-luct", "-lucs"], "fabric_peer": ["-lfabric"]}


def missing_package():
    if not shutil.which("dpkg-query"):
        return PACKAGES[0]
    command = ["dpkg-query", "--show", "--showformat=${db:Status-Status}:${Package}\n", *PACKAGES]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return next((name for name in PACKAGES if f"installed:{name}" not in listing), None)


def prepare(scratch):
    """Does on the host what would be slow in the guest: compiling Python and C."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    for command in (
        ["compileall", "-q", "src", "tests", "examples"],
        ["pytest", "--collect-only", "-p", "no:cacheprovider", *SUITES],  # rewrites the asserts
    ):
        subprocess.run(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            check=False,
        )
    for name, libraries in PROGRAMS.items():
        if (source := PEERS / f"{name}.c").exists():
            subprocess.run(["cc", "-O1", source, "-o", scratch / name, *libraries], check=True)


def start(provider, arguments, scratch, **popen_options):
    """The guest starts outside the project, whose files it can then cache."""
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    inside = ["env", "-C", ROOT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *pytest, *arguments]
    guest = [ROOT / "tools/rdma-vm", "--provider", provider, "--timeout", str(TIME_LIMIT)]
    return subprocess.Popen(
        [*guest, "--", *inside],
        cwd=tempfile.mkdtemp(dir=scratch),
        env={**os.environ, "RDMA_VM_SCRATCH": str(scratch)},
        **popen_options,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        sys.exit(start(sys.argv[1], sys.argv[2:] or SUITES, folder).wait())
