"""Compiles every .pyx under src/; those of the RDMA transport only if its headers are there.

FERRULE_RDMA=0 leaves RDMA out, and FERRULE_RDMA=1 makes missing headers an error.
An -O option in CFLAGS replaces ours.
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
from setuptools.command.build_ext import build_ext

SOURCE = Path("src")
RDMA = SOURCE / "ferrule/_transports/rdma"
HEADERS = SOURCE / "ferrule/_base"
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "cdivision": True,
    "freethreading_compatible": True,
}
OPTIMIZED = ["-O2", "-g1", "-fno-plt"]
# A function that this libc lacks would otherwise be missed only at import. And sums are to round
# alike on every processor.
ALWAYS = ["-fwrapv", "-Werror=implicit-function-declaration", "-ffp-contract=off"]
LIBC = ["dl", "m", "pthread"]  # older glibc keeps these apart
VECTORIZED = HEADERS / "reductions.pyx"
CFLAGS = shlex.split(os.environ.get("CFLAGS", ""))


def wants_rdma() -> bool:
    if (choice := os.environ.get("FERRULE_RDMA")) is not None:
        return choice != "0"
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    probe = subprocess.run(
        [*compiler, *CFLAGS, "-E", "-"],
        input=b"#include <rdma/rdma_cma.h>\n#include <infiniband/verbs.h>\n",
        capture_output=True,
        check=False,
    )
    if probe.returncode:
        print("building without RDMA: librdmacm-dev or libibverbs-dev is absent", file=sys.stderr)
    return probe.returncode == 0


def extension(path: Path) -> Extension:
    optimized = [*OPTIMIZED, "-O3"] if path == VECTORIZED else OPTIMIZED
    if any(flag.startswith("-O") for flag in CFLAGS):
        optimized = []
    return Extension(
        ".".join(path.relative_to(SOURCE).with_suffix("").parts),
        [str(path)],
        include_dirs=[str(HEADERS)],
        depends=[str(header) for header in HEADERS.glob("*.h")],
        define_macros=[("_GNU_SOURCE", "1")],
        libraries=LIBC + (["rdmacm", "ibverbs"] if RDMA in path.parents else []),
        extra_compile_args=ALWAYS + optimized,
    )


def sources() -> list[Path]:
    if os.environ.get("FERRULE_PREBUILT"):
        return []
    rdma = wants_rdma()
    return [path for path in sorted(SOURCE.rglob("*.pyx")) if rdma or RDMA not in path.parents]


class BuildExtensions(build_ext):
    """Runs Cython only when something is to be compiled, not for an sdist or for metadata."""

    def run(self) -> None:
        self.parallel = len(os.sched_getaffinity(0))
        translated = cythonize(
            self.extensions,
            build_dir="build/cython",
            include_path=[str(SOURCE)],
            compiler_directives=DIRECTIVES,
            nthreads=self.parallel,
            quiet=True,
        )
        by_name = {result.name: result for result in translated}
        for ours in self.extensions:
            ours.sources, ours.depends = by_name[ours.name].sources, by_name[ours.name].depends
        super().run()


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(ext_modules=list(map(extension, sources())), cmdclass={"build_ext": BuildExtensions})
