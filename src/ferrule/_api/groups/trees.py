"""A tree's broadcast, as three of bytes: two sizes, the description, and the leaves."""

import array
from collections.abc import Mapping, MutableMapping
from typing import Any

from ferrule._api import trees
from ferrule._base.errors import Mismatch, ProtocolError
from ferrule._base.operation import Operation
from ferrule._connect.groups.mesh import Mesh
from ferrule._connect.groups.stores import in_thread
from ferrule._progress import waiting
from ferrule._progress.collectives import Collective
from ferrule._protocol.group_messages import Purpose
from ferrule._protocol.schedules import Kind
from ferrule._runtime.tasks import submit

_MAX_PARTS = 1 << 20
_FOREVER = float("inf")


def _flattened(parts: list[Any]) -> list[Any]:
    return [leaf for part in parts for leaf in (part if isinstance(part, list) else [part])]


def _size_of(part: Any) -> int:
    return sum(leaf.nbytes if hasattr(leaf, "nbytes") else len(leaf) for leaf in _flattened([part]))


def _update(own: Any, received: Any) -> Any:
    """Arrays have been filled already. This brings plain values up to date, where it can."""
    if not isinstance(own, Mapping | list | tuple):
        return received
    keys = own.keys() if isinstance(own, Mapping) else range(len(own))
    changed = {
        key: new for key in keys if (new := _update(own[key], received[key])) is not own[key]
    }
    if not isinstance(own, MutableMapping | list):
        return received if changed else own
    for key, new in changed.items():
        own[key] = new
    return own


class TreeBroadcast(Operation[Any]):
    """Takes its places in the order of calls at once. `run` or `start` must follow."""

    def __init__(self, mesh: Mesh, tree: Any, root: int, timeout: float | None) -> None:
        self._mesh, self._tree, self._root = mesh, tree, mesh.runner.check_rank(root, "root")
        self._parts = trees.encode(tree) if mesh.rank == root else None
        most = mesh.door.options.max_message_size
        self._plan = None if mesh.rank == root or tree is None else trees.planner(tree, most)
        self._calls: list[Collective] = []
        mesh.runner.reserve(self._calls, 3, timeout)

    def __del__(self) -> None:
        if hasattr(self, "_calls"):  # which Ctrl-C before `run` would leave holding up the rest
            self._give_up()

    def describe(self) -> str:
        return "broadcasting a tree"

    def cancel(self) -> bool:
        stopped = self._give_up()
        self.attend(_FOREVER)  # for its thread, which has nothing more to wait for
        return stopped

    def attend(self, limit: float) -> None:
        if not self.finished:
            self._mesh.runner.check_not_forked()
            waiting.wait(self, limit)

    def _give_up(self) -> bool:
        return sum(call.cancel() for call in self._calls) > 0

    def start(self) -> Operation[Any]:
        return in_thread(self.run, self)

    def run(self) -> Any:
        try:
            return self._receive() if self._parts is None else self._send(*self._parts)
        finally:
            self._give_up()
            self._tree = self._parts = self._plan = None

    def _step(self, index: int, buffers: list[Any]) -> None:
        call = self._calls[index]
        call.supply(Kind.BROADCAST, buffers, self._root, Purpose.TREE)
        call.attend(_FOREVER)
        call.result()

    def _send(self, description: bytes, *parts: Any) -> Any:
        self._step(0, [array.array("Q", [len(description), len(parts)])])
        self._step(1, [description, array.array("Q", map(_size_of, parts))])
        self._step(2, _flattened(list(parts)))
        return self._tree

    def _receive(self) -> Any:
        counts, most = array.array("Q", [0, 0]), self._mesh.door.options.max_message_size
        self._step(0, [counts])
        if counts[0] > most or counts[1] > _MAX_PARTS:
            raise ProtocolError(f"rank {self._root} described a tree that is too large")
        description, sizes = bytearray(counts[0]), array.array("Q", bytes(8 * counts[1]))
        self._step(1, [description, sizes])
        if self._plan is None:
            if sum(sizes) > most:
                raise self._mismatch(f"the tree has {sum(sizes)} bytes, over max_message_size")
            parts = list(map(bytearray, sizes))
            self._step(2, parts)
            return trees.decode([description, *parts])
        try:
            targets, finish = self._plan(bytes(description), list(sizes))
        except ValueError as error:
            text = str(error).removesuffix("; the message is still queued")
            text = text.replace("the message", "the root's").replace("`into`", "its own")
            raise self._mismatch(text) from None
        self._step(2, [bytearray(item) if type(item) is int else item for item in targets])
        return _update(self._tree, finish())

    def _mismatch(self, difference: str) -> Mismatch:
        mesh, number = self._mesh, self._calls[2].number
        text = f"rank {mesh.rank} cannot take the tree of rank {self._root}: {difference}"
        told = submit(mesh.reactor, "", lambda: mesh.break_off(text, number, mismatch=number))
        waiting.finish(told, None)
        return Mismatch(text)
