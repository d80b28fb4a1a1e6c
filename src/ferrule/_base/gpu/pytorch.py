"""PyTorch's CUDA tensors."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ferrule._base.gpu.arrays import DeviceArray, reporting
from ferrule._base.pytorch import dtype_of, plain, torch


class Device:
    def __init__(self, device: Any) -> None:
        self.name, self._device = str(device), device

    @functools.cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def mark(self) -> Any:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def pin(self, size: int) -> Any:
        """PyTorch keeps what is freed, so this is slow only the first time."""
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        # Only in inference mode may a tensor that was made in it be written.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):  # noqa: SIM117
            with torch.inference_mode():
                yield

    def finish(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    def transpose(self, box: Any, axes: tuple[int, ...]) -> Any:
        return box.permute(axes)

    def download(self, box: Any, host: Any) -> None:
        torch.from_numpy(host).copy_(box, non_blocking=True)

    def upload(self, box: Any, host: Any) -> None:
        box.copy_(torch.from_numpy(host), non_blocking=True)

    def gather(self, box: Any, rows: Any, host: Any) -> None:
        self.download(box.index_select(0, torch.from_numpy(rows).to(box.device)), host)

    def scatter(self, box: Any, rows: Any, host: Any) -> None:
        values = torch.from_numpy(host).to(box.device, non_blocking=True)
        box.index_copy_(0, torch.from_numpy(rows).to(box.device), values)


@functools.cache
def device_for(device: Any) -> Device:
    if device.type != "cuda":
        raise TypeError(
            f"this tensor is on {device}, and the only GPUs that ferrule knows are CUDA's; "
            "copy it to the host first"
        )
    return Device(device)


def take(value: Any, writable: bool) -> DeviceArray:
    device = device_for(value.device)
    with reporting(device):
        tensor = plain(value, writable, False)
        box = tensor.unsqueeze(-1).view(torch.uint8) if tensor.numel() else None
        dtype, name = dtype_of(tensor)
        return DeviceArray(
            device,
            box,
            device.mark(),
            address=tensor.data_ptr(),
            shape=tuple(tensor.shape),
            strides=tuple(step * tensor.itemsize for step in tensor.stride()),
            dtype=dtype,
            dtype_name=name,
        )
