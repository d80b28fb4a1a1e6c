"""A `ferrule serve` in a second process on this host, for the length of one trial."""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator

import ferrule
from ferrule._cli.failures import Exit, Failure, reason_of, step
from ferrule._cli.service import SECRET_VARIABLE, Server

_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915
_STEP = "starting a second process"


@contextlib.contextmanager
def local_server(transport: str, timeout: float) -> Iterator[Server]:
    host = _rdma_host() if transport == "rdma" else _LOOPBACK
    # An RDMA device's address can be reached from other hosts, so that one never does without.
    secret = os.urandom(16).hex() if transport == "rdma" or _has_openssl() else None
    environment = {name: text for name, text in os.environ.items() if name != SECRET_VARIABLE}
    protection = {"secret": secret or False, "encrypt": False}
    command = ["serve", f"{host}:0", "--transport", transport, "--json", "--until-end-of-input"]
    with step(_STEP):
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ferrule", *command, "--no-encrypt"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment | ({SECRET_VARIABLE: secret} if secret else {}),
            start_new_session=True,  # Ctrl-C is for this process alone
        )
    with process:
        try:
            yield Server(_address_of(process, timeout), [transport], protection, timeout)
        finally:
            process.kill()


def _has_openssl() -> bool:
    with step(_STEP):
        try:
            ferrule.listen(f"tcp://{_LOOPBACK}:0", secret=os.urandom(16)).close()
        except ferrule.TransportUnavailable:
            return False
    return True


def _address_of(process: subprocess.Popen[bytes], timeout: float) -> str:
    assert process.stdout and process.stderr
    watchdog = threading.Timer(min(timeout, threading.TIMEOUT_MAX), process.kill)
    watchdog.daemon = True
    watchdog.start()
    line = process.stdout.readline()
    watchdog.cancel()
    try:
        first = json.loads(line)
    except ValueError:
        process.kill()
        complaints = process.stderr.read().decode(errors="replace").strip().splitlines()
        reason = complaints[-1] if complaints else f"it did not listen within {timeout:g} s"
        raise Failure(_STEP, reason) from None
    if "error" in first:
        raise Failure(_STEP, first["error"])
    return str(first["address"])


def _rdma_host() -> str:
    """An address of this host that has an RDMA device: only to such a one can RDMA bind."""
    for host in _ipv4_addresses():
        if not host.startswith("127."):
            with contextlib.suppress(OSError), ferrule.listen(f"rdma://{host}:0", secret=False):
                return host
    # Loopback binds if there is any device at all, and InfiniBand can connect through it.
    try:
        with ferrule.listen(f"rdma://{_LOOPBACK}:0", secret=False):
            return _LOOPBACK
    except OSError as error:
        reason = reason_of(error).removeprefix("RDMA is not available: ")
        raise Failure("looking for RDMA", reason, Exit.UNAVAILABLE) from None


def _ipv4_addresses() -> Iterator[str]:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has none
                answer = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                yield socket.inet_ntoa(answer[20:24])
