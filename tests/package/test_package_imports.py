"""What importing ferrule costs, and which of its parts may import which."""

import graphlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ferrule

PACKAGE = Path(ferrule.__file__).parent
# Each may import its own line and those above it. Whatever is not listed comes last.
LAYERS = [
    {"_base"},
    {"_protocol"},
    {"_runtime"},
    {"_transports"},
    {"_progress"},
    {"_connect"},
    {"_api"},
]
TRANSPORTS = {"rdma", "shm", "tcp"}
# `import ferrule` is to take under 60 ms, and has no room for any of these.
SLOW_TO_IMPORT = {"ctypes", "dataclasses", "inspect", "json", "socket", "ssl", "subprocess"}

PROBE = """
import os, sys

def resources():
    return [sorted(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

before, loaded = resources(), set(sys.modules)
import %s
after, loaded = resources(), sorted(set(sys.modules) - loaded)

import json
with open("/proc/self/maps") as maps:
    print(json.dumps([before, after, loaded, maps.read()]))
"""


@pytest.mark.parametrize("name", ["ferrule", "ferrule.aio"])
def test_importing_opens_nothing_and_loads_nothing_heavy(name):
    output = subprocess.check_output([sys.executable, "-c", PROBE % name])
    before, after, loaded, libraries = json.loads(output)
    assert after == before
    assert ("asyncio" in loaded) == (name == "ferrule.aio")
    assert name == "ferrule.aio" or not SLOW_TO_IMPORT.intersection(loaded)
    packages = {module.partition(".")[0] for module in loaded} - sys.stdlib_module_names
    packages -= {"_missing_stdlib_info"}  # which Python 3.15 has, and does not list
    assert {package for package in packages if "cython" not in package} == {"ferrule"}
    assert not re.search("librdmacm|libibverbs", libraries)


def imports():
    """(importer, imported) as tuples of names below `ferrule`, in Python and in Cython."""
    statement = r"^\s*(?:from (\S+) c?import (\([^)]*\)|.*)|c?import (\S+))"
    for path in PACKAGE.rglob("*.p[xy]*"):
        if path.suffix in (".py", ".pyi", ".pyx", ".pxd"):
            importer = path.relative_to(PACKAGE).with_suffix("").parts
            for module, names, whole in re.findall(statement, path.read_text(), re.MULTILINE):
                assert not module.startswith("."), f"{path} has a relative import"
                for name in re.findall(r"(\w+)(?: as \w+)?", names.partition("#")[0]) or [""]:
                    first, *imported = f"{module or whole}.{name}".split(".")
                    if first == "ferrule":
                        yield importer, tuple(imported)


def layer(parts):
    return next((rank for rank, names in enumerate(LAYERS) if parts[0] in names), len(LAYERS))


def test_each_layer_imports_only_those_below_it():
    pairs = list(imports())
    assert (("_api", "blocking"), ("_connect", "opening")) in pairs
    assert (("_progress", "channel"), ("_protocol", "session", "Session")) in pairs
    assert not [pair for pair in pairs if layer(pair[0]) < layer(pair[1])]


def test_progress_knows_no_transport():
    used = {b[1] for a, b in imports() if a[0] == "_progress" and b[0] == "_transports"}
    assert used == {"opening"}


def test_transports_never_import_each_other():
    within = {(a[1], b[1]) for a, b in imports() if a[0] == b[0] == "_transports"}
    assert ("shm", "shm") in within
    assert not [(a, b) for a, b in within if a != b and b in TRANSPORTS]


def test_the_command_needs_only_the_public_interface_except_to_describe_devices():
    used = {(a[1], b[0]) for a, b in imports() if a[0] == "_cli" and b[0] not in ("", "_cli")}
    assert used == {("info", "_base"), ("info", "_transports"), ("fabric", "_transports")}


def test_the_protocol_folder_holds_no_foreign_rules():
    names = [path.name for path in (PACKAGE / "_protocol").glob("*.p[xy]*")]
    assert "handshake.py" in names
    assert not [name for name in names if re.search("ucx|xrc|sidr|rdmacm|fabric", name)]
    classes = re.findall(r"^class (\w+)", (PACKAGE / "_protocol/rdma_headers.py").read_text(), re.M)
    assert [name for name in classes if name.endswith("Header")] == ["Header", "FerruleHeader"]


@pytest.mark.parametrize("folder", ["compat", "sidr"])
def test_nothing_imports_a_foreign_protocol(folder):
    assert {a[0] for a, b in imports() if b[0] == folder} == {folder}


def test_dask_needs_only_the_public_interface():
    assert {b[0] for a, b in imports() if a == ("dask",)} == {"aio"}


@pytest.mark.parametrize("folder", ["_connect", "compat", "sidr"])
def test_no_modules_import_each_other_in_a_circle(folder):
    """An import within a function, or only for type checking, counts too."""
    pairs = [(a, b) for a, b in imports() if a[0] == folder]
    graph = {importer: set() for importer, _ in pairs}
    for importer, imported in pairs:
        graph[importer] |= {imported, imported[:-1]} & graph.keys()
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle
