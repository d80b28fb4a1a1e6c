"""Compiles the .pyx files of this folder on first use, since the engine's methods are C."""

import fcntl
import functools
import hashlib
import importlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = """
from Cython.Build import cythonize
from setuptools import Extension, setup
extension = Extension(
    {name!r}, [{source!r}], include_dirs=[{include!r} + "/ferrule/_base"],
    define_macros=[("_GNU_SOURCE", "1")], extra_compile_args=["-O0"],
)
setup(ext_modules=cythonize(
    [extension], include_path=[{include!r}], build_dir="c", quiet=True,
    compiler_directives=dict(auto_pickle=False, freethreading_compatible=True),
))
"""


@functools.cache
def compiled(name):
    source = Path(__file__).with_name(f"{name}.pyx")
    layers = [ROOT / "src/ferrule" / layer for layer in ("_base", "_protocol")]
    inputs = [source, *sorted(path for layer in layers for path in layer.glob("*.pxd"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + sys.version.encode())
    folder = ROOT / "build" / f"{name}-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        if not any(folder.glob("*.so")):
            script = BUILD.format(name=name, source=str(source), include=str(ROOT / "src"))
            command = [sys.executable, "-c", script, "-q", "build_ext", "--inplace"]
            subprocess.run(command, cwd=folder, check=True)
    sys.path.append(str(folder))
    return importlib.import_module(name)
