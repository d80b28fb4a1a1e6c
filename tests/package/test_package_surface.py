import inspect
import re
from pathlib import Path

import pytest

from tests.package import surface

REFERENCE = Path(__file__).resolve().parents[2] / "docs/reference.md"
MODULES = {module.__name__: module for module in surface.modules()}
WITH_NAMES = [name for name in MODULES if name != "ferrule.compat"]  # which only holds others
ASYNCIO_TWINS = [name for name in MODULES if name.endswith(".aio")]


def test_no_public_name_or_signature_has_changed_or_gone():
    assert not sorted(surface.recorded() - set(surface.lines()))


def test_nothing_becomes_public_by_accident():
    added = sorted(set(surface.lines()) - surface.recorded())
    assert not added, "if these are meant to be kept for good, run python -m tests.package.surface"


@pytest.mark.parametrize("name", WITH_NAMES)
def test_a_public_module_lists_its_names_and_has_a_docstring(name):
    assert MODULES[name].__all__
    assert MODULES[name].__doc__


def calls(module):
    lines = (surface.describe(name, getattr(module, name)) for name in module.__all__)
    return {line.removesuffix(" async") for group in lines for line in group if ".__" not in line}


@pytest.mark.parametrize("name", ASYNCIO_TWINS)
def test_an_asyncio_module_has_the_names_and_arguments_of_its_twin(name):
    assert calls(MODULES[name]) == calls(MODULES[name.removesuffix(".aio")])


@pytest.mark.parametrize("name", sorted(set(WITH_NAMES) - set(ASYNCIO_TWINS)))
def test_the_reference_has_every_public_name_under_its_module(name):
    sections = re.split(r"^## ", REFERENCE.read_text(), flags=re.MULTILINE)
    (section,) = (text for text in sections if name in re.split(r"[ ,]+", text.partition("\n")[0]))
    written = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", section))))
    module = MODULES[name]
    public = set(module.__all__)
    for value in map(vars(module).get, module.__all__):
        if inspect.isclass(value):
            public |= surface.members(value).keys() - surface.PROTOCOLS
    if name == "ferrule":
        public |= {*surface.OptionArguments.__annotations__, *surface.Stats.__annotations__}
    assert not sorted(public - written)
