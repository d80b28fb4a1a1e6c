"""Installing from source, into a new environment outside the checkout. Wheels: tests/wheel.

There is only one build, unoptimised, since compiling is most of the cost.
"""

import shutil
import sys
import tarfile

import pytest

from tests.package.installed import ROOT, bench, run, sources


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Of the checkout as it is now, less whatever was built in it."""
    folder = tmp_path_factory.mktemp("sdist")
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    copy = shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".git", *ignored))
    script = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    run(sys.executable, "-c", script, cwd=copy)
    (made,) = folder.glob("*.tar.gz")
    return made


@pytest.mark.timeout(1200)
def test_an_install_without_rdma_headers_runs_bench_and_names_them(sdist, tmp_path):
    for header in ("rdma/rdma_cma.h", "infiniband/verbs.h"):
        path = tmp_path / "include" / header
        path.parent.mkdir(parents=True)
        path.write_text("#error this header is absent\n")
    environment = tmp_path / "environment"
    python = environment / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = [sys.executable, "-m", "pip", "--no-cache-dir", "--python", python]
    run(*pip, "install", "--no-compile", sdist, CFLAGS=f"-O0 -I{tmp_path / 'include'}")

    assert run(python, "-c", "import ferrule; print(ferrule.__file__)").startswith(str(environment))
    assert "built without RDMA; install librdmacm-dev" in bench(environment)


def test_the_sdist_holds_every_source_the_manual_and_the_tests(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= {f"src/{name}" for name in sources("*.py", "*.pyi", "*.pyx", "*.pxd", "*.h")}
    assert names >= {"Makefile", "tools/make-venv", "tests/conftest.py", "docs/nodes.md"}
    assert not [name for name in names if name.endswith((".so", ".pyc")) or name == "build"]
