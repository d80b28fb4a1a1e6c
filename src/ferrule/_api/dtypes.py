"""A dtype as a value that JSON can hold, whichever library it came from, and back.

NumPy's own are as it spells them (`<f4`). Others have a byte order, a name and a size
(`<bfloat16:2`), so that they can be measured and compared without their library.
"""

import contextlib
import math
import re
import sys
from typing import Any

from ferrule._base.lazy import need

MAX_TEXT = 1 << 20
_MAX_DEPTH = 32
_NATIVE = "<" if sys.byteorder == "little" else ">"
_SIMPLE = r"[<>|]([biufcSUV][0-9]{1,10}|[mM]8(\[([1-9][0-9]{0,9})?[A-Za-z]{1,2}\])?)"
_NAMED = r"([<>|])([a-z][a-z0-9_]{0,39}):([1-9][0-9]{0,6})"


def named(name: str, size: int, native: bool = True) -> str:
    order = "|" if size == 1 else _NATIVE if native else "<>".replace(_NATIVE, "")
    return f"{order}{name}:{size}"


def describe(dtype: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise TypeError(f"the dtype is nested over {_MAX_DEPTH} deep")
    if dtype.subdtype is not None:
        return [describe(dtype.subdtype[0], depth + 1), list(dtype.subdtype[1])]
    if dtype.names is None:
        if dtype.isbuiltin == 1:
            return dtype.str
        if dtype.type.__module__.partition(".")[0] == "ml_dtypes":
            return named(dtype.type.__name__, dtype.itemsize, dtype.isnative)
        if dtype.isbuiltin == 2 or not re.fullmatch(_SIMPLE, dtype.str):
            raise TypeError(f"{dtype} is not from NumPy or ml_dtypes; view it as one that is")
        return dtype.str
    if dtype.kind != "V":
        raise TypeError(f"{dtype} is both a number and a structure; view it as one of them")
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": list(dtype.names),
        "formats": [describe(field[0], depth + 1) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [_describe_title(field[2], depth) if field[2:] else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def itemsize_of(description: Any) -> int:
    """Raises ValueError, or another error of parsing, unless an array could have this dtype."""
    if match := _match_named(description):
        return int(match[3])
    if isinstance(description, list):
        raise ValueError("its dtype is not one that an array has")
    return int(to_numpy(description).itemsize)


def same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return bool(to_numpy(one) == to_numpy(other))
    return bool(one == other)


def show(description: Any) -> str:
    if match := _match_named(description):
        return match[2] if match[1] in ("|", _NATIVE) else match[1] + match[2]
    return ascii(str(to_numpy(description)))[1:-1][:200]


def to_numpy(description: Any, depth: int = 0) -> Any:
    """NumPy would also parse objects, and more, so it sees only what `describe` can give.

    Its own sums of sizes and offsets can overflow, so they are done again here.
    """
    np = need("numpy")
    if depth > _MAX_DEPTH:
        raise ValueError("its dtype is nested too deeply")
    spec: Any
    if isinstance(description, list):
        base, shape = description
        spec = to_numpy(base, depth + 1), checked_shape(shape)
        size = spec[0].itemsize * math.prod(shape)
    elif isinstance(description, dict):
        spec = {key: description[key] for key in ("names", "offsets", "itemsize")}
        spec["formats"] = [to_numpy(item, depth + 1) for item in description["formats"]]
        spec["titles"] = [_rebuild_title(title, depth) for title in description["titles"]]
        if type(spec["names"]) is not list or len(spec["names"]) != len(spec["formats"]):
            raise ValueError("its fields lack names")
        (size,) = _sizes([spec["itemsize"]])
        for field, offset in zip(spec["formats"], _sizes(spec["offsets"]), strict=True):
            if offset + field.itemsize > size:
                raise ValueError("a field lies outside its item")
        if description["aligned"]:
            # After fields have been picked, NumPy keeps this flag on layouts that belie it.
            with contextlib.suppress(ValueError):
                spec = np.dtype(spec, align=True)
    elif match := _match_named(description):
        kind = vars(need("ml_dtypes")).get(match[2])
        if not (isinstance(kind, type) and issubclass(kind, np.generic)):
            raise _lacking("ml_dtypes", match[2])
        spec, size = np.dtype(kind), int(match[3])
        if match[1] not in ("|", _NATIVE):
            spec = spec.newbyteorder()
    elif re.fullmatch(_SIMPLE, description):
        spec = description
        size = {"U": 4}.get(spec[1], 1) * int(spec[2:].partition("[")[0])
    else:
        raise ValueError("its dtype is not one of NumPy's plain ones")
    dtype = np.dtype(spec)
    if dtype.itemsize != size:
        raise ValueError("its items are not of the size that it says")
    return dtype


def to_torch(description: Any) -> Any:
    from ferrule._base.pytorch import DTYPES

    if not isinstance(description, str) or description[0] not in ("|", _NATIVE):
        raise ValueError("its dtype is not one that a tensor has")
    match = _match_named(description)
    dtype = DTYPES.get(match[2] if match else description[1:])
    if dtype is None and match:
        raise _lacking("torch", match[2])
    if dtype is None or dtype.itemsize != itemsize_of(description):
        raise ValueError("its dtype is not one that a tensor has")
    return dtype


def checked_shape(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > 64:
        raise ValueError("it has too many dimensions")
    return _sizes(sizes)


def _sizes(values: Any) -> tuple[int, ...]:
    if type(values) is not list or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError("its shape or its offsets are not sizes")
    return tuple(values)


def _match_named(description: Any) -> re.Match[str] | None:
    return re.fullmatch(_NAMED, description) if isinstance(description, str) else None


def _lacking(package: str, name: str) -> ImportError:
    return ImportError(
        f"the installed {package} has no dtype '{name}'; upgrade it, or give into= a tensor "
        "of that dtype",
        name=package,
    )


def _describe_title(title: Any, depth: int) -> Any:
    """A title may be any object, and JSON alone would turn a tuple into a list."""
    kind = type(title)
    if title is None or kind in (str, bool, float) or (kind is int and title.bit_length() <= 64):
        return title
    if kind is bytes:
        return ["bytes", title.hex()]
    if kind in (tuple, list) and depth < _MAX_DEPTH:
        return [kind.__name__, [_describe_title(item, depth + 1) for item in title]]
    raise TypeError(f"a field's title that is this {kind.__name__} cannot be sent; use a str")


def _rebuild_title(title: Any, depth: int) -> Any:
    if not isinstance(title, list | dict):
        return title
    kind, content = title
    if kind == "bytes":
        return bytes.fromhex(content)
    if depth >= _MAX_DEPTH:
        raise ValueError("a title is nested too deeply")
    return {"tuple": tuple, "list": list}[kind](_rebuild_title(item, depth + 1) for item in content)
