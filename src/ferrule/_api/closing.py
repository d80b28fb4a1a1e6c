"""`with` and `async with` for objects whose `close` can wait and can fail.

After an error, that error is the one to see. After Ctrl-C or a cancellation, nothing is waited for.
"""

import abc
import contextlib
from typing import Self

from ferrule._base.options import CLOSE_TIMEOUT
from ferrule._runtime.exiting import failure_of


class Closing(abc.ABC):
    @abc.abstractmethod
    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None: ...

    def _close_after(self, failure: str | None, *, waits: bool) -> None:
        """`failure` is for a peer that can be told of one."""
        self.close(timeout=CLOSE_TIMEOUT if waits else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self.close()
            return
        with contextlib.suppress(OSError):
            self._close_after(failure_of(error), waits=isinstance(error, Exception))


class AsyncClosing(abc.ABC):
    @abc.abstractmethod
    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None: ...

    async def _close_after(self, failure: str | None, *, waits: bool) -> None:
        await self.close(timeout=CLOSE_TIMEOUT if waits else 0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, _kind: object, error: BaseException | None, _traceback: object
    ) -> None:
        if error is None:
            await self.close()
            return
        with contextlib.suppress(OSError):
            await self._close_after(failure_of(error), waits=isinstance(error, Exception))
