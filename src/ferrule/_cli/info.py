"""`ferrule info`: what this host can do. Each transport is tried, not guessed at."""

import argparse
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import ferrule
from ferrule._base.options import Options
from ferrule._cli.failures import Failure, step
from ferrule._cli.local import local_server
from ferrule._cli.output import Report, show, size_text
from ferrule._cli.service import ECHO, TRANSPORTS, Payloads, round_trips
from ferrule._transports import rdma

_TIMEOUT = 60.0
_TRIAL_SIZE = 4 << 20  # large enough to be copied straight between the processes
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def run(given: argparse.Namespace) -> None:
    transports = {name: _try(name) for name in TRANSPORTS}
    if transports["rdma"]["usable"]:
        transports["rdma"]["reason"] = rdma.obstacle(Options())
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    report = {
        "version": ferrule.__version__,
        "python": platform.python_version(),
        "kernel": platform.release(),
        "transports": transports,
        "rdma_devices": rdma.devices(),
        "locked_memory_limit": None if limit == resource.RLIM_INFINITY else limit,
        "cross_process_copy": _cross_process_copy(transports["shm"]),
    }
    show(report, given.json, _describe)


def _try(transport: str) -> Report:
    try:
        with (
            local_server(transport, _TIMEOUT) as server,
            server.connect(ECHO) as connection,
            step("exchanging a message"),
        ):
            next(round_trips(connection, Payloads(_TRIAL_SIZE).of(_TRIAL_SIZE), _TIMEOUT))
            return {"usable": True, "reason": None, "slow_path": connection.stats()["slow_path"]}
    except Failure as failure:
        return {"usable": False, "reason": failure.reason, "slow_path": None}


def _cross_process_copy(shm: Report) -> Report:
    if not shm["usable"]:
        return {"allowed": False, "reason": "it needs shm"}
    if not shm["slow_path"]:
        return {"allowed": True, "reason": None}
    if _PTRACE_SCOPE.exists() and (scope := _PTRACE_SCOPE.read_text().strip()) != "0":
        remedy = f"kernel.yama.ptrace_scope is {scope}, and 0 would allow it"
    else:
        remedy = "a container may need --cap-add SYS_PTRACE, or seccomp to allow process_vm_readv"
    return {"allowed": False, "reason": f"large messages over shm take two copies; {remedy}"}


def _describe(report: Report) -> Iterator[str]:
    yield f"ferrule {report['version']}, Python {report['python']}, Linux {report['kernel']}"
    yield ""
    yield "Transports"
    for name, trial in report["transports"].items():
        verdict = "usable" if trial["usable"] else "not usable"
        yield f"  {name:<5} {_with_reason(verdict, trial['reason'])}"
    yield ""
    yield "RDMA devices" if report["rdma_devices"] else "RDMA devices: none"
    for device in report["rdma_devices"]:
        yield from _describe_device(device)
    yield ""
    if (limit := report["locked_memory_limit"]) is None:
        yield "Locked memory: unlimited"
    else:
        yield f"Locked memory: {size_text(limit)}; RDMA draws on it, and `ulimit -l` raises it"
    copy = report["cross_process_copy"]
    verdict = "allowed" if copy["allowed"] else "refused"
    yield f"Cross-process copy: {_with_reason(verdict, copy['reason'])}"


def _with_reason(verdict: str, reason: str | None) -> str:
    return f"{verdict}: {reason}" if reason else verdict


def _describe_device(device: Report) -> Iterator[str]:
    yield f"  {device['name']} ({'software' if device['software'] else 'hardware'})"
    for port in device["ports"]:
        facts = [port["state"], port["link_layer"], port["rate"], *port["interfaces"]]
        yield f"    port {port['number']}: {', '.join(filter(None, facts))}"
        yield f"      addresses: {', '.join(port['addresses']) or 'none'}"
    abilities = [
        name if value is True else f"{name} {value}"
        for name, value in device["abilities"].items()
        if value
    ]
    yield f"    abilities: {', '.join(abilities) or 'unknown, since it cannot be opened'}"
