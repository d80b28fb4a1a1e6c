"""Receiving a tree into the memory of another."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ferrule._api import layouts, overlap
from ferrule._api.tree import rules
from ferrule._api.tree.blocks import Block
from ferrule._api.tree.reading import Leaf, Outline, fill
from ferrule._base.devices import is_on_device
from ferrule._base.lazy import loaded_class, need
from ferrule._base.tensors import is_array, note_written
from ferrule._progress.staging import copy_between

_COPY_STEP = 1 << 20


@dataclass(slots=True, eq=False)
class _Target:
    value: Any
    path: tuple[Any, ...]
    layout: layouts.Layout
    items: Any
    memory: Hashable  # the same for tied targets, and None for an empty one


class Destination:
    """`into` as it was when the receive began: dicts, lists, targets, and None for the rest."""

    def __init__(self, into: Any, most: int) -> None:
        self._most = most
        rules.Limits().survey(into)
        self._targets: list[_Target] = []
        self._limits = rules.Limits()
        self._path: list[Any] = []
        try:
            self._root = self._take(into)
        except TypeError as error:
            raise TypeError(f"{rules.show(self._path, 'into')}: {error}") from error.__cause__
        except ValueError as error:
            raise ValueError(f"{rules.show(self._path, 'into')}: {error}") from error.__cause__
        distinct = list({t.memory: t for t in self._targets if t.memory is not None}.values())
        if (index := overlap.find_overlap([target.items for target in distinct])) is not None:
            place = rules.show(distinct[index].path, "into")
            raise ValueError(f"{place} shares some of its memory with another leaf; use a copy")
        layouts.prepare_targets([target.items for target in distinct])

    def plan(self, description: bytes, sizes: list[int]) -> tuple[list[Any], Callable[[], Any]]:
        outline = Outline(description, sizes)
        pairs: list[tuple[Leaf, _Target]] = []
        _match(outline.root, self._root, [], pairs)
        buffers, copies = _assign(pairs)
        others = [leaf for leaf in outline.leaves if not leaf.is_array]
        new = sum(leaf.block.nbytes for leaf in others)
        if (new := new + sum(block.padding for block in outline.blocks)) > self._most:
            raise ValueError(f"its plain values have {new} bytes, over max_message_size")
        with layouts.distrusting("tree"):
            for leaf in others:
                if leaf.kind == rules.SCALAR:
                    outline.dtype_of(leaf)  # so that an ImportError leaves the message queued
        for leaf in others:
            buffers[leaf.block] = bytearray(leaf.block.nbytes)

        def finish() -> Any:
            for source, target in copies:
                _copy(source, target)
            self._note_written()
            values = {leaf: outline.value_of(leaf, buffers[leaf.block], 0) for leaf in others}
            own = (target.value for _, target in pairs)
            return fill(outline.root, lambda leaf: next(own) if leaf.is_array else values[leaf])

        targets: list[Any] = []
        for block in outline.blocks:
            if block.padding:
                targets.append(block.padding)
            targets.append(buffers[block])
        self._note_written()  # now too, for a receive that fails halfway
        return targets, finish

    def _note_written(self) -> None:
        for target in self._targets:
            note_written(target.value)

    def _take(self, node: Any) -> Any:
        if type(node) in rules.PLAIN_TYPES or isinstance(node, loaded_class("numpy", "generic")):
            return None
        if isinstance(node, list | tuple):
            self._limits.open(len(node), len(self._path))
            return [self._take_child(index, child) for index, child in enumerate(node)]
        if isinstance(node, Mapping):
            self._limits.open(len(node), len(self._path))
            return {key: self._take_child(key, child) for key, child in node.items()}
        if not is_array(node):
            raise rules.not_a_leaf(node)
        layout, items = layouts.take(node, writable=True)
        if overlap.overlaps_itself(items):
            raise ValueError("its items share memory, as those of a broadcast do; use a copy")
        memory = overlap.identity(layout.in_order(items)) if layout.nbytes else None
        self._targets.append(_Target(node, tuple(self._path), layout, items, memory))
        return self._targets[-1]

    def _take_child(self, key: Any, child: Any) -> Any:
        rules.check_key(key)
        self._path.append(key)
        taken = self._take(child)
        self._path.pop()
        return taken


def _match(sent: Any, wanted: Any, path: list[Any], pairs: list[tuple[Leaf, _Target]]) -> None:
    """Pairs arrays with their targets, in the order in which `fill` will ask for them."""
    if (role := _role(sent)) != _role(wanted):
        raise _differs(path, f"is {role} in the message, but {_role(wanted)} in `into`")
    if wanted is None:
        return
    if type(wanted) is _Target:
        if difference := sent.layout.difference(wanted.layout):
            raise _differs(path, difference)
        pairs.append((sent, wanted))
        return
    sent_keys, wanted_keys = (n if isinstance(n, dict) else range(len(n)) for n in (sent, wanted))
    for key in sent_keys:
        path.append(key)
        if key not in wanted_keys:
            raise _differs(path, "is in the message, but not in `into`")
        _match(sent[key], wanted[key], path, pairs)
        path.pop()
    if len(sent) != len(wanted):
        missing = next(key for key in wanted_keys if key not in sent_keys)
        raise _differs([*path, missing], "is in `into`, but not in the message")


def _role(node: Any) -> str:
    if type(node) is _Target or (type(node) is Leaf and node.is_array):
        return "an array"
    if isinstance(node, dict):
        return "a mapping"
    return "a sequence" if isinstance(node, list | tuple) else "a plain value"


def _assign(pairs: list[tuple[Leaf, _Target]]) -> tuple[dict[Block, Any], list[tuple[Any, Any]]]:
    """The buffer for each block, and the copies from there to its other targets."""
    buffers: dict[Block, Any] = {}
    copies = []
    owners: dict[Hashable, tuple[Block, Any, _Target]] = {}
    for leaf, target in pairs:
        if target.memory is None:
            continue
        view = leaf.layout.in_order(target.items)
        if target.memory in owners:
            block, first_view, first = owners[target.memory]
            if block is not leaf.block or overlap.identity(view) != overlap.identity(first_view):
                raise _differs(
                    target.path,
                    f"is tied to {rules.show(first.path)} in `into`, but not so in the message, "
                    "and one would overwrite the other",
                )
            continue
        owners[target.memory] = leaf.block, view, target
        if (source := buffers.setdefault(leaf.block, view)) is not view:
            copies.append((source, view))
    return buffers, copies


def _copy(source: Any, target: Any) -> None:
    """In C order, and in steps, since NumPy copies all of a source that may overlap its target."""
    if is_on_device(source) or is_on_device(target):
        copy_between(source, target)
        return
    if source.flags.c_contiguous:
        source = source.reshape(target.shape)
    elif target.flags.c_contiguous:
        target = target.reshape(source.shape)
    if source.shape == target.shape and not need("numpy").may_share_memory(source, target):
        target[...] = source
        return
    step = max(_COPY_STEP // source.itemsize, 1)
    for start in range(0, source.size, step):
        target.flat[start : start + step] = source.flat[start : start + step]


def _differs(path: Any, difference: str) -> ValueError:
    return ValueError(f"{rules.show(path)} {difference}; the message is still queued")
