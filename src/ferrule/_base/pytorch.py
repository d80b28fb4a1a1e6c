"""A PyTorch tensor's values as a NumPy array. This is imported only once a tensor has been met.

The array comes from `Tensor.numpy`, which holds the storage and fixes its size for good. An
address and a reference would not do: `resize_` would free the memory under a transfer. Nothing
holds against `share_memory_`, which moves even a storage of fixed size.
"""

from typing import Any

from ferrule._base.devices import is_on_gpu, on_gpu_error
from ferrule._base.lazy import need

need("numpy")
torch = need("torch")

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_STAND_INS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_NUMPY_CODES = {
    "bool": "b1",
    **{f"int{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": f"f{size}" for size in (2, 4, 8)},
    **{f"complex{8 * size}": f"c{size}" for size in (8, 16)},
}
_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in list(vars(torch).values())
    if isinstance(dtype, torch.dtype)
}
_NOT_IN_NUMPY = {dtype: name for dtype, name in _NAMES.items() if name not in _NUMPY_CODES}
# By NumPy's code if there is one, or else by name. A quantized dtype means nothing without a scale.
DTYPES = {
    _NUMPY_CODES.get(name, name): dtype
    for dtype, name in _NAMES.items()
    if not name.startswith(("qint", "quint"))
}
_REMEDIES = {
    "DTensor": "is sharded; use to_local() for this rank's shard, or full_tensor()",
    "ShardedTensor": "is sharded; use local_tensor() for this rank's shard, or gather()",
    "AsyncCollectiveTensor": "may still be in flight; use the result of its wait()",
    "FakeTensor": "has no values; use a real tensor",
    "MaskedTensor": "would lose its mask; use get_data() and get_mask()",
    "NestedTensor": "is ragged; use unbind() or to_padded_tensor()",
    "UninitializedTensorMixin": "has no values yet; run its module once first",
}


def array_of(value: Any, writable: bool) -> tuple[Any, str | None]:
    """Also gives the dtype's name if NumPy lacks it; the array's items are then opaque."""
    try:
        tensor = plain(value, writable, True)
        name = _NOT_IN_NUMPY.get(tensor.dtype)
        array = (tensor if name is None else tensor.view(_STAND_INS[tensor.itemsize])).numpy()
    except (RuntimeError, ValueError) as error:
        raise TypeError(
            f"this tensor cannot give its values ({error}); use a plain one, "
            "outside any transform or tracing"
        ) from error
    # NumPy allocates when it is given a null pointer, as it is under a mode that fakes tensors.
    if array.flags.owndata and array.size:
        raise TypeError("this tensor has no values while it is traced; use it outside that mode")
    return array, name


def plain(value: Any, writable: bool, on_host: bool) -> Any:
    """A dense tensor outside autograd, whose memory holds its values."""
    is_plain = type(value) is _Tensor or type(value) is _Parameter
    tensor = value if is_plain else _unwrap(value, on_host)
    _check(tensor, on_host)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise TypeError(
                "this tensor is a lazy conjugate or negation, so it cannot be written; "
                "use resolve_conj().resolve_neg()"
            )
        tensor = _resolve(tensor)
    return tensor


def dtype_of(tensor: Any) -> tuple[str, str | None]:
    """NumPy's code for its items, and the dtype's name if they are opaque to NumPy."""
    name = _NAMES[tensor.dtype]
    return (_NUMPY_CODES[name], None) if name in _NUMPY_CODES else (f"V{tensor.itemsize}", name)


def note_written(tensor: Any) -> None:
    # An inference tensor has no counter, and autograd never saves one.
    with torch._C.DisableTorchFunctionSubclass():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _unwrap(value: Any, on_host: bool) -> Any:
    kind = type(value)
    for base in kind.__mro__:
        if base.__name__ in _REMEDIES and base.__module__.startswith("torch."):
            raise TypeError(f"this {kind.__name__} {_REMEDIES[base.__name__]}")
    if kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__:
        raise TypeError(
            f"this {kind.__name__} computes its values, which need not be in its memory; "
            "convert it to a plain tensor, as by dequantize() or to_dense()"
        )
    own_operations = any(
        "__torch_function__" in vars(base) for base in kind.__mro__[: kind.__mro__.index(_Tensor)]
    )
    if own_operations and vars(value) and not isinstance(value, _Parameter):
        raise TypeError(
            f"this {kind.__name__} carries more than its values; "
            "use as_subclass(torch.Tensor) if they are all that you need"
        )
    with torch._C.DisableTorchFunctionSubclass():
        if on_host and not value.is_meta and is_on_gpu(value):
            raise on_gpu_error(value)
        return _Tensor.detach(value)


def _check(tensor: Any, on_host: bool) -> None:
    if on_host and not tensor.is_cpu:
        if tensor.is_meta:
            raise TypeError("a meta tensor has no values; use to_empty() on its module and load it")
        raise on_gpu_error(tensor)
    if tensor.is_nested:
        raise TypeError(f"a nested tensor {_REMEDIES['NestedTensor']}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"a tensor of layout {tensor.layout} is not dense; use to_dense()")
    if tensor.is_quantized:
        raise TypeError("a quantized tensor would lose its scale; use dequantize() or int_repr()")
    if tensor._is_zerotensor():
        raise TypeError("this tensor is a zero with no memory; use clone()")
    if count := tensor.numel():
        storage = tensor.untyped_storage()
        end = tensor.storage_offset() + (count if tensor.is_contiguous() else _span(tensor))
        if end * tensor.itemsize > storage.nbytes() or not storage.data_ptr():
            raise TypeError(
                "this tensor's storage has been freed or shrunk; use it while it is allocated, "
                "as after FSDP's unshard()"
            )


def _span(tensor: Any) -> int:
    """The items from its first to its last. PyTorch has no negative strides."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _resolve(tensor: Any) -> Any:
    """Copies its items or the memory that they lie in, whichever is less."""
    if not tensor.numel():
        return tensor.new_empty(tensor.shape)
    if tensor.numel() <= (span := _span(tensor)):
        return tensor.resolve_conj().resolve_neg()
    memory = tensor.as_strided((span,), (1,)).resolve_conj().resolve_neg()
    return memory.as_strided(tensor.shape, tensor.stride())
