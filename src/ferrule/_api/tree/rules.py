"""What a tree may hold, and how its description spells that.

The description is `MAGIC` and one flat msgpack array. Its first item has a byte for each node,
parents first, and the others are the nodes' fields in that order. Nothing in it nests, since
msgpack allocates each nested array at whatever length it claims.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

MAGIC = b"\x89tree1"
MAX_DEPTH = 64
MAX_LEAVES = 1_000_000
BIG_INT = 0  # msgpack's extension type, holding little-endian two's complement
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})

# A count, and for a mapping its keys. The children follow.
LIST, TUPLE, DICT, ORDERED_DICT = b"ltdo"
STATE_DICT = ord("m")  # an ordered dict with a further child, its `_metadata`
VALUE = ord("v")  # the value itself
TEXT = ord("w")  # the same for a long str, which a REPEAT can name
ARRAY, TENSOR = b"ap"  # a layout and a block
SCALAR = ord("s")  # a NumPy scalar: a layout
BYTES = ord("b")  # long bytes: the size
REPEAT = ord("r")  # the index of an earlier TEXT, ARRAY, TENSOR, SCALAR or BYTES

_MAX_EQUAL_HASHES = 256
_BUILT_IN_CONTAINERS = frozenset({list, tuple, dict, OrderedDict})


class Limits:
    """Counts leaves as their containers open, so that too many are refused before they are read.

    An empty container counts as a leaf.
    """

    def __init__(self) -> None:
        self._leaves = 1

    def open(self, children: int, depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise ValueError(f"the tree is over {MAX_DEPTH} deep, or contains itself")
        if children:
            self._leaves += children - 1
            if self._leaves > MAX_LEAVES:
                raise ValueError(f"the tree has over {MAX_LEAVES:,} leaves")

    def survey(self, node: Any, depth: int = 0) -> None:
        """Counts ahead, since an array costs far more to take than to count.

        Other mappings may make their values on demand, so they are counted as they are taken.
        """
        if type(node) in _BUILT_IN_CONTAINERS:
            self.open(len(node), depth)
            for child in tuple(node.values()) if isinstance(node, dict) else node:
                if type(child) in _BUILT_IN_CONTAINERS:
                    self.survey(child, depth + 1)


def check_kinds(kinds: bytes) -> None:
    """The receiver's way to count ahead."""
    containers = sum(map(kinds.count, (LIST, TUPLE, DICT, ORDERED_DICT, STATE_DICT)))
    Limits().open(len(kinds) - containers, 0)


def check_hashes(keys: Collection[Any]) -> None:
    """Integers can be chosen to collide, and a dict of them then takes quadratic time."""
    if len(keys) > _MAX_EQUAL_HASHES:
        hashes = Counter(hash(key) for key in keys if type(key) is int and key.bit_length() > 60)
        if max(hashes.values(), default=0) > _MAX_EQUAL_HASHES:
            raise ValueError(f"over {_MAX_EQUAL_HASHES} keys of one mapping have the same hash")


def check_key(key: Any) -> None:
    if type(key) is not str and type(key) is not int:
        raise TypeError(f"a key must be a str or an int, not {type(key).__name__}")


def not_a_leaf(value: Any) -> TypeError:
    return TypeError(
        "a leaf must be None, a bool, int, float, str or bytes, an array or a tensor, "
        f"not {type(value).__name__}"
    )


def show(path: Iterable[Any], root: str = "tree") -> str:
    """The keys may be a peer's."""
    return root + "".join("._metadata" if key is None else f"[{_show_key(key)}]" for key in path)


def _show_key(key: str | int) -> str:
    if isinstance(key, int):
        return str(key) if key.bit_length() <= 256 else f"an int of {key.bit_length()} bits"
    text = repr(key[:200])  # which escapes what cannot be printed
    return text + "..." if len(key) > 200 else text
