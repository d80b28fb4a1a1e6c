"""What Cython does not check: that code which may have dropped the GIL leaves Python alone."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FUNCTION = re.compile(r"^static [^\n;]*?(__pyx_(?:f|pf|gb)_\w+)\([^\n]*\{\n(.*?)^\}", re.S | re.M)
# From a call that may drop the GIL to the one that takes it back.
UNGUARDED = re.compile(r"(?:[>_](?:try_)?enter|polling_poll|dispatching_serve)\((.*?)_gil\(", re.S)
PYTHON_CALL = re.compile(r"\b(?!__Pyx_(?:RefNanny|GOTREF|GIVEREF))(?:__Pyx_|Py[A-Z_])\w+(?=\()")


def python_calls(code):
    """By function, for those that take a channel's lock."""
    functions = FUNCTION.findall(re.sub(r"/\*.*?\*/", "", code, flags=re.S))
    return {
        name: PYTHON_CALL.findall("".join(spans))
        for name, body in functions
        if (spans := UNGUARDED.findall(body))
    }


def test_the_check_finds_a_reference_count():
    code = "static int __pyx_f_a(void) {\n  t->enter(c);\n  __Pyx_DECREF(c);\n  take_gil(g);\n}"
    assert python_calls(code) == {"__pyx_f_a": ["__Pyx_DECREF"]}


@pytest.mark.unsanitized
def test_no_python_object_is_touched_while_the_gil_may_be_dropped(tmp_path):
    sources = sorted((ROOT / "src/ferrule/_progress").glob("*.pyx"))
    command = [sys.executable, "-m", "cython", "-3", "-X", "cdivision=True", "-I", ROOT / "src"]
    subprocess.run([*command, "-o", tmp_path, *sources], check=True)
    found = {}
    for generated in tmp_path.glob("*.c"):
        found |= python_calls(generated.read_text())
    assert len(found) > 15
    assert {name: calls for name, calls in found.items() if calls} == {}
