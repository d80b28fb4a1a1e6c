"""Objects for asyncio whose constructor starts to bind, and which `await` or `async with` opens."""

from collections.abc import Generator
from typing import Any, Generic, Self, TypeVar

from ferrule._api.closing import AsyncClosing
from ferrule._progress.awaiting import finish
from ferrule._runtime.tasks import Task

T = TypeVar("T")


class AwaitedOpening(AsyncClosing, Generic[T]):
    _opening: Task[T]

    async def _opened(self) -> T:
        opening = self._opening
        return opening.result() if opening.finished else await finish(opening, None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._opened()
        return self
