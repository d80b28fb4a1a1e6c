"""From a peer's description to an outline: the tree, with a `Leaf` for each value in a block."""

import io
import itertools
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ferrule._api import dtypes, layouts
from ferrule._api.layouts import Layout
from ferrule._api.tree import blocks, rules
from ferrule._api.tree.blocks import Block
from ferrule._base.lazy import need


@dataclass(slots=True, eq=False)
class Leaf:
    kind: int
    layout: Layout
    block: Block

    @property
    def is_array(self) -> bool:
        """Otherwise its value is immutable, and has to be copied out of its block."""
        return self.kind in (rules.ARRAY, rules.TENSOR)


class Outline:
    """Everything in it has been checked against the limits and the sizes of the parts."""

    def __init__(self, description: bytes | bytearray, sizes: list[int]) -> None:
        if not description.startswith(rules.MAGIC):
            raise ValueError("the next message is not a tree; it is still queued, so use recv")
        msgpack = need("msgpack")
        with layouts.distrusting("tree"):
            try:
                reader = _Reader(_fields(msgpack, description))
                self.root = reader.read_all()
            except (StopIteration, msgpack.OutOfData, msgpack.BufferFull):
                raise ValueError("its description is cut short") from None
            self.blocks = blocks.place(reader.blocks, sizes)
        self.leaves = [leaf for leaf in reader.repeatable if type(leaf) is Leaf]
        self._dtypes: dict[tuple[bool, int], Any] = {}

    def dtype_of(self, leaf: Leaf) -> Any:
        """As its library has it, which may raise ImportError."""
        is_tensor = leaf.kind == rules.TENSOR
        key = is_tensor, id(leaf.layout)
        if key not in self._dtypes:
            convert = dtypes.to_torch if is_tensor else dtypes.to_numpy
            self._dtypes[key] = convert(leaf.layout.dtype)
        return self._dtypes[key]

    def value_of(self, leaf: Leaf, memory: bytearray, offset: int) -> Any:
        if leaf.kind == rules.BYTES:
            return bytes(memoryview(memory)[offset : offset + leaf.block.nbytes])
        if leaf.kind == rules.TENSOR:
            return leaf.layout.tensor(self.dtype_of(leaf), memory, offset)
        array = leaf.layout.array(self.dtype_of(leaf), memory, offset)
        return array[()] if leaf.kind == rules.SCALAR else array


def fill(node: Any, value_of: Callable[[Leaf], Any]) -> Any:
    """The tree of an outline. `value_of` is called for each place of a `Leaf`, in order."""
    kind = type(node)
    if kind is Leaf:
        return value_of(node)
    if kind in rules.PLAIN_TYPES:
        return node
    if kind is list or kind is tuple:
        return kind([fill(child, value_of) for child in node])
    mapping = kind((key, fill(child, value_of)) for key, child in node.items())
    if hasattr(node, "_metadata"):
        mapping._metadata = fill(node._metadata, value_of)
    return mapping


def _fields(msgpack: Any, description: bytes | bytearray) -> Iterator[Any]:
    def extension(code: int, data: bytes) -> int:
        if code != rules.BIG_INT:
            raise ValueError("it has an extension type that a tree does not use")
        return int.from_bytes(data, "little", signed=True)

    stream = io.BytesIO(description)
    stream.seek(len(rules.MAGIC))
    unpacker = msgpack.Unpacker(
        stream,
        read_size=min(len(description), 1 << 16),
        max_buffer_size=len(description),
        max_array_len=0,
        max_map_len=0,
        ext_hook=extension,
        unicode_errors="surrogatepass",
    )
    for _ in range(unpacker.read_array_header()):
        yield unpacker.unpack()
    if len(rules.MAGIC) + unpacker.tell() != len(description):
        raise ValueError("bytes follow its description")


class _Reader:
    def __init__(self, fields: Iterator[Any]) -> None:
        self.blocks: list[Block] = []
        self.repeatable: list[Leaf | str] = []
        self._fields = fields
        rules.check_kinds(kinds := self._field(bytes))
        self._kinds: Iterator[int] = iter(kinds)
        self._limits = rules.Limits()
        self._layouts: list[Layout] = []
        self._shareable: set[Block] = set()
        self._in_metadata = 0

    def read_all(self) -> Any:
        root = self._node(0)
        for _ in itertools.chain(self._kinds, self._fields):
            raise ValueError("its description goes on after the tree")
        return root

    def _node(self, depth: int) -> Any:
        kind = next(self._kinds)
        if kind == rules.VALUE:
            value = next(self._fields)
            if type(value) not in rules.PLAIN_TYPES:
                raise ValueError("a value is not one that a tree holds")
            return value
        if kind in (rules.LIST, rules.TUPLE):
            count = self._number()
            self._limits.open(count, depth)
            children = [self._node(depth + 1) for _ in range(count)]
            return children if kind == rules.LIST else tuple(children)
        if kind in (rules.DICT, rules.ORDERED_DICT, rules.STATE_DICT):
            return self._mapping(kind, depth)
        if kind == rules.REPEAT:
            leaf = self.repeatable[self._number()]
        else:
            leaf = self._field(str) if kind == rules.TEXT else self._leaf(kind)
            self.repeatable.append(leaf)
        if self._in_metadata and isinstance(leaf, Leaf) and leaf.kind != rules.BYTES:
            raise ValueError("its metadata holds an array")
        return leaf

    def _mapping(self, kind: int, depth: int) -> Any:
        count = self._number()
        self._limits.open(count + (kind == rules.STATE_DICT), depth)
        keys = [next(self._fields) for _ in range(count)]
        for key in keys:
            rules.check_key(key)
        rules.check_hashes(keys)
        mapping: Any = {} if kind == rules.DICT else OrderedDict()
        for key in keys:
            mapping[key] = self._node(depth + 1)
        if len(mapping) != count:
            raise ValueError("a mapping has a key twice")
        if kind == rules.STATE_DICT:
            self._in_metadata += 1
            mapping._metadata = self._node(depth + 1)
            self._in_metadata -= 1
        return mapping

    def _leaf(self, kind: int) -> Leaf:
        if kind == rules.BYTES:
            size = self._number()
            layout = Layout("|u1", (size,), "C", 1, size)
        elif kind in (rules.ARRAY, rules.TENSOR, rules.SCALAR):
            layout = self._layout()
        else:
            raise ValueError("a node is of no known kind")
        if kind == rules.SCALAR and layout.shape:
            raise ValueError("a scalar has dimensions")

        leaf = Leaf(kind, layout, Block(layout.nbytes, layout.itemsize))
        if leaf.is_array and (index := self._number()) != len(self.blocks):
            # Only views may share a block: copies would multiply what a small message takes.
            leaf.block = self.blocks[index]
            if leaf.block not in self._shareable:
                raise ValueError("an array is tied to something else")
            if (leaf.block.nbytes, leaf.block.itemsize) != (layout.nbytes, layout.itemsize):
                raise ValueError("tied leaves differ in size")
        else:
            self.blocks.append(leaf.block)
            if leaf.is_array:
                self._shareable.add(leaf.block)
        return leaf

    def _layout(self) -> Layout:
        index = self._number()
        if index == len(self._layouts):
            text, order, dimensions = self._field(str), self._field(str), self._number()
            if len(text) > dtypes.MAX_TEXT or dimensions > 64:
                raise ValueError("a dtype or a shape is too long")
            shape = [self._number() for _ in range(dimensions)]
            dtype = json.loads(text) if text.startswith("{") else text
            self._layouts.append(layouts.checked(dtype, shape, order))
        return self._layouts[index]

    def _number(self) -> int:
        number: int = self._field(int)
        if not 0 <= number < 2**63:
            raise ValueError("a count, a size or an index is out of range")
        return number

    def _field(self, kind: type) -> Any:
        field = next(self._fields)
        if type(field) is not kind:
            raise ValueError(f"a field that should be {kind.__name__} is not")
        return field
