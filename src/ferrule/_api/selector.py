"""`ferrule.Selector`, and what its twin for asyncio shares with it."""

from typing import Any, Self

from ferrule._api.shared import ConnectionBase, ListenerBase, OperationBase
from ferrule._progress.selecting import Selection
from ferrule._progress.waiting import check_timeout

Item = ConnectionBase | ListenerBase[Any] | OperationBase[Any]


class SelectorBase:
    def __init__(self) -> None:
        self._selection = Selection()

    def __del__(self) -> None:
        if hasattr(self, "_selection"):
            self._selection.close()

    def __repr__(self) -> str:
        return f"<ferrule selector, {len(self._selection)} registered>"

    def __reduce__(self) -> Any:
        raise TypeError("a selector cannot be copied or sent to another process")

    def register(self, item: Item) -> None:
        """Watches and holds a connection, a listener or an operation, until it is unregistered."""
        if isinstance(item, ConnectionBase):
            self._selection.add(item, item._channel)
        elif isinstance(item, ListenerBase):
            item._listener.reactor.check_not_forked()
            self._selection.add(item, item._listener)
        elif isinstance(item, OperationBase):
            self._selection.add(item, item._operation)
        else:
            raise TypeError(
                "a selector takes ferrule's connections, listeners and operations, "
                f"not {type(item).__name__}"
            )

    def unregister(self, item: Item) -> None:
        """Stops watching it. An item that has ended stays ready until then."""
        self._selection.remove(item)

    def fileno(self) -> int:
        """A descriptor that is readable whenever `select` would not wait. Only poll it."""
        return self._selection.epoll_set().fileno()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._selection.close()


class Selector(SelectorBase):
    """Waits for any of many connections, listeners and operations. Idle ones cost nothing."""

    def select(self, *, timeout: float | None = None) -> list[Any]:
        """Returns the items that are ready, or an empty list once the timeout has run out."""
        return self._selection.select(check_timeout(timeout))

    def close(self) -> None:
        """Unregisters every item, and closes none. A `select` that is waiting raises `Closed`."""
        self._selection.close()
