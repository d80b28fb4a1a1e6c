"""Arrays and tensors with known bytes, and ways to watch memory. PyTorch is imported on demand."""

import math
import re
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.contract.fronts import payload


def array(shape, dtype="float32", seed=0):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    return np.ndarray(shape, dtype, bytearray(payload(math.prod(shape) * dtype.itemsize, seed)))


def tensor(shape, dtype="float32", seed=0):
    import torch

    dtype = getattr(torch, dtype)
    data = array((math.prod(shape) * dtype.itemsize,), "uint8", seed)
    return torch.tensor(data).view(dtype).reshape(shape).clone()


def bits(value):
    """Its items in C order. Unlike values, these tell one NaN from another."""
    if isinstance(value, np.ndarray):
        return value.view((np.void, value.itemsize)).tobytes()
    import torch

    dense = value.detach().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def peak_growth(call):
    """How far resident memory rose during the call, whoever allocated it."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return peak() - before
