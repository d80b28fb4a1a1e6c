import email
import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import ferrule
from tests.package.installed import ROOT, bench, run, sources

WHEEL = Path(os.environ["FERRULE_WHEEL"])
ENVIRONMENT = Path(sys.prefix)
PACKAGE = Path(ferrule.__file__).parent


@pytest.fixture
def wheel():
    with zipfile.ZipFile(WHEEL) as archive:
        yield archive


def test_it_is_the_installed_wheel_that_runs():
    assert ENVIRONMENT in PACKAGE.parents


def test_it_is_small_and_for_glibc_2_28():
    assert WHEEL.stat().st_size < 5_000_000
    assert "-manylinux_2_28_" in WHEEL.name


def test_it_holds_the_package_its_types_and_nothing_else(wheel):
    files = (entry.filename for entry in wheel.infolist() if not entry.is_dir())
    names = {name for name in files if ".dist-info/" not in name}
    compiled = {name for name in names if name.endswith(".so")}
    assert {name.partition(".")[0] + ".pyx" for name in compiled} == sources("*.pyx")
    assert names - compiled == sources("*.py", "*.pyi") | {"ferrule/py.typed"}


def test_it_has_full_metadata_and_requires_only_msgpack(wheel):
    text = wheel.read(f"ferrule-{ferrule.__version__}.dist-info/METADATA").decode()
    metadata = email.message_from_string(text)
    assert metadata["Version"] == ferrule.__version__
    assert metadata["Requires-Python"] == ">=3.11"
    assert metadata["Summary"]
    assert "Typing :: Typed" in metadata.get_all("Classifier")
    assert metadata["Description-Content-Type"] == "text/markdown"
    assert metadata.get_payload().strip() == (ROOT / "README.md").read_text().strip()
    [required] = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert required.startswith("msgpack")


def test_every_extension_loads_with_the_rdma_core_of_the_host():
    if not Path("/usr/include/rdma/rdma_cma.h").exists():
        pytest.skip("needs the Debian package librdmacm-dev")
    modules = [name.removesuffix(".pyx").replace("/", ".") for name in sorted(sources("*.pyx"))]
    script = f"""if True:
        import sys, {", ".join(modules)}
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
        print(open("/proc/self/maps").read())
    """
    has_gil, *words = run(sys.executable, "-c", script).split()
    assert (has_gil == "False") == bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    libraries = {word for word in words if "libibverbs" in word or "librdmacm" in word}
    assert len(libraries) == 2
    assert all(path.startswith(("/usr/lib", "/lib")) for path in libraries)


def test_shm_and_tcp_run_where_rdma_core_is_absent(tmp_path):
    changed = []
    for path in shutil.copytree(PACKAGE, tmp_path / "ferrule").rglob("*.so"):
        code = path.read_bytes()
        renamed = code.replace(b"librdmacm.so", b"libabsent.so")
        renamed = renamed.replace(b"libibverbs.so", b"libmissing.so")
        if renamed != code:
            path.write_bytes(renamed)
            changed.append(str(path))
    assert changed
    assert all("/_transports/rdma/" in path for path in changed)
    reason = bench(ENVIRONMENT, PYTHONPATH=str(tmp_path))
    assert "rdma-core cannot be loaded" in reason
    assert "install librdmacm1" in reason
