"""Runs tests against real kernel RDMA, in the emulated guest of tools/rdma-vm.

python -m tests.rdma.harness rxe tests/rdma/guest -k reject
python -m tests.rdma.harness siw tests/faults

Under tools/sanitized, the guest runs the sanitized build.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.peers import uct

ROOT = Path(__file__).resolve().parents[2]
# The rest of tests/faults takes minutes there, so it is run by name.
SUITES = ["tests/rdma/guest", "tests/contract", "tests/faults/test_idle_waits.py"]
TIME_LIMIT = int(os.environ.get("RDMA_VM_TIMEOUT", 2400))
SANITIZING = ("LD_PRELOAD", "ASAN_OPTIONS", "UBSAN_OPTIONS", "PYTHONMALLOC", "FERRULE_SANITIZED")

PACKAGES = [
    *("qemu-system-x86", "busybox-static", "cpio", "kmod", "xz-utils", "iproute2"),
    *("librdmacm-dev", "libibverbs-dev", "ibverbs-providers"),
    *("rdmacm-utils", "libfabric-bin", "libfabric-dev", "libucx-dev"),
]


def missing_package():
    if not shutil.which("dpkg-query"):
        return PACKAGES[0]
    command = ["dpkg-query", "--show", "--showformat=${db:Status-Status}:${Package}\n", *PACKAGES]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    return next((name for name in PACKAGES if f"installed:{name}" not in listing), None)


def prepare(scratch):
    """Does on the host what would be slow in the guest: compiling Python, and the C peers."""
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
    shutil.copy(uct.build("uct_cm_peer"), scratch / "uct_cm_peer")
    source = ROOT / "tests/peers/fabric_peer.c"
    command = ["cc", "-Wall", "-Wextra", source, "-o", scratch / "fabric_peer", "-lfabric"]
    if prefix := os.environ.get("FERRULE_LIBFABRIC_PREFIX"):  # of another installation
        command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    subprocess.run(command, check=True)
    for name in ("xrc_on_rc", "verbs_count"):
        shim = [ROOT / f"tests/peers/{name}.c", "-o", scratch / f"{name}.so"]
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", *shim, "-ldl", "-libverbs"], check=True)


def start(provider, arguments, scratch, **popen_options):
    """The guest starts outside the project, whose files it can then cache."""
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    # Or root could lock any amount of memory. A program that clears the bit has that right again.
    rights = "+all,-ipc_lock"
    limited = ["setpriv", "--securebits", "+noroot", "--inh-caps", rights, "--ambient-caps", rights]
    settings = [f"{name}={os.environ[name]}" for name in SANITIZING if name in os.environ]
    settings.append("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1")
    inside = [*limited, "env", "-C", ROOT, *settings, *pytest, *arguments]
    outside = {name: value for name, value in os.environ.items() if name not in SANITIZING}
    guest = [ROOT / "tools/rdma-vm", "--provider", provider, "--timeout", str(TIME_LIMIT)]
    return subprocess.Popen(
        [*guest, "--", *inside],
        # What the guest writes there reaches the host.
        cwd=os.environ.get("FERRULE_SANITIZER_REPORTS") or tempfile.mkdtemp(dir=scratch),
        # With a second CPU, a foreign client can outrun Soft-iWARP's accept and go unheard.
        env={"RDMA_VM_CPUS": "1", **outside, "RDMA_VM_SCRATCH": str(scratch)},
        **popen_options,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        sys.exit(start(sys.argv[1], sys.argv[2:] or SUITES, folder).wait())
