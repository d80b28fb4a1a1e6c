"""What the blocking and the asyncio group have in common: everything that does not wait.

The rest of a group's code is loaded when the first one forms, which keeps `import ferrule` light.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from ferrule._api.shared import AnyTag, OperationBase
from ferrule._base.address import Address
from ferrule._base.errors import Closed, Error, PeerLost, ProtocolError
from ferrule._base.operation import Operation, finished
from ferrule._base.options import Buffer
from ferrule._progress.channel import Channel, must_not_wait
from ferrule._progress.sends import start_send
from ferrule._progress.waiting import check_timeout
from ferrule._protocol.schedules import Kind
from ferrule._runtime import exiting
from ferrule._runtime.tasks import Job, submit

if TYPE_CHECKING:
    from ferrule._api.groups.trees import TreeBroadcast
    from ferrule._connect.groups.mesh import Mesh

T = TypeVar("T")
OperationT = TypeVar("OperationT", bound=OperationBase[Any])

TIMEOUT = 300.0
# Looking a member up in an enum takes as long as a tenth of a small call.
BARRIER, BROADCAST, ALLREDUCE, REDUCE, REDUCE_SCATTER, ALLGATHER, GATHER, SCATTER, ALLTOALL = map(
    int, Kind
)
_PLAIN = list, tuple, dict, type(None), bool, int, float, str


def is_tree(data: object) -> bool:
    return isinstance(data, _PLAIN) or (not hasattr(data, "dtype") and isinstance(data, Mapping))


class TransferBase(OperationBase[T]):
    """A send or a receive, which a break of its group cancels."""

    __slots__ = ("_mesh", "_rank")

    def __init__(self, operation: Operation[T], group: "GroupBase[Any]", rank: int) -> None:
        self._mesh, self._rank = group._mesh, rank
        super().__init__(operation, group)
        if not operation.finished:
            self._mesh.transfers.add(operation)
            if self._mesh.fate.cause:
                operation.cancel()

    def __del__(self) -> None:
        if hasattr(self, "_operation"):
            self._mesh.transfers.discard(self._operation)
            self._operation.drop()

    def _verdict(self, error: Error) -> Operation[Error] | None:
        """Finds the group's error for the connection's, if the group is to blame."""
        mesh, rank = self._mesh, getattr(self._operation, "rank", self._rank)
        if isinstance(error, Closed | PeerLost | ProtocolError):
            return submit(mesh.reactor, "", functools.partial(mesh.blame, rank))
        if (mesh.fate.cause or mesh.fate.closed) and type(error) is Error:  # it was cancelled
            return submit(mesh.reactor, "", mesh.fate.explain)
        return None


class GroupBase(Generic[OperationT]):
    _collective_class: ClassVar[Any]
    _transfer_class: ClassVar[Any]

    def _open(self, mesh: "Mesh") -> Self:
        self._runner = mesh.runner
        self._mesh = mesh  # last: if Ctrl-C comes before, the mesh is given back
        return self

    def _wrap(self, mesh: "Mesh | None") -> Any:
        if mesh is None or mesh is self._mesh:
            return mesh and self
        return object.__new__(type(self))._open(mesh)

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A program that is ending has its connections closed last of all, as a `Connection` does.
        if "_mesh" in vars(self) and not _is_finalizing() and not exiting.is_unwinding():
            self._mesh.reactor.call_soon(self._mesh.close_unattended, exiting.thread_failure())

    def __repr__(self) -> str:
        if "_mesh" not in vars(self):
            return "<ferrule group, not formed>"
        mesh = self._mesh
        names = sorted({channel.opened.stream.name for channel in mesh.channels.values()})
        over = f" over {' and '.join(names)}" if names else ""
        cause = mesh.fate.cause
        state = "closed" if mesh.fate.closed else f"broken: {cause.text}" if cause else "open"
        return f"<ferrule group: rank {mesh.rank} of {mesh.size} at {self.address}{over}, {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a group cannot be copied or sent to another process")

    @property
    def rank(self) -> int:
        """This member's, from 0."""
        return self._mesh.rank

    @property
    def size(self) -> int:
        return self._mesh.size

    @property
    def address(self) -> Address:
        """Where this member listens, for `Group.join`. The groups that come from it share that."""
        return self._mesh.door.address

    # Collectives

    def _start(
        self, kind: int, data: Any, out: Any, op: str | None, root: int, timeout: float | None
    ) -> OperationT:
        call = self._runner.start(kind, data, out, op, root, timeout)
        operation: OperationT = self._collective_class(call, self)
        return operation

    def _tree_broadcast(self, tree: Any, root: int, timeout: float | None) -> "TreeBroadcast":
        from ferrule._api.groups.trees import TreeBroadcast

        return TreeBroadcast(self._mesh, tree, root, timeout)

    def ibarrier(self, *, timeout: float | None = None) -> OperationT:
        """Starts a `barrier`."""
        return self._start(BARRIER, None, None, None, 0, timeout)

    def ibroadcast(self, data: Any, *, root: int = 0, timeout: float | None = None) -> OperationT:
        """Starts a `broadcast`. That of a tree has the tree as its result."""
        if not is_tree(data):
            return self._start(BROADCAST, data, None, None, root, timeout)
        started = self._tree_broadcast(data, root, timeout).start()
        operation: OperationT = self._collective_class(started, self)
        return operation

    def iallreduce(
        self, data: Buffer, *, op: str = "sum", out: Buffer = None, timeout: float | None = None
    ) -> OperationT:
        """Starts an `allreduce`."""
        return self._start(ALLREDUCE, data, out, op, 0, timeout)

    def ireduce(
        self,
        data: Buffer,
        *,
        op: str = "sum",
        out: Buffer = None,
        root: int = 0,
        timeout: float | None = None,
    ) -> OperationT:
        """Starts a `reduce`."""
        return self._start(REDUCE, data, out, op, root, timeout)

    def ireduce_scatter(
        self, data: Buffer, *, out: Buffer, op: str = "sum", timeout: float | None = None
    ) -> OperationT:
        """Starts a `reduce_scatter`."""
        return self._start(REDUCE_SCATTER, data, out, op, 0, timeout)

    def iallgather(self, data: Buffer, *, out: Buffer, timeout: float | None = None) -> OperationT:
        """Starts an `allgather`."""
        return self._start(ALLGATHER, data, out, None, 0, timeout)

    def igather(
        self, data: Buffer, *, out: Buffer = None, root: int = 0, timeout: float | None = None
    ) -> OperationT:
        """Starts a `gather`."""
        return self._start(GATHER, data, out, None, root, timeout)

    def iscatter(
        self, data: Buffer = None, *, out: Buffer, root: int = 0, timeout: float | None = None
    ) -> OperationT:
        """Starts a `scatter`."""
        return self._start(SCATTER, data, out, None, root, timeout)

    def ialltoall(self, data: Buffer, *, out: Buffer, timeout: float | None = None) -> OperationT:
        """Starts an `alltoall`."""
        return self._start(ALLTOALL, data, out, None, 0, timeout)

    # Between two members

    def _channel_to(self, rank: int) -> Channel:
        mesh = self._mesh
        if (rank := self._runner.check_rank(rank, "rank")) == mesh.rank:
            raise ValueError(f"rank {rank} is this member, which has no connection to itself")
        self._check_whole()
        return mesh.channels[rank]

    def _check_whole(self) -> None:
        if self._mesh.fate.cause or self._mesh.fate.closed:
            raise self._mesh.fate.explain()

    def _transfer(self, rank: int, start: Callable[..., Operation[Any]], *arguments: Any) -> Any:
        try:
            operation = start(self._channel_to(rank), *arguments)
        except (Closed, PeerLost, ProtocolError) as error:
            if self._mesh.fate.closed:
                raise
            operation = Operation()
            operation.fail(error.with_traceback(None))
        return self._transfer_class(operation, self, int(rank))

    def isend(self, data: Buffer, rank: int, *, tag: int = 0) -> OperationT:
        """Starts a `send`."""
        operation: OperationT = self._transfer(rank, start_send, data, tag)
        return operation

    def irecv_into(self, buffer: Buffer, rank: int | AnyTag, *, tag: int = 0) -> OperationT:
        """Starts a `recv_into`."""
        transfers = _transfers()
        operation: OperationT
        if isinstance(rank, AnyTag):
            self._check_whole()
            receiving = transfers.AnyReceiving(self._mesh, buffer, tag)
            operation = self._transfer_class(receiving, self, receiving.rank)
        else:
            operation = self._transfer(rank, transfers.start_receive_into, buffer, tag)
        return operation

    # Changes

    def _limit(self, timeout: float | None) -> float:
        return self._mesh.timeout if timeout is None else check_timeout(timeout)

    def _start_split(self, color: int | None, timeout: float | None) -> Operation[Any]:
        from ferrule._connect.groups.changing import start_split

        return start_split(self._mesh, color, timeout)

    def _start_shrink(
        self, exclude: Iterable[int], min_size: int | None, limit: float
    ) -> Operation[Any]:
        from ferrule._connect.groups.changing import start_shrink

        return start_shrink(self._mesh, exclude, min_size, limit)

    def _start_admit(self, limit: float) -> Operation[Any]:
        from ferrule._connect.groups.changing import start_admit

        return start_admit(self._mesh, limit)

    def _start_abort(self, reason: str) -> Operation[None]:
        if not isinstance(reason, str):
            raise TypeError(f"reason must be a string, not {type(reason).__name__}")
        if self._mesh.reactor.inherited:
            return finished()
        aborting = submit(self._mesh.reactor, "", functools.partial(self._mesh.abort, reason))
        return finished() if must_not_wait() else aborting

    def _start_close(self, failure: str | None = None, waits: bool = True) -> Operation[None]:
        mesh = self._mesh
        if mesh.fate.closed or mesh.reactor.inherited:
            return finished()
        if not waits or must_not_wait():
            mesh.reactor.call_soon(mesh.close_unattended, failure)
            return finished()
        job: Job[None] = Job(mesh.reactor, "closing the group, whose last calls are given up")
        job.at_hand = True
        return job.start(mesh.close(failure))


@functools.cache
def _transfers() -> Any:
    from ferrule._api.groups import transfers

    return transfers


def forming() -> Any:
    from ferrule._connect.groups import forming

    return forming
