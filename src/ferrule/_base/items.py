"""What the items of a buffer, an array or a tensor are, and which operators they take."""

import re
import struct
import zlib
from typing import Any

from ferrule._base import tensors
from ferrule._base.lazy import loaded_class

MAX_NAME = 32
OPERATORS = "sum", "prod", "min", "max", "mean", "and", "or", "xor"
NUMBERS = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
_KINDS = {"int": "bhilqn", "uint": "BHILQNc", "float": "efd"}


def describe(value: Any) -> tuple[str, int]:
    """The name of their dtype, which is the same in every library, and their size."""
    dtype: Any = getattr(value, "dtype", None)
    if isinstance(dtype, loaded_class("torch", "dtype")):
        return str(dtype).removeprefix("torch."), dtype.itemsize
    if not isinstance(dtype, loaded_class("numpy", "dtype")):
        if not tensors.is_array(value):
            return _describe_format(memoryview(value))
        array, name = tensors.array_of(value, writable=False)
        if name is not None:
            return name, array.itemsize
        dtype = array.dtype
    return _shortened(str(dtype)), dtype.itemsize


def _describe_format(view: memoryview) -> tuple[str, int]:
    code = view.format.lstrip("@=<")
    for kind, codes in _KINDS.items():
        if len(code) == 1 and code in codes:
            return f"{kind}{8 * view.itemsize}", view.itemsize
    return "bool" if code == "?" else _shortened(view.format), view.itemsize


def _shortened(name: str) -> str:
    data = name.encode("ascii", "backslashreplace")
    if len(data) > MAX_NAME:
        data = data[: MAX_NAME - 9] + b"#" + struct.pack(">I", zlib.crc32(data)).hex().encode()
    return data.decode()


def operators_for(name: str) -> tuple[str, ...]:
    if name not in NUMBERS:
        return ()
    if name.startswith("complex"):
        return "sum", "prod", "mean"
    return OPERATORS[:5] if "float" in name else OPERATORS[:4] + OPERATORS[5:]


def refusal(name: str, operator: object) -> Exception:
    """Why these items do not take this operator."""
    if operator not in OPERATORS:
        return ValueError(f"op is one of {', '.join(OPERATORS)}, not {operator!r}")
    if allowed := operators_for(name):
        return TypeError(f"{name} has no {operator}, only {', '.join(allowed)}")
    remedy = "the machine's byte order" if re.match(r">\w+$", name) else "a dtype such as float32"
    return TypeError(f"items of {name} cannot be reduced; convert them to {remedy}")
