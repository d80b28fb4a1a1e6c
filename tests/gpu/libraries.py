"""The ways in which a test gets memory on a device. Each has `put`, `get` and `new_stream`."""

import contextlib
import functools
import importlib
import sys
import types

from tests.gpu import fake_cupy


def cupy_like(cupy):
    def delay():
        """Keeps the current stream busy, as the fake's always is."""
        if cupy is not fake_cupy:
            square = cupy.ones((4096, 4096), "f4")
            for _ in range(20):
                square @ square

    return types.SimpleNamespace(
        put=cupy.asarray,
        get=lambda array: array.get(),
        new_stream=lambda: cupy.cuda.Stream(non_blocking=True),
        delay=delay,
    )


def torch_like(torch, device):
    return types.SimpleNamespace(
        put=lambda host: torch.from_numpy(host.copy()).to(device),
        get=lambda tensor: tensor.detach().cpu().numpy().copy(),
        new_stream=lambda: torch.cuda.stream(torch.cuda.Stream()),
        delay=lambda: device == "cpu" or torch.cuda._sleep(200_000_000),
        device=device,
    )


def fake(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    monkeypatch.setattr(importlib.import_module("ferrule._base.gpu.cupy"), "cupy", fake_cupy)
    monkeypatch.setattr(fake_cupy, "hooks", [])
    fake_cupy.counts.clear()
    fake_cupy.pinned.clear()
    return cupy_like(fake_cupy)


def torch_on_host(monkeypatch):
    """Stages every tensor as if it were on a GPU, which checks the views and copies, not CUDA."""
    import torch

    from ferrule._base import pytorch
    from ferrule._base.devices import on_gpu_error
    from ferrule._base.gpu import pytorch as staged

    def refuse(value, _writable):
        raise on_gpu_error(value)

    def idle(*_, **__):
        return types.SimpleNamespace(record=lambda _: None, synchronize=lambda: None)

    monkeypatch.setattr(pytorch, "array_of", refuse)
    monkeypatch.setattr(staged, "device_for", functools.cache(staged.Device))
    monkeypatch.setattr(staged.Device, "pin", lambda _, size: torch.empty(size).byte().numpy())
    for name in "Stream", "Event", "current_stream":
        monkeypatch.setattr(torch.cuda, name, idle)
    for name in "device", "stream":
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    return torch_like(torch, "cpu")


def real_cupy(_monkeypatch):
    return cupy_like(importlib.import_module("cupy"))


def real_torch(_monkeypatch):
    return torch_like(importlib.import_module("torch"), "cuda")
