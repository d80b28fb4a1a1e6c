"""An array as a message of two parts: a description in JSON, and its items."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ferrule._api import dtypes, layouts, overlap
from ferrule._base.tensors import note_written

if TYPE_CHECKING:
    from numpy.typing import NDArray

# From a message's first part and the sizes of the others, to where they go and what then to call.
Plan = Callable[[bytes, list[int]], tuple[list[Any], Callable[[], Any]]]

_MAGIC = b"\x89array1"


def encode(value: Any) -> list[Any]:
    import json

    layout, items = layouts.take(value, writable=False)
    fields = {"dtype": layout.dtype, "shape": layout.shape, "order": layout.order}
    description = _MAGIC + json.dumps(fields, separators=(",", ":")).encode()
    if len(description) > dtypes.MAX_TEXT:
        raise TypeError(f"the dtype takes over {dtypes.MAX_TEXT} bytes to describe")
    return [description, layout.in_order(items) if layout.nbytes else b""]


def decode(parts: list[bytearray]) -> "NDArray[Any]":
    """The array lives in the second part, so the description never sizes an allocation."""
    layout = _read(parts[0] if parts else b"", [len(part) for part in parts[1:]])
    with layouts.distrusting("array"):
        array: NDArray[Any] = layout.array(dtypes.to_numpy(layout.dtype), parts[1], 0)
    return array


def planner(into: Any) -> Plan:
    wanted, items = layouts.take(into, writable=True)
    if overlap.overlaps_itself(items):
        raise ValueError("`into` has items that share memory, as a broadcast does; use a copy")
    layouts.prepare_targets([items])

    def finish() -> Any:
        note_written(into)
        return into

    def plan(description: bytes, sizes: list[int]) -> tuple[list[Any], Callable[[], Any]]:
        layout = _read(description, sizes)
        if difference := layout.difference(wanted):
            raise ValueError(f"the array {difference}; the message is still queued")
        note_written(into)  # now too, for a receive that fails halfway
        return [layout.in_order(items)] if layout.nbytes else [], finish

    return plan


def _read(description: bytes | bytearray, sizes: list[int]) -> layouts.Layout:
    import json

    if len(sizes) != 1 or not description.startswith(_MAGIC):
        raise ValueError("the next message is not an array; it is still queued, so use recv")
    with layouts.distrusting("array"):
        if len(description) > dtypes.MAX_TEXT:
            raise ValueError("its description is too long")
        fields = json.loads(description[len(_MAGIC) :])
        layout = layouts.checked(fields["dtype"], fields["shape"], fields["order"])
        if layout.nbytes != sizes[0]:
            raise ValueError(f"it describes {layout.nbytes} bytes but has {sizes[0]}")
    return layout
