"""Lists, arrays and tensors of integers, as one buffer of 64-bit ones."""

import array
import itertools
from collections.abc import Set
from typing import Any

from ferrule._base import tensors
from ferrule._base.devices import OnDevice


def is_one_integer(value: Any) -> bool:
    """A tensor of one item can be used as an index too, but it is a list."""
    return bool(value.ndim == 0) if hasattr(value, "ndim") else not hasattr(value, "__iter__")


def integers(name: str, values: Any, most: int) -> Any:
    if tensors.is_array(values):
        return _from_array(name, values, most)
    if isinstance(values, str | bytes | bytearray | Set) or not hasattr(values, "__iter__"):
        raise TypeError(
            f"{name} must be a list, an array or a tensor of integers, not {type(values).__name__}"
        )
    if isinstance(values, list | tuple) and values and type(values[0]) is bool:
        raise TypeError(f"{name} must hold integers, not bool")
    try:
        result = array.array("q", itertools.islice(values, most + 1))
    except TypeError as error:
        raise TypeError(f"{name} must hold integers: {error}") from None
    except OverflowError:
        raise _out_of_range(name) from None
    _check_length(name, len(result), most)
    return result


def _from_array(name: str, values: Any, most: int) -> Any:
    try:
        items, foreign_dtype = tensors.array_of(values, writable=False)
    except OnDevice:
        on_device = tensors.device_array_of(values, writable=False)
        _check_length(name, on_device.size, most)
        items, foreign_dtype = on_device.to_host(), on_device.dtype_name
    if items.size and (foreign_dtype or items.dtype.kind not in "iu"):
        raise TypeError(f"{name} must hold integers, not {foreign_dtype or items.dtype}")
    if items.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not {items.ndim}; use ravel()")
    _check_length(name, len(items), most)
    if items.dtype.kind == "u" and items.itemsize == 8 and int(items.max(initial=0)) >> 63:
        raise _out_of_range(name)
    return items.astype("int64", order="C")


def _out_of_range(name: str) -> ValueError:
    return ValueError(f"{name} must hold integers from 0 to 2**63 - 1")


def _check_length(name: str, length: int, most: int) -> None:
    if length > most:
        raise ValueError(f"{name} has over {most} items; split the batch")
