"""Turns what PyTorch passes into what a `ferrule.Group` takes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

_SUM = dist.ReduceOp.SUM
_OPERATORS = {
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}
_IN_NUMPY = {
    *(torch.float16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_from_dlpack, _to_dlpack = torch._C._from_dlpack, torch._C._to_dlpack


class NoValues(Exception):
    """The tensor is meta or fake. As with PyTorch's own back ends, the call then does nothing."""


def memory_of(value: Any) -> Any:
    """The memory of a tensor or of a list of them, under another name.

    ferrule fixes the size of a storage that it is given, and tells autograd of what it writes.
    PyTorch's back ends do neither, and FSDP relies on that.
    """
    if type(value) is not Tensor:
        if isinstance(value, list):
            return [memory_of(item) for item in value]
        if value is None:
            return None
        if isinstance(value, FakeTensor):
            raise NoValues
        if hasattr(value, "trigger_wait"):  # the result of a functional collective
            return memory_of(value.trigger_wait())
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return value  # for the group to refuse, with the remedy
    if value.is_meta:
        raise NoValues
    if value.layout is not torch.strided or value.is_neg() or value.is_conj():
        return value
    if not value.data_ptr() and value.numel():
        return value
    alias = _from_dlpack(_to_dlpack(value))
    return alias.numpy() if alias.is_cpu and alias.dtype in _IN_NUMPY else alias


def only(items: Any) -> Any:
    """PyTorch wraps most arguments in a list of one, from when a process drove several GPUs."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"ferrule takes one tensor from each process, not {len(items)}")
    return items[0]


def list_of(items: Sequence[Any]) -> list[Tensor]:
    """A list with a tensor for each rank, which may itself be wrapped."""
    return list(items if not items or isinstance(items[0], Tensor) else only(items))


def rows_of(tensor: Tensor, count: int, lengths: Sequence[int] = ()) -> Any:
    """A part for each rank, cut along the first dimension. Without lengths the parts are equal."""
    if lengths:
        if len(lengths) != count or min(lengths) < 0 or (sum(lengths),) != tensor.shape[:1]:
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} cannot be split among {count} ranks "
                f"into {list(lengths)}"
            )
        return list(torch.split(tensor, list(lengths)))
    if tensor.numel() % count == 0 and tensor.is_contiguous():
        return tensor.view(count, tensor.numel() // count)
    if tensor.dim() and len(tensor) % count == 0:
        return tensor.unflatten(0, (count, len(tensor) // count))
    raise ValueError(
        f"a tensor of shape {tuple(tensor.shape)} cannot be split equally among {count} ranks"
    )


def reduction_of(opts: Any, operand: Any) -> tuple[str, Any]:
    """The operator's name and this rank's operand, which is a copy only if it had to be scaled."""
    op = opts.reduceOp
    if op == _SUM:  # which takes a sixth of the time of looking it up
        return "sum", operand
    if name := _OPERATORS.get(op.op):
        return name, operand
    if op.op != dist.ReduceOp.PREMUL_SUM:
        raise ValueError(f"ferrule has no reduction {op.op}")
    if isinstance(operand, list):
        return "sum", [part.detach() * op.factor for part in operand]
    return "sum", operand.detach() * op.factor


def options_of(kind: Any, names: str, *values: Any, **named: Any) -> Any:
    """For the short forms of a process group's methods, such as `broadcast(tensor, root)`."""
    opts, allowed = kind(), names.split()
    if len(values) > len(allowed) or named.keys() - allowed:
        raise TypeError(f"this call takes {kind.__name__}, or else {', '.join(allowed)}")
    for name, value in (*zip(allowed, values, strict=False), *named.items()):
        if value is not None:
            setattr(opts, _FIELDS[name], value)
    return opts
