"""What the tests in the guest share. Addresses come only from the guest's own environment."""

import contextlib
import json
import os
import resource
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import ferrule
from ferrule._runtime.reactor import get_reactor
from ferrule._runtime.tasks import Job, submit

A, B, PLAIN, PROVIDER, SCRATCH = (
    os.environ.get(f"RDMA_VM_{name}") for name in ("A", "B", "PLAIN", "PROVIDER", "SCRATCH")
)
PATIENCE = 60


def start(coroutine):
    return Job(get_reactor(), "in a test").start(coroutine)


def result(operation):
    finished = threading.Event()
    operation.add_callback(finished.set)
    assert finished.wait(PATIENCE), operation.describe()
    return operation.result()


def run(coroutine):
    return result(start(coroutine))


def call(function, *args):
    """On the service thread."""
    return result(submit(get_reactor(), "in a test", lambda: function(*args)))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def connect_to(listener, source=B, **options):
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(listener.accept, timeout=PATIENCE)
        return ferrule.connect(listener.address, source=source, **options), accepted.result()


@contextlib.contextmanager
def pair(address=f"rdma://{A}:0", **options):
    with ferrule.listen(address, **options) as listener:
        client, server = connect_to(listener, **options)
    try:
        yield client, server
    finally:
        client.abort()
        server.abort()


def await_rails(*connections, count=1):
    eventually(lambda: all(len(each.stats()["adapters"]) >= count for each in connections))


@contextlib.contextmanager
def without_windows():
    """For connections that are opened meanwhile. None may be open before."""
    from ferrule._transports.rdma import domains

    eventually(lambda: not call(lambda: get_reactor().service(domains.Domains)._shared))
    with mock.patch.object(domains, "can_share", lambda domain: False):
        yield


@contextlib.contextmanager
def locked_memory_limit(size):
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


@contextlib.contextmanager
def bytes_through(interface):
    """Yields a function that says how many have left it since."""
    counter = Path(f"/sys/class/net/{interface}/statistics/tx_bytes")
    before = int(counter.read_text())
    yield lambda: int(counter.read_text()) - before


def shell(command):
    return subprocess.run(
        command.split(), check=True, capture_output=True, text=True, timeout=PATIENCE
    ).stdout


@contextlib.contextmanager
def netem(rule, *interfaces):
    """Applies to packets that leave the guest's veth0, which is A's, or veth1, which is B's."""
    with contextlib.ExitStack() as undo:
        for interface in interfaces:
            shell(f"tc qdisc add dev {interface} root netem {rule}")
            undo.callback(shell, f"tc qdisc delete dev {interface} root")
        yield


@contextlib.contextmanager
def overflowing_network():
    """Requests from B arrive together, and the queue is too short for their answers."""
    backlog = Path("/proc/sys/net/core/netdev_max_backlog")
    usual = backlog.read_text()
    with netem("slot 500ms", "veth1"):
        backlog.write_text("100")
        try:
            yield
        finally:
            backlog.write_text(usual)


def kernel_resources():
    """How many of each thing the kernel holds, over all devices."""
    devices = json.loads(shell("rdma --json resource"))
    kinds = ("pd", "cq", "qp", "cm_id", "mr", "srq")
    return {kind: sum(device.get(kind, 0) for device in devices) for kind in kinds}


def is_listening(port):
    ids = json.loads(shell("rdma --json resource show cm_id"))
    return any(id["state"] == "LISTEN" and id["src-addr"].endswith(f":{port}") for id in ids)


@contextlib.contextmanager
def program(*command, **options):
    """A process that is killed if it outlives the block."""
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, **options
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process, status=0):
    """What it has yet to say, which has to fit in a pipe."""
    process.wait(PATIENCE)
    output = process.stdout.read()
    print(output)
    assert process.returncode == status
    return output


@contextlib.contextmanager
def spare_device():
    """A third device, which a test may delete. Yields its name and its address."""
    name, address = f"{PROVIDER}9", "192.0.2.1"
    shell("ip link add spare0 up type dummy")
    try:
        shell(f"ip address add {address}/24 dev spare0")
        shell(f"rdma link add {name} type {PROVIDER} netdev spare0")
        yield name, address
    finally:
        shell("ip link delete spare0")
