"""How an array's items lie in a message: what arrays and the leaves of trees have in common."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ferrule._api import dtypes
from ferrule._base import tensors
from ferrule._base.devices import OnDevice, is_on_device
from ferrule._base.errors import ProtocolError, printable
from ferrule._base.lazy import need


class Layout(NamedTuple):
    dtype: Any  # as `dtypes.describe` gives it
    shape: tuple[int, ...]
    order: str
    itemsize: int
    nbytes: int

    def in_order(self, items: Any) -> Any:
        """A view of `items` whose C order is the order in the message."""
        return items.T if self.order == "F" else items

    def difference(self, target: "Layout") -> str | None:
        if self.shape != target.shape:
            return f"has shape {self.shape} in the message, but {target.shape} in `into`"
        if not dtypes.same(self.dtype, target.dtype):
            sent, wanted = dtypes.show(self.dtype), dtypes.show(target.dtype)
            return f"has dtype {sent} in the message, but {wanted} in `into`"
        return None

    def array(self, dtype: Any, memory: bytearray, offset: int) -> Any:
        return need("numpy").ndarray(self.shape, dtype, memory, offset, order=self.order)

    def tensor(self, dtype: Any, memory: bytearray, offset: int) -> Any:
        torch = need("torch")
        if not self.nbytes:
            return torch.empty(self.shape, dtype=dtype, device="cpu")
        count = self.nbytes // self.itemsize
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
        # Detached, since autograd restricts what may be done to a view.
        if self.order == "C":
            return flat.view(self.shape).detach()
        return flat.view(self.shape[::-1]).permute(tuple(range(len(self.shape)))[::-1]).detach()


def take(value: Any, *, writable: bool) -> tuple[Layout, Any]:
    """The layout that a value would be sent in, and an opaque view of its items."""
    try:
        array, name = tensors.array_of(value, writable=writable)
        items = None
    except OnDevice:
        array = items = tensors.device_array_of(value, writable=writable)
        name = array.dtype_name
    dtype = dtypes.describe(array.dtype) if name is None else dtypes.named(name, array.itemsize)
    flags = array.flags
    order = "F" if flags.f_contiguous and not flags.c_contiguous else "C"
    layout = Layout(dtype, array.shape, order, array.itemsize, array.nbytes)
    return layout, tensors.opaque(array) if items is None else items


def prepare_targets(targets: list[Any]) -> None:
    """Pins the memory that those on a device will need, which a plan must not wait for."""
    if on_device := [items for items in targets if is_on_device(items) and items.nbytes]:
        from ferrule._base.gpu.arrays import reserve_ring

        reserve_ring(on_device, sum(items.nbytes for items in targets))


def checked(dtype: Any, shape: Any, order: Any) -> Layout:
    """From a peer's words. Call it under `distrusting`."""
    if order not in ("C", "F"):
        raise ValueError("its order is not one that an array has")
    shape, itemsize = dtypes.checked_shape(shape), dtypes.itemsize_of(dtype)
    if math.prod(filter(None, shape)) * max(itemsize, 1) >= 2**63:
        raise ValueError("its shape is too large")
    return Layout(dtype, shape, order, itemsize, math.prod(shape) * itemsize)


@contextlib.contextmanager
def distrusting(what: str) -> Iterator[None]:
    """Whatever goes wrong in making sense of a description is the fault of its sender."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        reason = printable(f"{type(error).__name__}: {error}".encode(errors="backslashreplace"))
        raise ProtocolError(f"it sent a bad {what}: {reason}") from None
