"""The sum of sparse tensors, such as an embedding's gradients."""

import math

import torch
from torch import Tensor

import ferrule
from ferrule.torch._errors import Mismatch


def allreduce(group: ferrule.Group, tensor: Tensor, op: str, timeout: float) -> None:
    """In place. Every rank gathers every entry and adds them alike, so all get the same bits."""
    if op not in ("sum", "mean"):
        raise ValueError(f"sparse tensors can be summed or averaged, but have no {op}")
    ours = tensor.detach().coalesce()
    shape, split = list(ours.shape), ours.sparse_dim()
    header = torch.tensor([ours._nnz(), split, *shape], device="cpu")
    headers = header.new_empty(group.size, len(header))
    group.allgather(header, out=headers, timeout=timeout)

    indices, values = [], []
    for rank, (count, their_split, *their_shape) in enumerate(headers.tolist()):
        if (their_split, their_shape) != (split, shape):
            raise Mismatch(
                f"rank {rank} has a sparse tensor of shape {their_shape} and sparse_dim "
                f"{their_split}, but rank {group.rank} has {shape} and {split}"
            )
        if not 0 <= count <= math.prod(shape[:split]):
            raise Mismatch(f"rank {rank} claims {count} entries in a tensor of shape {shape}")
        indices.append(ours.indices().new_empty(split, count))
        values.append(ours.values().new_empty(count, *shape[split:]))
    group.allgather(ours.indices().clone(), out=indices, timeout=timeout)
    group.allgather(ours.values().clone(), out=values, timeout=timeout)

    entries = torch.cat(indices, dim=1), torch.cat(values)
    total = torch.sparse_coo_tensor(*entries, shape, check_invariants=True).coalesce()
    with torch.no_grad():
        tensor.copy_(total / group.size if op == "mean" else total)
