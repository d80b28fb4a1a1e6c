"""What needs no device: checking arguments, and saying why RDMA cannot be had."""

import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule._base.options import Options
from ferrule._transports import rdma
from ferrule._transports.rdma import passing, sysfs
from ferrule.compat import libfabric, ucx, verbs

DEMANDED = Options(transports=("rdma",))


@pytest.fixture
def devices(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "DEVICES", str(tmp_path))
    return tmp_path


def add_device(devices, name, description):
    files = {
        "node_desc": description,
        "ports/1/state": "4: ACTIVE",
        "ports/1/link_layer": "Ethernet",
        "ports/1/gids/0": "0000:0000:0000:0000:0000:ffff:c000:0201",
        "ports/1/gids/1": "0000:0000:0000:0000:0000:0000:0000:0000",
        "ports/1/gid_attrs/ndevs/0": "eth0",
    }
    for path, text in files.items():
        (devices / name / path).parent.mkdir(parents=True, exist_ok=True)
        (devices / name / path).write_text(text + "\n")


@pytest.mark.parametrize("module", [ferrule, verbs, libfabric])
def test_without_a_device_the_error_says_how_to_make_one(devices, module):
    for call in (module.listen, module.connect):
        with pytest.raises(ferrule.TransportUnavailable, match=r"no RDMA device.*rdma link add"):
            call("rdma://127.0.0.1:1")


def test_without_the_extensions_the_error_says_what_to_install(devices, monkeypatch):
    monkeypatch.setitem(sys.modules, "ferrule._transports.rdma.cm", None)
    assert "install librdmacm-dev" in rdma.obstacle(DEMANDED)


def test_software_device_has_to_be_asked_for(devices):
    add_device(devices, "fast0", "rxe")
    assert "fast0 is RDMA in software" in rdma.obstacle(Options())
    assert "software" not in (rdma.obstacle(DEMANDED) or "")
    add_device(devices, "rxe_in_name_only", "host mlx5_0")
    assert "software" not in (rdma.obstacle(Options()) or "")


def test_efa_is_named_and_is_no_adapter_beside_a_software_device(devices):
    add_device(devices, "rdmap0s6", "")
    (devices / "rdmap0s6/device").mkdir()
    (devices / "rdmap0s6/device/driver").symlink_to("../../bus/pci/drivers/efa")
    with pytest.raises(ferrule.TransportUnavailable, match="rdmap0s6: AWS's EFA has no reliable"):
        ferrule.connect("rdma://127.0.0.1:1")
    add_device(devices, "fast0", "rxe")
    assert rdma.obstacle(Options()).startswith("fast0 is RDMA in software")


FORKS_TWICE = """
import ctypes, logging, os, sys, types
from ferrule._transports.rdma import fork_check

release, status = sys.argv[1:]
answers = {"ibv_is_fork_initialized": lambda: int(status)} if status else {}
os.uname = lambda: types.SimpleNamespace(release=release)
ctypes.CDLL = lambda name: types.SimpleNamespace(**answers)
logging.basicConfig()
fork_check.warn_at_first_fork()
for _ in range(2):
    os.waitpid(os.fork() or os._exit(0), 0)
"""


@pytest.mark.parametrize(
    ("release", "status", "warnings"),
    [("5.4.0-150", "0", 1), ("5.4.0-150", "", 1), ("4.18.0-553.el8", "2", 0), ("5.12.1", "0", 0)],
)
def test_fork_is_warned_of_once_where_it_is_unsafe(release, status, warnings):
    command = [sys.executable, "-c", FORKS_TWICE, release, status]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stderr.count("RDMAV_FORK_SAFE=1") == warnings


def test_private_data_is_a_function_of_the_device_only_on_rdma():
    with pytest.raises(TypeError, match="only with rdma://"):
        ucx.connect("tcp://127.0.0.1:1", private_data=str.encode)


def test_devices_are_described_from_sysfs(devices):
    add_device(devices, "made_up0", "host mlx5_0")
    (device,) = rdma.devices()
    (port,) = device["ports"]
    assert (device["name"], device["software"], device["abilities"]) == ("made_up0", False, {})
    assert (port["state"], port["link_layer"]) == ("active", "Ethernet")
    assert (port["addresses"], port["interfaces"]) == (["192.0.2.1"], ["eth0"])


@pytest.mark.parametrize(("module", "limit"), [(ferrule, 40), (verbs, 56), (libfabric, 55)])
def test_too_much_private_data_is_refused_before_anything_else(devices, module, limit):
    with pytest.raises(ferrule.MessageTooLarge, match=f"at most {limit}"):
        module.connect("rdma://127.0.0.1:1", private_data=bytes(limit + 1))


@pytest.mark.parametrize(
    ("module", "options", "error"),
    [
        (verbs, {"retry_count": 8}, ValueError),
        (verbs, {"qp_num": 1 << 24}, ValueError),
        (verbs, {"receive_depth": 0}, ValueError),
        (verbs, {"traffic_class": 256}, ValueError),
        (ferrule, {"traffic_class": -1}, ValueError),
        (verbs, {"shared_receive_queue": "yes"}, TypeError),
        (libfabric, {"retry_count": 1}, TypeError),
    ],
)
def test_bad_option_is_named(devices, module, options, error):
    with pytest.raises(error, match=next(iter(options))):
        module.listen("127.0.0.1:0", **options)


def test_tcp_connection_opens_although_no_descriptor_is_left_to_look_for_adapters(monkeypatch):
    def exhausted():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(rdma, "obstacle", lambda options: "there is none")
    monkeypatch.setattr(passing, "_warned", False)
    monkeypatch.setattr(sysfs, "names", exhausted)
    with ferrule.listen("127.0.0.1:0") as listener, ThreadPoolExecutor() as pool:
        accepting = pool.submit(listener.accept, timeout=60)
        with ferrule.connect(listener.address, transports=["rdma", "tcp"]) as client:
            assert client.stats()["passed_over"] == {"rdma": "there is none"}
            accepting.result().close()
