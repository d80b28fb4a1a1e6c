"""The group of `ferrule.aio`. Each call promises what its blocking twin does.

Cancelling a task that is in a collective breaks the group.
"""

from collections.abc import Generator, Iterable
from typing import Any, Self, TypeVar, Unpack

from ferrule._api.asynchronous import Operation, Started
from ferrule._api.closing import AsyncClosing
from ferrule._api.entering import Entering
from ferrule._api.groups import shared
from ferrule._api.groups.shared import TIMEOUT, GroupBase, TransferBase, forming, is_tree
from ferrule._api.shared import AnyTag
from ferrule._base.address import AddressLike
from ferrule._base.errors import Error
from ferrule._base.options import CLOSE_TIMEOUT, Buffer, OptionArguments
from ferrule._progress.awaiting import finish, run
from ferrule._progress.waiting import check_timeout

T = TypeVar("T")


class _Transfer(TransferBase[T], Operation[T]):
    __slots__ = ()

    async def wait(self, *, timeout: float | None = None) -> T:
        try:
            return await super().wait(timeout=timeout)
        except Error as error:
            raise await self._blamed(error) from None
        finally:
            del self  # or a traceback would keep a dropped receive taking messages

    async def finish(self, limit: float) -> T:
        try:
            return await finish(self._operation, limit)
        except Error as error:
            raise await self._blamed(error) from None

    async def _blamed(self, error: Error) -> Error:
        return error if (verdict := self._verdict(error)) is None else await finish(verdict, None)


class Group(GroupBase[Operation[Any]], AsyncClosing):
    """Processes that make the same collective calls. It forms by `await` or `async with`."""

    _collective_class, _transfer_class = Operation, _Transfer

    def __init__(
        self,
        address: AddressLike | None = None,
        *,
        rank: int,
        size: int,
        store: Any = None,
        host: str | None = None,
        timeout: float | None = TIMEOUT,
        **options: Unpack[OptionArguments],
    ) -> None:
        self._arguments = address, rank, size, store, host, check_timeout(timeout), options

    def __getattr__(self, name: str) -> Any:
        if name in ("_mesh", "_runner"):
            raise Error("this group has not formed; await it, or use it in `async with`")
        raise AttributeError(f"'Group' object has no attribute {name!r}")

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if "_mesh" not in vars(self):
            arguments = self._arguments
            self._open(await run(forming().start_forming, *arguments, timeout=arguments[5]))
        return self

    @classmethod
    def join(
        cls,
        address: AddressLike,
        *,
        timeout: float | None = TIMEOUT,
        **options: Unpack[OptionArguments],
    ) -> Entering[Self]:
        """Dials the `address` of any member, and waits until its group calls `admit`."""

        async def join() -> Self:
            arguments = address, check_timeout(timeout), options
            mesh = await run(forming().start_joining, *arguments, timeout=timeout)
            return object.__new__(cls)._open(mesh)

        return Entering(join())

    async def _run(
        self, kind: int, data: Any, out: Any, op: str | None, root: int, timeout: float | None
    ) -> None:
        await finish(self._runner.start(kind, data, out, op, root, timeout, True), None)

    async def barrier(self, *, timeout: float | None = None) -> None:
        """Returns once every member has called it."""
        await self._run(shared.BARRIER, None, None, None, 0, timeout)

    async def broadcast(self, data: T, *, root: int = 0, timeout: float | None = None) -> T:
        """Gives `data`, which may be a tree, the root's values, and returns it."""
        if is_tree(data):
            tree: T = await finish(self._tree_broadcast(data, root, timeout).start(), None)
            return tree
        await self._run(shared.BROADCAST, data, None, None, root, timeout)
        return data

    async def allreduce(
        self, data: Buffer, *, op: str = "sum", out: Buffer = None, timeout: float | None = None
    ) -> None:
        """Combines the members' `data`, item by item, in `out` or else in place."""
        await self._run(shared.ALLREDUCE, data, out, op, 0, timeout)

    async def reduce(
        self,
        data: Buffer,
        *,
        op: str = "sum",
        out: Buffer = None,
        root: int = 0,
        timeout: float | None = None,
    ) -> None:
        """As `allreduce`, but only the root gets the result."""
        await self._run(shared.REDUCE, data, out, op, root, timeout)

    async def reduce_scatter(
        self, data: Buffer, *, out: Buffer, op: str = "sum", timeout: float | None = None
    ) -> None:
        """`data` has a row for each rank, which gets the members' rows for it, combined."""
        await self._run(shared.REDUCE_SCATTER, data, out, op, 0, timeout)

    async def allgather(self, data: Buffer, *, out: Buffer, timeout: float | None = None) -> None:
        """Each row of `out` gets the `data` of that rank."""
        await self._run(shared.ALLGATHER, data, out, None, 0, timeout)

    async def gather(
        self, data: Buffer, *, out: Buffer = None, root: int = 0, timeout: float | None = None
    ) -> None:
        """As `allgather`, but only the root has an `out`."""
        await self._run(shared.GATHER, data, out, None, root, timeout)

    async def scatter(
        self, data: Buffer = None, *, out: Buffer, root: int = 0, timeout: float | None = None
    ) -> None:
        """Each rank gets its row of the root's `data`."""
        await self._run(shared.SCATTER, data, out, None, root, timeout)

    async def alltoall(self, data: Buffer, *, out: Buffer, timeout: float | None = None) -> None:
        """Row `j` of the `data` of rank `i` becomes row `i` of the `out` of rank `j`."""
        await self._run(shared.ALLTOALL, data, out, None, 0, timeout)

    async def send(
        self, data: Buffer, rank: int, *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends to one member, as a connection does. A timeout does not break the group."""
        limit = self._limit(timeout)
        sending: Any = self.isend(data, rank, tag=tag)
        await sending.finish(limit)

    async def recv_into(
        self, buffer: Buffer, rank: int | AnyTag, *, tag: int = 0, timeout: float | None = None
    ) -> Any:
        """Returns the size of the message, or from `ANY` rank, that rank and the size."""
        limit = self._limit(timeout)
        receiving: Any = self.irecv_into(buffer, rank, tag=tag)
        return await receiving.finish(limit)

    async def split(self, color: int | None, *, timeout: float | None = None) -> Self | None:
        """A new group of the members that give the same color, in order. None joins none."""
        part: Self | None = self._wrap(await finish(self._start_split(color, timeout), None))
        return part

    async def shrink(
        self,
        *,
        exclude: Iterable[int] = (),
        min_size: int | None = None,
        timeout: float | None = None,
    ) -> Self:
        """A new group of the survivors, in order, which closes this one."""
        limit = self._limit(timeout)
        group: Self = self._wrap(await finish(self._start_shrink(exclude, min_size, limit), limit))
        return group

    async def admit(self, *, timeout: float | None = None) -> Self:
        """A new group with those who wait in `join` as its last ranks, or else this one."""
        group: Self = self._wrap(await finish(self._start_admit(self._limit(timeout)), None))
        return group

    def abort(self, reason: str = "") -> Started:
        """Leaves at once. Calls here and at every other member raise `GroupBroken`."""
        return Started(self._start_abort(reason))

    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Leaves, once this member's calls have ended and the others hold what it sent."""
        await run(self._start_close, timeout=timeout)

    async def _close_after(self, failure: str | None, *, waits: bool) -> None:
        await run(self._start_close, failure, waits, timeout=CLOSE_TIMEOUT)
