"""Mooncake listens on every interface whatever it is told, so loopback must be the only one."""

import fcntl
import os
import socket
import sys

MARK = "FERRULE_BENCH_ISOLATED"
SIOCGIFFLAGS, IFF_UP = 0x8913, 1


def has_only_loopback():
    with socket.socket() as sock:
        return [
            name
            for _, name in socket.if_nameindex()
            if fcntl.ioctl(sock, SIOCGIFFLAGS, name.encode().ljust(40, b"\0"))[16] & IFF_UP
        ] == ["lo"]


def isolate():
    """Runs this program again in a network namespace of its own, which needs no root."""
    if MARK not in os.environ:
        environment = os.environ | {MARK: "1", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        shell = "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
        command = "unshare", "--map-root-user", "--net", *shell, sys.executable, *sys.orig_argv[1:]
        os.execvpe("unshare", command, environment)
    if not has_only_loopback():
        sys.exit("this runs only in a network namespace that has loopback alone")
