"""Compiles every .pyx under src/; those of the RDMA transport only if its headers are there.

FERRULE_RDMA=0 leaves RDMA out, and FERRULE_RDMA=1 makes missing headers an error.
FERRULE_PREBUILT=1 compiles nothing, for an editable install whose extensions are in place.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

SOURCE = Path("src")
RDMA = SOURCE / "ferrule/_transports/rdma"
HEADERS = SOURCE / "ferrule/_protocol"


def wants_rdma() -> bool:
    if (choice := os.environ.get("FERRULE_RDMA")) is not None:
        return choice != "0"
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    probe = subprocess.run(
        [*compiler, *shlex.split(os.environ.get("CFLAGS", "")), "-E", "-"],
        input=b"#include <rdma/rdma_cma.h>\n#include <infiniband/verbs.h>\n",
        capture_output=True,
        check=False,
    )
    if probe.returncode:
        print("building without RDMA: librdmacm-dev or libibverbs-dev is absent", file=sys.stderr)
    return probe.returncode == 0


def extension(path: Path) -> Extension:
    return Extension(
        ".".join(path.relative_to(SOURCE).with_suffix("").parts),
        [str(path)],
        include_dirs=[str(HEADERS)],
        depends=[str(header) for header in HEADERS.glob("*.h")],
        define_macros=[("_GNU_SOURCE", "1")],
        libraries=["rdmacm", "ibverbs"] if RDMA in path.parents else [],
        extra_compile_args=["-O2", "-g1"],
    )


rdma = wants_rdma()
paths = [path for path in sorted(SOURCE.rglob("*.pyx")) if rdma or RDMA not in path.parents]
if os.environ.get("FERRULE_PREBUILT"):
    paths = []
setup(
    ext_modules=cythonize(
        [extension(path) for path in paths],
        build_dir="build/cython",
        include_path=[str(SOURCE)],
        compiler_directives={"language_level": 3, "auto_pickle": False, "cdivision": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
