"""What the kernel says about RDMA devices, read without loading rdma-core."""

import errno
import os
import socket
from typing import Any

DEVICES = "/sys/class/infiniband"
USER_DEVICES = "/sys/class/infiniband_verbs"
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # which say nothing about a device


def names() -> list[str]:
    return _listing(DEVICES)


def usable_names() -> set[str]:
    """A device that is being removed leaves this list first, and then waits for its users."""
    return {_read(f"{USER_DEVICES}/{entry}/ibdev") for entry in _listing(USER_DEVICES)} - {""}


def is_usable(name: str) -> bool:
    try:
        return name in usable_names()
    except OSError:  # a shortage
        return True


def is_near(name: str) -> bool:
    """Whether this process may run on the device's NUMA node, or nobody knows."""
    mask = _read(f"{DEVICES}/{name}/device/local_cpus").replace(",", "")
    return not mask or any(int(mask, 16) >> cpu & 1 for cpu in os.sched_getaffinity(os.getpid()))


def is_iwarp(name: str) -> bool:
    return "RNIC" in _read(f"{DEVICES}/{name}/node_type")


def is_software(name: str) -> bool:
    """Soft-RoCE and Soft-iWARP. Names prove nothing, since whoever adds a device picks one."""
    folder = f"{DEVICES}/{name}"
    return (
        os.path.exists(f"{folder}/parent")
        or _read(f"{folder}/node_desc") in ("rxe", "Software iWARP stack")
        or "/devices/virtual/" in os.path.realpath(folder)
    )


def software_passed_over(name: str) -> str:
    return (
        f"{name} is RDMA in software, which is slower than TCP; "
        'ask for it with rdma:// or transports=["rdma"]'
    )


def describe(name: str) -> dict[str, Any]:
    ports = sorted(map(int, _listing(f"{DEVICES}/{name}/ports")))
    return {
        "name": name,
        "software": is_software(name),
        "near": is_near(name),
        "ports": [_describe_port(f"{DEVICES}/{name}/ports/{port}", port) for port in ports],
    }


def _describe_port(folder: str, number: int) -> dict[str, Any]:
    entries = sorted(_listing(f"{folder}/gids"), key=int)
    gids = [gid for entry in entries if (gid := _read(f"{folder}/gids/{entry}")).strip("0:")]
    interfaces = {_read(f"{folder}/gid_attrs/ndevs/{entry}") for entry in entries} - {""}
    return {
        "number": number,
        "state": _read(f"{folder}/state").rpartition(" ")[2].lower(),
        "link_layer": _read(f"{folder}/link_layer"),
        "rate": _read(f"{folder}/rate"),
        "interfaces": sorted(interfaces),
        "addresses": list(dict.fromkeys(map(_shortened, gids))),
    }


def _shortened(gid: str) -> str:
    """On RoCE a GID is an IP address."""
    text = socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, gid))
    return text.removeprefix("::ffff:") if "." in text else text


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        return []


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(256).decode(errors="replace").strip()
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        return ""
