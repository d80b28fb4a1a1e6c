"""The values of other libraries' arrays, tensors and buffers, where they lie."""

import functools
import re
from typing import Any

from ferrule._base.devices import is_on_gpu, on_gpu_error
from ferrule._base.lazy import loaded_class, need

__all__ = [
    "array_of",
    "device_array_of",
    "is_array",
    "is_on_gpu",
    "note_written",
    "opaque",
    "view_of",
]

# What NumPy's own memmap and matrix keep, none of which bears on their values.
_HARMLESS_ATTRIBUTES = {"_mmap", "filename", "offset", "mode", "_getitem"}
_ARRAY_HOOKS = "__array_finalize__", "__array_ufunc__", "__array_function__", "__getitem__"


def view_of(value: Any, *, writable: bool) -> object:
    """A buffer of the value's items that keeps them alive. It may be strided or broadcast."""
    if isinstance(value, loaded_class("torch", "Tensor")):
        return _pytorch().array_of(value, writable)[0]
    if isinstance(value, str):
        raise TypeError("a bytes-like object is needed, not str; use .encode()")
    if not _is_numpy(value):
        if is_on_gpu(value):
            raise on_gpu_error(value)
        if (view := _buffer_of(value)) is not None:
            if writable and view.readonly:
                raise _read_only(value)
            return view
        if not hasattr(value, "__dlpack__"):
            raise TypeError(
                f"a bytes-like object, an array or a tensor is needed, not {type(value).__name__}"
            )
    return opaque(array_of(value, writable=writable)[0])


def note_written(value: Any) -> None:
    """Lets autograd know that a tensor has changed."""
    if isinstance(value, loaded_class("torch", "Tensor")):
        _pytorch().note_written(value)


def is_array(value: Any) -> bool:
    """Whether `array_of` is the one to take or refuse it."""
    return _is_numpy(value) or hasattr(value, "__dlpack__") or is_on_gpu(value)


def array_of(value: Any, *, writable: bool) -> tuple[Any, str | None]:
    """A NumPy array over the value's memory, and the name of its dtype if NumPy lacks that."""
    if isinstance(value, loaded_class("torch", "Tensor")):
        found: tuple[Any, str | None] = _pytorch().array_of(value, writable)
        return found
    if type(value) is not loaded_class("numpy", "ndarray") and is_on_gpu(value):
        raise on_gpu_error(value)
    if _is_numpy(value):
        array, name = _plain(value, writable), None
    elif hasattr(value, "__dlpack__"):
        from ferrule._base import dlpack

        array, name = dlpack.array_of(value)
        # DLPack before 1.0 cannot say that memory is read-only.
        if writable and (view := _buffer_of(value)) is not None and view.readonly:
            raise _read_only(value)
    else:
        raise TypeError(f"a NumPy array or a tensor is needed, not {type(value).__name__}")
    if writable and not array.flags.writeable:
        raise _read_only(value)
    return array, name


def device_array_of(value: Any, *, writable: bool) -> Any:
    """A `DeviceArray`, for a value that `array_of` or `view_of` has found to be on a GPU."""
    from ferrule._base.gpu.arrays import DeviceArray

    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, loaded_class("torch", "Tensor")):
        from ferrule._base.gpu import pytorch

        return pytorch.take(value, writable)
    if isinstance(value, loaded_class("cupy", "ndarray")):
        from ferrule._base.gpu import cupy

        return cupy.take(value)
    raise TypeError(
        f"this {type(value).__name__} is in a GPU's memory, which ferrule reaches only through "
        "PyTorch and CuPy; use their from_dlpack(), or copy it to the host first"
    )


def opaque(array: Any) -> Any:
    """The same items with no meaning: any dtype then has a buffer, and copies keep every bit."""
    size = array.itemsize
    if not size:
        return need("numpy").empty(0, "u1")
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


@functools.cache
def _pytorch() -> Any:
    from ferrule._base import pytorch

    return pytorch


def _is_numpy(value: Any) -> bool:
    return isinstance(value, (loaded_class("numpy", "ndarray"), loaded_class("numpy", "generic")))


def _plain(value: Any, writable: bool) -> Any:
    if type(value) is not loaded_class("numpy", "ndarray"):
        np = need("numpy")
        if isinstance(value, np.ndarray):
            _check_subclass(value, np.ndarray)
        elif writable:
            raise _read_only(value)
        value = np.asarray(value)
    if value.dtype.hasobject:
        raise TypeError(f"an array of {value.dtype} holds only pointers; convert it first")
    if writable and value.dtype.names and _hides_fields(value):
        raise TypeError(
            "this array picks some fields of another, and whole items would overwrite the rest; "
            "use a copy"
        )
    return value


def _check_subclass(value: Any, ndarray: type) -> None:
    """Attributes that follow an array through its operations, like a unit, are part of it."""
    if isinstance(value, loaded_class("numpy.ma", "MaskedArray")):
        raise TypeError("a masked array would lose its mask; send its data and mask apart")
    kind = type(value)
    attributes = getattr(value, "__dict__", {}).keys() - _HARMLESS_ATTRIBUTES
    if (attributes or getattr(kind, "__slots__", ())) and any(
        getattr(kind, hook) is not getattr(ndarray, hook) for hook in _ARRAY_HOOKS
    ):
        raise TypeError(
            f"this {kind.__name__} carries more than its values; "
            "use numpy.asarray() if they are all that you need"
        )


def _hides_fields(array: Any) -> bool:
    whole = getattr(array.base, "dtype", None)
    return set(array.dtype.names) < set(getattr(whole, "names", None) or ())


def _buffer_of(value: Any) -> memoryview | None:
    try:
        view = memoryview(value)
    except TypeError:
        return None
    except (BufferError, ValueError):
        if hasattr(value, "__dlpack__"):  # which has dtypes that buffers lack
            return None
        raise
    # A PickleBuffer passes on the buffer of whatever it wraps.
    if view.obj is not value:
        if is_on_gpu(view.obj):
            raise on_gpu_error(view.obj)
        if _is_numpy(view.obj):
            _plain(view.obj, False)
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError("an array of objects holds only pointers; serialize the objects first")
    return view


def _read_only(value: Any) -> TypeError:
    return TypeError(f"the buffer must be writable, and this {type(value).__name__} is not")
