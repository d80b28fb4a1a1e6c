"""Lists everything public, a line each. To record what you have added:

    python -m tests.package.surface

That never removes a line, since whatever was released is kept for good.
"""

import ast
import importlib
import inspect
import textwrap
from pathlib import Path

import ferrule
from ferrule._api.shared import MessageInfo, Stats
from ferrule._base.options import OptionArguments, Options

RECORD = Path(__file__).with_name("surface.txt")
# Programs get the other classes from a call, so their constructors are no promise.
CONSTRUCTED = {"Address", "Client", "Group", "Interface", "Messenger", "Node"}
PROTOCOLS = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__await__"}


def modules():
    package = Path(ferrule.__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def signature(function):
    """Without annotations, which each version of Python prints differently."""
    found = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in found.parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(parameters))
    return f"{text} async" if inspect.iscoroutinefunction(function) else text


def attributes_set_by(method):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def members(kind):
    """Name -> signature, for what ferrule's own classes define or set in `__init__`."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] == "ferrule":
            if inspect.isfunction(constructor := vars(base).get("__init__")):
                found |= dict.fromkeys(attributes_set_by(constructor), "")
            for name, value in vars(base).items():
                is_method = callable(value) and name not in PROTOCOLS
                found[name] = signature(value) if is_method else ""
    return {name: text for name, text in found.items() if name[0] != "_" or name in PROTOCOLS}


def describe(name, value):
    if inspect.isclass(value):
        yield name + (signature(value.__init__) if value.__name__ in CONSTRUCTED else "")
        if issubclass(value, BaseException):
            yield f"{name} derives from {', '.join(base.__name__ for base in value.__bases__)}"
        for member, text in members(value).items():
            yield f"{name}.{member}{text}"
    else:
        yield name + (signature(value) if callable(value) else "")


def lines():
    for module in modules():
        for name in getattr(module, "__all__", ()):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"option {name}" for name in OptionArguments.__annotations__)
    yield from (f"option {name} = {value!r}" for name, value in Options._field_defaults.items())
    yield from (f"stats() has {name}" for name in Stats.__annotations__)
    yield f"probe() has {', '.join(MessageInfo._fields)}"


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    everything = recorded() | set(lines())
    RECORD.write_text("".join(f"{line}\n" for line in sorted(everything)))
