"""Where the bytes of leaves lie in the parts after the description.

Blocks go smallest first, each aligned within its part and none split between two. Both sides
work the offsets out from the sizes, so there are none on the wire to lie about.
"""

from dataclasses import dataclass
from typing import Any

_SMALL_PART = 1 << 16
_PARTS = 1000  # which leaves room under 1,024 for the cuts between sizes
_SIZE_RATIO = 16


@dataclass(slots=True, eq=False)
class Block:
    nbytes: int
    itemsize: int
    source: Any = None
    part: int = 0
    offset: int = 0
    padding: int = 0  # before it


def pack(blocks: list[Block]) -> list[Any]:
    """A leaf keeps its whole part alive, so a large part holds few blocks, of like size."""
    queue = _in_order(blocks)
    per_part = -(-len(queue) // _PARTS)
    parts: list[list[Any]] = []
    size = count = smallest = 0
    for block in queue:
        full = count >= per_part or block.nbytes > _SIZE_RATIO * smallest
        if not parts or (full and size + block.nbytes > _SMALL_PART):
            parts.append([])
            size, count, smallest = 0, 0, block.nbytes
        if padding := _padding(size, block):
            parts[-1].append(bytes(padding))
        parts[-1].append(block.source)
        size += padding + block.nbytes
        count += 1
    return [part[0] if len(part) == 1 else part for part in parts]


def place(blocks: list[Block], sizes: list[int]) -> list[Block]:
    """Finds each in parts of these sizes, and returns those that are not empty, in order."""
    queue = _in_order(blocks)
    part = offset = 0
    for block in queue:
        block.part, block.padding = part, _padding(offset, block)
        block.offset = offset + block.padding
        offset = block.offset + block.nbytes
        if part == len(sizes) or offset > sizes[part]:
            raise ValueError("it describes more bytes than it has")
        if offset == sizes[part]:
            part, offset = part + 1, 0
    if part != len(sizes):
        raise ValueError("it has more bytes than it describes")
    return queue


def _in_order(blocks: list[Block]) -> list[Block]:
    return sorted((block for block in blocks if block.nbytes), key=lambda block: block.nbytes)


def _padding(offset: int, block: Block) -> int:
    return -offset % min(block.itemsize & -block.itemsize, 16)
