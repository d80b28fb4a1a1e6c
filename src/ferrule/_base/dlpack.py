"""A DLPack export as a NumPy array.

`numpy.from_dlpack` will not do: it refuses bfloat16 and float8, and for a null pointer it
returns uninitialized memory.
"""

import ctypes
from typing import Any

from ferrule._base.devices import DLPACK_HOST_DEVICES, on_gpu_error
from ferrule._base.lazy import need

_READ_ONLY, _COPIED = 1, 2
# Keyed by DLPack's type code, bits and lanes.
_NUMPY_DTYPES = {
    (code, 8 * size, 1): f"{kind}{size}"
    for code, kind, sizes in [
        (0, "i", (1, 2, 4, 8)),
        (1, "u", (1, 2, 4, 8)),
        (2, "f", (2, 4, 8)),
        (5, "c", (8, 16)),
        (6, "b", (1,)),
    ]
    for size in sizes
}
_OTHER_DTYPES = {
    (4, 16, 1): "bfloat16",
    (5, 32, 1): "complex32",
    (7, 8, 1): "float8_e3m4",
    (8, 8, 1): "float8_e4m3",
    (9, 8, 1): "float8_e4m3b11fnuz",
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "float4_e2m1fn_x2",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since the attributes of `pythonapi` are shared with other packages.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export:
    """The base of the array. The capsule is never marked as used, so it frees the export itself."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self.capsule = capsule
        self.__array_interface__ = interface


def array_of(value: Any) -> tuple[Any, str | None]:
    """Also gives the dtype's name if NumPy lacks it; the array's items are then opaque."""
    np = need("numpy")
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 1))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = value.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(value, f"cannot be exported ({error})") from error

    tensor, flags = _open(value, capsule)
    if tensor.device_type not in DLPACK_HOST_DEVICES:
        raise on_gpu_error(value)
    itemsize, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits or not itemsize:
        raise _refusal(value, "has items that are not whole bytes")
    if not 0 <= tensor.ndim <= 64:
        raise _refusal(value, f"has {tensor.ndim} dimensions")
    shape = tuple(tensor.shape[: tensor.ndim])
    key = tensor.code, tensor.bits, tensor.lanes
    dtype = np.dtype(_NUMPY_DTYPES.get(key, f"V{itemsize}"))
    name = None
    if key not in _NUMPY_DTYPES:
        name = _OTHER_DTYPES.get(key) or "dlpack_{}_{}_{}".format(*key)
    if 0 in shape:
        return np.empty(shape, dtype), name
    if not tensor.data:
        raise _refusal(value, "has no memory of its own, as if lazy, sharded or freed")

    strides = None
    if tensor.strides:
        strides = tuple(step * itemsize for step in tensor.strides[: tensor.ndim])
    # What is written to a copy would be lost.
    data = tensor.data + tensor.byte_offset, bool(flags & (_READ_ONLY | _COPIED))
    interface = {"version": 3, "data": data, "shape": shape, "strides": strides}
    return np.asarray(_Export(capsule, interface | {"typestr": dtype.str})), name


def _open(value: Any, capsule: object) -> tuple[_Tensor, int]:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    if _is_named(capsule, b"dltensor_versioned"):
        export = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if export.major == 1:
            return export.tensor, export.flags
    raise _refusal(value, "exports no version of DLPack that ferrule knows")


def _refusal(value: Any, fault: str) -> TypeError:
    return TypeError(f"this {type(value).__name__} {fault}; convert it to a NumPy array first")
