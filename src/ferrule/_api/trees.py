"""A tree as one message: a description in msgpack, then the bytes of its leaves.

The codec is imported on first use, which keeps `import ferrule` light.
"""

from typing import Any

from ferrule._api.arrays import Plan
from ferrule._api.layouts import distrusting


def encode(value: Any) -> list[Any]:
    """A part that is a list stands for its buffers back to back."""
    from ferrule._api.tree import blocks, writing

    description, leaves = writing.write(value)
    return [description, *blocks.pack(leaves)]


def decode(parts: list[bytearray]) -> Any:
    """Arrays and tensors live in the parts, so the description never sizes an allocation."""
    from ferrule._api.tree.reading import Outline, fill

    outline = Outline(parts[0] if parts else b"", [len(part) for part in parts[1:]])
    values = {}
    with distrusting("tree"):
        for leaf in outline.leaves:
            memory = parts[1 + leaf.block.part] if leaf.block.nbytes else bytearray()
            values[leaf] = outline.value_of(leaf, memory, leaf.block.offset)
    return fill(outline.root, values.__getitem__) if values else outline.root


def planner(into: Any, most: int = 1 << 63) -> Plan:
    """`most` bounds the new memory, where the size of a message does not."""
    from ferrule._api.tree.landing import Destination

    return Destination(into, most).plan
