"""An array as a message of two parts: a description in JSON, and its bytes.

NumPy is imported on first use, since it is optional.
"""

import contextlib
import math
import re
import sys
from typing import TYPE_CHECKING, Any

from ferrule._base.errors import ProtocolError, printable
from ferrule._base.tensors import is_on_gpu

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MAGIC = b"\x89array1"
_MAX_DESCRIPTION = 1 << 20
_SIMPLE_DTYPE = r"[<>|]([biufcSUV][0-9]{1,10}|[mM]8(\[([1-9][0-9]{0,9})?[A-Za-z]{1,2}\])?)"


def encode(value: Any) -> list[Any]:
    import json

    import numpy as np

    array = _as_array(value)
    if array.dtype.hasobject:
        raise TypeError(f"an array of {array.dtype} holds only pointers; convert it first")
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    fields = {"dtype": _describe(array.dtype), "shape": array.shape, "order": order}
    description = _MAGIC + json.dumps(fields, separators=(",", ":")).encode()
    if len(description) > _MAX_DESCRIPTION:
        raise TypeError(f"the dtype takes over {_MAX_DESCRIPTION} bytes to describe")
    if array.nbytes == 0:
        return [description, b""]
    # As raw items, so that a copy of a structured array takes no uninitialized padding along.
    items = array.view(np.dtype((np.void, array.itemsize)))
    return [description, np.ravel(items, "F" if order == "F" else "C").view(np.uint8)]


def decode(parts: list[bytearray]) -> "NDArray[Any]":
    """The array lives in the second part, so the description never sizes an allocation."""
    import json

    import numpy as np

    if len(parts) != 2 or not parts[0].startswith(_MAGIC):
        raise ValueError("the next message is not an array; it is still queued, so use recv")
    description, data = parts
    try:
        if len(description) > _MAX_DESCRIPTION:
            raise ValueError("its description is too long")
        fields = json.loads(description[len(_MAGIC) :])
        dtype, shape, order = _rebuild(fields["dtype"]), _shape(fields["shape"]), fields["order"]
        if dtype.subdtype or order not in ("C", "F"):
            raise ValueError("its dtype or order is not one that an array has")
        if (size := math.prod(shape) * dtype.itemsize) != len(data):
            raise ValueError(f"it describes {size} bytes but has {len(data)}")
        return np.ndarray(shape, dtype, data, order=order)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"it sent a bad array: {printable(ascii(error).encode())}") from None


def _as_array(value: Any) -> "NDArray[Any]":
    import numpy as np

    name = type(value).__name__
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("a masked array would lose its mask; send its data and mask apart")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if is_on_gpu(value):
        raise TypeError(f"this {name} is in a GPU's memory; copy it to the host first")
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"send_array takes a NumPy array or a DLPack tensor, not {name}")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"this {name} cannot be read as an array: {error}") from error


def _describe(dtype: "np.dtype[Any]") -> Any:
    if dtype.subdtype is not None:
        return [_describe(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.fields is None or dtype.names is None:
        if dtype.isbuiltin == 2 or not _is_simple(dtype.str):
            raise TypeError(f"{dtype} is not one of NumPy's own dtypes; view it as one that is")
        return dtype.str
    if dtype.kind != "V":
        raise TypeError(f"{dtype} is both a number and a structure; view it as one of them")
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_describe(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def _rebuild(description: Any) -> "np.dtype[Any]":
    """NumPy would also parse objects, and more, so it sees only what `_describe` can give.

    Its own sums of sizes and offsets can overflow, so they are done again here.
    """
    import numpy as np

    spec: Any
    if isinstance(description, list):
        base, shape = description
        spec = _rebuild(base), _shape(shape)
        size = spec[0].itemsize * math.prod(shape)
    elif isinstance(description, dict):
        spec = {key: description[key] for key in ("names", "offsets", "titles", "itemsize")}
        spec["formats"] = [_rebuild(item) for item in description["formats"]]
        size = spec["itemsize"]
        for field, offset in zip(spec["formats"], _sizes(spec["offsets"]), strict=True):
            if offset + field.itemsize > size:
                raise ValueError("a field lies outside its item")
        if description["aligned"]:
            # After fields have been picked, NumPy keeps this flag on layouts that belie it.
            with contextlib.suppress(ValueError):
                spec = np.dtype(spec, align=True)
    elif _is_simple(description):
        spec = description
        size = {"U": 4}.get(spec[1], 1) * int(spec[2:].partition("[")[0])
    else:
        raise ValueError("its dtype is not one of NumPy's plain ones")
    dtype: np.dtype[Any] = np.dtype(spec)
    if dtype.itemsize != size:
        raise ValueError("its items are too large")
    return dtype


def _is_simple(text: str) -> bool:
    return re.fullmatch(_SIMPLE_DTYPE, text) is not None


def _shape(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > 64:
        raise ValueError("it has too many dimensions")
    return _sizes(sizes)


def _sizes(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("its shape or its offsets are not sizes")
    return tuple(values)
