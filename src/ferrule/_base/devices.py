"""Telling host memory from a device's."""

from typing import Any

DLPACK_HOST_DEVICES = (1, 3, 11)  # plain memory, and memory pinned by CUDA or ROCm


class OnDevice(TypeError):
    """Host memory was asked for. A caller that can stage catches this."""


def is_on_gpu(value: Any) -> bool:
    """One claim is enough, and the answer holds for this object only, not for its type."""
    try:
        if getattr(value, "is_cuda", None) is True or getattr(value, "is_cpu", None) is False:
            return True
        if hasattr(value, "__cuda_array_interface__"):
            return True
        ask = getattr(value, "__dlpack_device__", None)
        return ask is not None and ask()[0] not in DLPACK_HOST_DEVICES
    except Exception as error:
        raise TypeError(
            f"this {type(value).__name__} does not say where its memory is ({error}); "
            "convert it to a NumPy array"
        ) from error


def is_on_device(items: Any) -> bool:
    """For what ferrule has taken: whether it is a `DeviceArray`, and not one of NumPy's."""
    return hasattr(items, "device_address")


def on_gpu_error(value: Any) -> TypeError:
    return OnDevice(f"this {type(value).__name__} is in a GPU's memory; copy it to the host first")
