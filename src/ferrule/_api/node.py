"""Peers with no fixed role."""

import operator
import sys
from collections.abc import Callable
from typing import Unpack

from ferrule._api.blocking import Connection
from ferrule._api.closing import Closing
from ferrule._base.address import Address, AddressLike
from ferrule._base.operation import Operation, finished
from ferrule._base.options import BACKLOG, CLOSE_TIMEOUT, CONNECT_TIMEOUT, OptionArguments
from ferrule._connect.nodes import Peering, start_node
from ferrule._progress.channel import Channel, must_not_wait
from ferrule._progress.waiting import finish, perform, run
from ferrule._runtime import exiting
from ferrule._runtime.tasks import Task

_connection_of: Callable[[object], Connection] = operator.attrgetter("connection")


class NodeBase:
    def __init__(
        self,
        address: AddressLike,
        backlog: int,
        options: OptionArguments,
        wrap: Callable[[Channel], object],
    ) -> None:
        self._opening = start_node(address, backlog, options, wrap)

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A program that is ending has its connections closed last of all.
        if hasattr(self, "_opening") and not _is_finalizing() and not exiting.is_unwinding():
            self._opening.reactor.call_soon(_drop, self._opening, exiting.thread_failure())

    def __repr__(self) -> str:
        bound = self._opening.finished and self._opening.error is None
        return f"<ferrule node at {self.address}>" if bound else "<ferrule node>"

    @property
    def _peering(self) -> Peering:
        opening = self._opening
        return opening.result() if opening.finished else finish(opening, None)

    @property
    def address(self) -> Address:
        """Where it listens, with the port that it got."""
        return self._peering.address

    def _start_close(self, failure: str | None, waits: bool = True) -> Operation[None]:
        reactor = self._opening.reactor
        if reactor.inherited:
            return finished()
        closing = self._peering.close(failure)
        if waits and not must_not_wait():
            return closing
        reactor.call_soon(reactor.call_later, CLOSE_TIMEOUT, closing.cancel)
        return finished()


def _drop(opening: Task[Peering], failure: str | None) -> None:
    if not opening.cancel() and opening.error is None:
        with exiting.on_behalf_of(failure):
            opening.value.stop()


class Node(NodeBase, Closing):
    """A peer that listens and dials. Two nodes share one connection, whoever dials and whenever.

    It takes the arguments of `listen`, and its options hold for the connections that it dials too.
    """

    __module__ = "ferrule"

    def __init__(
        self, address: AddressLike, *, backlog: int = BACKLOG, **options: Unpack[OptionArguments]
    ) -> None:
        super().__init__(address, backlog, options, Connection)
        finish(self._opening, None)

    def connect(
        self, address: AddressLike, *, timeout: float | None = CONNECT_TIMEOUT
    ) -> Connection:
        """The open connection to the node at `address`, whoever dialed it, or else a new one.

        Raises as `ferrule.connect` does, and ProtocolError if what listens there is not a node.
        A connection that was made just as this call timed out is returned by `accept`.
        """
        return perform[self._peering.connect, (address,), timeout, _connection_of]

    def accept(self, *, timeout: float | None = None) -> Connection:
        """The next connection that a peer dialed and that `connect` has not returned.

        Raises Closed once the node is closed. A timeout loses nothing.
        """
        return perform[self._peering.accept, (), timeout, _connection_of]

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Stops listening, and closes each connection as its own `close` would. May be repeated."""
        run(self._start_close, None, timeout=timeout)

    def _close_after(self, failure: str | None, *, waits: bool) -> None:
        run(self._start_close, failure, waits, timeout=CLOSE_TIMEOUT)
