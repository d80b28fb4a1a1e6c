"""`with` and `async with` for objects whose `close` can wait and can fail.

After an error, that error is the one to see. After Ctrl-C or a cancellation, nothing is waited for.
"""

import abc
import contextlib
from typing import Self

from ferrule._base.options import CLOSE_TIMEOUT


class Closing(abc.ABC):
    @abc.abstractmethod
    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None: ...

    def _close_without_waiting(self) -> None:
        self.close(timeout=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        with contextlib.suppress(OSError):
            self.close() if issubclass(kind, Exception) else self._close_without_waiting()


class AsyncClosing(abc.ABC):
    @abc.abstractmethod
    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None: ...

    async def _close_without_waiting(self) -> None:
        await self.close(timeout=0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
            return
        with contextlib.suppress(OSError):
            await (self.close() if issubclass(kind, Exception) else self._close_without_waiting())
