"""A stand-in for the engine: it gathers and scatters buffers, and knows nothing of dtypes."""

import tracemalloc

import numpy as np


def gather(buffer):
    return memoryview(buffer).tobytes()


def scatter(data, buffer):
    items = np.frombuffer(buffer, "u1") if type(buffer) is bytearray else np.asarray(buffer)
    items[...] = np.frombuffer(data, items.dtype).reshape(items.shape)


def pieces(part):
    return part if type(part) is list else [part]


def size_of(part):
    return sum(memoryview(piece).nbytes for piece in pieces(part))


def carry(parts):
    assert 1 <= len(parts) <= 1024
    return [bytearray().join(map(gather, pieces(part))) for part in parts]


def land(plan, parts):
    targets, finish = plan(bytes(parts[0]), [len(part) for part in parts[1:]])
    rest, position = b"".join(parts[1:]), 0
    for target in targets:
        size = target if type(target) is int else size_of(target)
        if type(target) is not int:
            scatter(rest[position : position + size], target)
        position += size
    assert position == len(rest)
    return finish()


def returned(codec, value):
    return codec.decode(carry(codec.encode(value)))


def landed(codec, value, into):
    return land(codec.planner(into), carry(codec.encode(value)))


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def bits(value):
    """The items in C order, by a way that shares nothing with ferrule's."""
    if isinstance(value, np.ndarray):
        return value.view((np.void, value.itemsize)).tobytes() if value.nbytes else b""
    import torch

    flat = value.detach().resolve_conj().resolve_neg().reshape(-1)
    dense = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return bytes(dense.view(torch.uint8).tolist()) if dense.numel() else b""


def zeros_like(rng, array):
    """In either order, strided or not. `np.zeros` would drop the byte order of a bare `>m8`."""
    step = rng.choice([1, 2])
    memory = bytearray(array.nbytes * step)
    return np.ndarray((*array.shape, step), array.dtype, memory, order=rng.choice("CF"))[..., 0]


class Exporter:
    """Offers DLPack and nothing else."""

    def __init__(self, source, device=1):
        self.source, self.device = source, device

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0
