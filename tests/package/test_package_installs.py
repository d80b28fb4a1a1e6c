"""Each way to install ferrule, into a new environment outside the checkout.

There are only two builds, unoptimised and side by side, since compiling is most of the cost.
"""

import email
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ferrule

pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--no-cache-dir"]
BENCH = ["bench", "--json", "--sizes", "8,1M", "--duration", "0.01"]


def run(*command, cwd, **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FERRULE_", "GIT_", "PYTHON"))
    }
    environment = inherited | {"CFLAGS": "-O0"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fresh_copy(folder):
    """The files of the checkout as they are now, less whatever was built in it."""
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    return shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".git", *ignored))


def install(requirement, folder, **variables):
    environment = folder / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=folder)
    python = environment / "bin/python"
    run(*PIP, "--python", python, "install", "--no-compile", requirement, cwd=folder, **variables)
    return environment


def build_wheel_from_sdist(folder):
    script = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    run(sys.executable, "-c", script, cwd=fresh_copy(folder))
    (sdist,) = folder.glob("*.tar.gz")
    run(*PIP, "wheel", "--no-build-isolation", "--no-deps", "--no-index", sdist, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return sdist, wheel


def install_from_git_without_rdma_headers(folder):
    copy = fresh_copy(folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *words, cwd=copy, GIT_CONFIG_GLOBAL=os.devnull)
    for header in ("rdma/rdma_cma.h", "infiniband/verbs.h"):
        path = folder / "include" / header
        path.parent.mkdir(parents=True)
        path.write_text("#error this header is absent\n")
    return install(f"git+{copy.as_uri()}", folder, CFLAGS=f"-O0 -I{folder / 'include'}")


@pytest.fixture(scope="module")
def builds(request, tmp_path_factory):
    wanted = {name for item in request.session.items for name in getattr(item, "fixturenames", ())}
    jobs = {"archives": build_wheel_from_sdist, "from_git": install_from_git_without_rdma_headers}
    with ThreadPoolExecutor() as pool:
        yield {
            name: pool.submit(job, tmp_path_factory.mktemp(name))
            for name, job in jobs.items()
            if name in wanted
        }


@pytest.fixture
def archives(builds):
    return builds["archives"].result()


@pytest.fixture
def from_git(builds):
    if not shutil.which("git"):
        pytest.skip("needs the Debian package git")
    return builds["from_git"].result()


@pytest.fixture
def rdma_headers():
    if not Path("/usr/include/rdma/rdma_cma.h").exists():
        pytest.skip("needs the Debian package librdmacm-dev")


def bench(environment):
    """Returns why RDMA is missing, having checked that the rest ran, from this environment."""
    script = "import ferrule; print(ferrule.__file__)"
    assert run(environment / "bin/python", "-c", script, cwd="/").startswith(str(environment))
    report = json.loads(run(environment / "bin/ferrule", *BENCH, cwd="/"))
    assert {result["transport"] for result in report["results"]} >= {"shm", "tcp"}
    return report["missing"].get("rdma", "")


def sources(*patterns):
    source = ROOT / "src"
    found = (path for pattern in patterns for path in (source / "ferrule").rglob(pattern))
    return {str(path.relative_to(source)) for path in found}


def test_the_wheel_built_from_the_sdist_runs_bench(archives, tmp_path):
    assert "cannot be loaded" not in bench(install(archives[1], tmp_path))


def test_an_install_from_git_without_rdma_headers_runs_bench_and_names_them(from_git):
    assert "built without RDMA; install librdmacm-dev" in bench(from_git)


def test_a_wheel_with_rdma_runs_where_its_libraries_are_absent(rdma_headers, archives, tmp_path):
    environment = install(archives[1], tmp_path)
    changed = []
    for path in environment.glob("lib/*/site-packages/ferrule/**/*.so"):
        code = path.read_bytes()
        renamed = code.replace(b"librdmacm.so", b"libabsent.so")
        renamed = renamed.replace(b"libibverbs.so", b"libmissing.so")
        if renamed != code:
            path.write_bytes(renamed)
            changed.append(str(path))
    assert changed
    assert all("/_transports/rdma/" in path for path in changed)
    reason = bench(environment)
    assert "rdma-core cannot be loaded" in reason
    assert "install librdmacm1" in reason


def test_the_wheel_holds_the_package_its_types_and_nothing_else(rdma_headers, archives):
    with zipfile.ZipFile(archives[1]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    compiled = {name for name in names if name.endswith(".so")}
    assert {name.partition(".")[0] + ".pyx" for name in compiled} == sources("*.pyx")
    assert names - compiled == sources("*.py", "*.pyi") | {"ferrule/py.typed"}


def test_the_wheel_has_full_metadata_and_requires_only_msgpack(archives):
    folder = f"ferrule-{ferrule.__version__}.dist-info"
    with zipfile.ZipFile(archives[1]) as wheel:
        metadata = email.message_from_string(wheel.read(f"{folder}/METADATA").decode())
    assert metadata["Version"] == ferrule.__version__
    assert metadata["Requires-Python"] == ">=3.11"
    assert metadata["Summary"]
    assert "Typing :: Typed" in metadata.get_all("Classifier")
    assert metadata["Description-Content-Type"] == "text/markdown"
    assert metadata.get_payload().strip() == (ROOT / "README.md").read_text().strip()
    [required] = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert required.startswith("msgpack")


def test_the_sdist_holds_every_source_the_manual_and_the_tests(archives):
    with tarfile.open(archives[0]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names >= {f"src/{name}" for name in sources("*.py", "*.pyi", "*.pyx", "*.pxd", "*.h")}
    assert names >= {"Makefile", "tools/make-venv", "tests/conftest.py", "docs/nodes.md"}
    assert not [name for name in names if name.endswith((".so", ".pyc")) or name == "build"]
