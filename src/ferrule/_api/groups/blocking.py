"""The group of `ferrule`, whose calls block the thread."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack

from ferrule._api.blocking import Operation
from ferrule._api.closing import Closing
from ferrule._api.groups import shared
from ferrule._api.groups.shared import TIMEOUT, GroupBase, TransferBase, forming, is_tree
from ferrule._api.shared import AnyTag, outcome_of
from ferrule._base.address import AddressLike
from ferrule._base.errors import Error
from ferrule._base.options import CLOSE_TIMEOUT, Buffer, OptionArguments
from ferrule._progress.waiting import check_timeout, finish, perform, run

T = TypeVar("T")


class _Collective(Operation[T]):
    __slots__ = ()

    def wait(self, *, timeout: float | None = None) -> T:
        call: Any = self._operation
        call.attend(limit := check_timeout(timeout))
        return outcome_of(self._operation, limit)


class _Transfer(TransferBase[T], Operation[T]):
    __slots__ = ()

    def wait(self, *, timeout: float | None = None) -> T:
        try:
            return super().wait(timeout=timeout)
        except Error as error:
            raise self._blamed(error) from None
        finally:
            del self  # or a traceback would keep a dropped receive taking messages

    def finish(self, limit: float) -> T:
        try:
            return finish(self._operation, limit)
        except Error as error:
            raise self._blamed(error) from None

    def _blamed(self, error: Error) -> Error:
        return error if (verdict := self._verdict(error)) is None else finish(verdict, None)


class Group(GroupBase[Operation[Any]], Closing):
    """Processes that make the same collective calls, in the same order.

    Rank 0 listens at `address` while they meet, or else says in `store` where it listens. `timeout`
    is for that, and for each later call that has none of its own.

    A call raises `GroupBroken` if a member has died or comes too late, and `Mismatch` if the
    members' calls differ. `shrink` then gives the survivors a new group.
    """

    _collective_class, _transfer_class = _Collective, _Transfer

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
        arguments = address, rank, size, store, host, check_timeout(timeout), options
        perform[forming().start_forming, arguments, timeout, self._open]

    @classmethod
    def join(
        cls,
        address: AddressLike,
        *,
        timeout: float | None = TIMEOUT,
        **options: Unpack[OptionArguments],
    ) -> Self:
        """Dials the `address` of any member, and waits until its group calls `admit`."""
        arguments = address, check_timeout(timeout), options
        return perform[forming().start_joining, arguments, timeout, object.__new__(cls)._open]

    def barrier(self, *, timeout: float | None = None) -> None:
        """Returns once every member has called it."""
        self._runner.run(shared.BARRIER, None, None, None, 0, timeout)

    def broadcast(self, data: T, *, root: int = 0, timeout: float | None = None) -> T:
        """Gives `data` the root's values, and returns it.

        It may be a tree, as for `send_tree`. A member that passes None gets a new one.
        """
        if is_tree(data):
            tree: T = self._tree_broadcast(data, root, timeout).run()
            return tree
        self._runner.run(shared.BROADCAST, data, None, None, root, timeout)
        return data

    def allreduce(
        self, data: Buffer, *, op: str = "sum", out: Buffer = None, timeout: float | None = None
    ) -> None:
        """Combines the members' `data`, item by item, in `out` or else in place."""
        self._runner.run(shared.ALLREDUCE, data, out, op, 0, timeout)

    def reduce(
        self,
        data: Buffer,
        *,
        op: str = "sum",
        out: Buffer = None,
        root: int = 0,
        timeout: float | None = None,
    ) -> None:
        """As `allreduce`, but only the root gets the result."""
        self._runner.run(shared.REDUCE, data, out, op, root, timeout)

    def reduce_scatter(
        self, data: Buffer, *, out: Buffer, op: str = "sum", timeout: float | None = None
    ) -> None:
        """`data` has a row for each rank, which gets the members' rows for it, combined."""
        self._runner.run(shared.REDUCE_SCATTER, data, out, op, 0, timeout)

    def allgather(self, data: Buffer, *, out: Buffer, timeout: float | None = None) -> None:
        """Each row of `out` gets the `data` of that rank."""
        self._runner.run(shared.ALLGATHER, data, out, None, 0, timeout)

    def gather(
        self, data: Buffer, *, out: Buffer = None, root: int = 0, timeout: float | None = None
    ) -> None:
        """As `allgather`, but only the root has an `out`."""
        self._runner.run(shared.GATHER, data, out, None, root, timeout)

    def scatter(
        self, data: Buffer = None, *, out: Buffer, root: int = 0, timeout: float | None = None
    ) -> None:
        """Each rank gets its row of the root's `data`."""
        self._runner.run(shared.SCATTER, data, out, None, root, timeout)

    def alltoall(self, data: Buffer, *, out: Buffer, timeout: float | None = None) -> None:
        """Row `j` of the `data` of rank `i` becomes row `i` of the `out` of rank `j`."""
        self._runner.run(shared.ALLTOALL, data, out, None, 0, timeout)

    def send(self, data: Buffer, rank: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends to one member, as a connection does. A timeout does not break the group."""
        limit = self._limit(timeout)
        sending: Any = self.isend(data, rank, tag=tag)
        sending.finish(limit)

    def recv_into(
        self, buffer: Buffer, rank: int | AnyTag, *, tag: int = 0, timeout: float | None = None
    ) -> Any:
        """Returns the size of the message, or from `ANY` rank, that rank and the size."""
        limit = self._limit(timeout)
        receiving: Any = self.irecv_into(buffer, rank, tag=tag)
        return receiving.finish(limit)

    def split(self, color: int | None, *, timeout: float | None = None) -> Self | None:
        """A new group of the members that give the same color, in order. None joins none."""
        part: Self | None = perform[self._start_split, (color, timeout), None, self._wrap]
        return part

    def shrink(
        self,
        *,
        exclude: Iterable[int] = (),
        min_size: int | None = None,
        timeout: float | None = None,
    ) -> Self:
        """A new group of the survivors, in order, which closes this one.

        Raises `GroupBroken` if they are fewer than `min_size`, by default a majority, or if this
        member is not among them.
        """
        limit = self._limit(timeout)
        group: Self = perform[self._start_shrink, (exclude, min_size, limit), limit, self._wrap]
        return group

    def admit(self, *, timeout: float | None = None) -> Self:
        """A new group with those who wait in `join` as its last ranks, which closes this one.

        If nobody waits, it returns this group.
        """
        group: Self = perform[self._start_admit, (self._limit(timeout),), None, self._wrap]
        return group

    def abort(self, reason: str = "") -> None:
        """Leaves at once. Calls here and at every other member raise `GroupBroken`."""
        finish(self._start_abort(reason), None)

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Leaves, once this member's calls have ended and the others hold what it sent."""
        run(self._start_close, timeout=timeout)

    def _close_after(self, failure: str | None, *, waits: bool) -> None:
        run(self._start_close, failure, waits, timeout=CLOSE_TIMEOUT)
