"""Network namespaces with no way out, which need no root.

python -m tests.dask.namespace python -m pytest tests/dask/isolated -k closed
"""

import contextlib
import os
import shutil
import subprocess
import sys

NEAR, FAR = "192.0.2.1", "192.0.2.2"
_MARK = "FERRULE_TEST_ISOLATED"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def is_inside():
    return _MARK in os.environ


def missing_package():
    programs = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2"}
    return next((programs[name] for name in programs if not shutil.which(name, path=_PATH)), None)


def isolated(*command):
    """The command, in a namespace with only loopback. Whatever it starts ends with it."""
    return [
        *("env", f"PATH={_PATH}", f"{_MARK}=1"),
        *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
        # The shell stays, to reap orphans.
        *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *command),
    ]


@contextlib.contextmanager
def second_host():
    """Gives this namespace the address NEAR. Yields the prefix that runs a command at FAR."""
    assert is_inside()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes) as holder:
        holder.stdout.readline()
        far = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        _ip([], f"link add name near type veth peer name far netns {holder.pid}")
        try:
            _ip([], f"address add {NEAR}/24 dev near", "link set near up")
            _ip(far, f"address add {FAR}/24 dev far", "link set far up", "link set lo up")
            yield far
        finally:
            _ip([], "link delete near")


def _ip(prefix, *commands):
    for command in commands:
        subprocess.run([*prefix, "ip", *command.split()], check=True)


if __name__ == "__main__":
    os.execvp("env", isolated(*sys.argv[1:]))
