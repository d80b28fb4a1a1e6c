"""Reading other libraries' tensors."""

from typing import Any

_DLPACK_HOST_DEVICES = (1, 3, 11)  # plain memory, and memory pinned by CUDA or ROCm


def is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
    return hasattr(value, "__cuda_array_interface__")
