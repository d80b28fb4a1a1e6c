"""From a tree to its description and its blocks."""

import json
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

from ferrule._api import dtypes, layouts, overlap
from ferrule._api.tree import rules
from ferrule._api.tree.blocks import Block
from ferrule._base.lazy import loaded_class, need
from ferrule._base.tensors import is_array

_LONG = 1024


def write(tree: Any) -> tuple[bytes, list[Block]]:
    msgpack = need("msgpack")
    rules.Limits().survey(tree)
    writer = _Writer()
    try:
        writer.add(tree)
    except TypeError as error:
        raise TypeError(f"{rules.show(writer.path)}: {error}") from error.__cause__
    except ValueError as error:
        raise ValueError(f"{rules.show(writer.path)}: {error}") from error.__cause__

    def big_int(number: int) -> Any:
        data = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
        return msgpack.ExtType(rules.BIG_INT, data)

    items = [writer.kinds, *writer.fields]
    packed = msgpack.packb(items, default=big_int, unicode_errors="surrogatepass")
    return rules.MAGIC + packed, writer.blocks


class _Writer:
    def __init__(self) -> None:
        self.kinds = bytearray()
        self.fields: list[Any] = []
        self.blocks: list[Block] = []
        self.path: list[Any] = []  # left as it was where an error struck
        self._limits = rules.Limits()
        self._layouts: dict[Hashable, int] = {}
        self._memory: dict[Hashable, int] = {}
        # Held, since a mapping may make its values on demand, and an id could be used again.
        self._leaves: list[Any] = []
        self._repeats: dict[Hashable, int] = {}

    def add(self, node: Any) -> None:
        kind = type(node)
        if kind in rules.PLAIN_TYPES:
            if (kind is str or kind is bytes) and len(node) >= _LONG:
                self._add_long(node)
            else:
                self.kinds.append(rules.VALUE)
                self.fields.append(node)
        elif isinstance(node, list | tuple):
            self._add_sequence(node)
        elif isinstance(node, Mapping):
            self._add_mapping(node)
        elif is_array(node):
            self._add_array(node)
        else:
            raise rules.not_a_leaf(node)

    def _add_sequence(self, node: list[Any] | tuple[Any, ...]) -> None:
        self._limits.open(len(node), len(self.path))
        children = tuple(node)  # so that the count holds, even if another thread changes it
        self.kinds.append(rules.LIST if isinstance(node, list) else rules.TUPLE)
        self.fields.append(len(children))
        self.path.append(0)
        for index, child in enumerate(children):
            self.path[-1] = index
            self.add(child)
        self.path.pop()

    def _add_mapping(self, node: Mapping[Any, Any]) -> None:
        kind, metadata = rules.DICT, None
        if isinstance(node, OrderedDict):
            # `load_state_dict` finds the version of each module there.
            metadata = getattr(node, "_metadata", None)
            kind = rules.ORDERED_DICT if metadata is None else rules.STATE_DICT
        self._limits.open(len(node) + (metadata is not None), len(self.path))
        children = dict(node.items())
        rules.check_hashes(children)
        self.kinds.append(kind)
        self.fields.append(len(children))
        for key in children:
            rules.check_key(key)
        self.fields += children
        self.path.append(None)
        for key, child in children.items():
            self.path[-1] = key
            self.add(child)
        if metadata is not None:
            self.path[-1] = None
            self.add(metadata)
        self.path.pop()

    def _add_long(self, node: str | bytes) -> None:
        if self._repeated(id(node)):
            return
        if isinstance(node, str):
            self._add_leaf(node, rules.TEXT, node)
        else:
            self._add_leaf(node, rules.BYTES, len(node))
            self.blocks.append(Block(len(node), 1, node))

    def _add_array(self, node: Any) -> None:
        if None in self.path:
            raise TypeError("an array or a tensor cannot be part of `_metadata`")
        if self._repeated(id(node)):
            return
        layout, items = layouts.take(node, writable=False)
        block = Block(layout.nbytes, layout.itemsize, layout.in_order(items))
        dtype = layout.dtype if isinstance(layout.dtype, str) else json.dumps(layout.dtype)
        if len(dtype) > dtypes.MAX_TEXT:
            raise TypeError(f"the dtype takes over {dtypes.MAX_TEXT} bytes to describe")
        spelled = dtype, layout.order, len(layout.shape), *layout.shape
        if isinstance(node, loaded_class("numpy", "generic")):
            self._add_leaf(node, rules.SCALAR, *self._layout_fields(spelled))
            self.blocks.append(block)
            return

        kind = rules.TENSOR if isinstance(node, loaded_class("torch", "Tensor")) else rules.ARRAY
        index = len(self.blocks)
        if layout.nbytes:
            index = self._memory.setdefault(overlap.identity(block.source), index)
        if index == len(self.blocks):
            self.blocks.append(block)
        elif self._repeated((kind, spelled, index)):
            return
        self._repeats[kind, spelled, index] = len(self._leaves)
        self._add_leaf(node, kind, *self._layout_fields(spelled), index)

    def _layout_fields(self, spelled: tuple[Any, ...]) -> tuple[Any, ...]:
        count = len(self._layouts)
        index = self._layouts.setdefault(spelled, count)
        return (index, *spelled) if index == count else (index,)

    def _add_leaf(self, node: Any, kind: int, *fields: Any) -> None:
        self._repeats[id(node)] = len(self._leaves)
        self._leaves.append(node)
        self.kinds.append(kind)
        self.fields += fields

    def _repeated(self, key: Hashable) -> bool:
        if (index := self._repeats.get(key)) is None:
            return False
        self.kinds.append(rules.REPEAT)
        self.fields.append(index)
        return True
