"""`with` and `async with` for objects whose `close` can wait and can fail.

After an error, that error is the one to see. After Ctrl-C or a cancellation, nothing is waited for.
"""

import abc
import contextlib
from typing import Self

from ferrule._options import CLOSE_TIMEOUT


def _patience(kind: type[BaseException] | None) -> float:
    return CLOSE_TIMEOUT if kind is None or issubclass(kind, Exception) else 0


class Closing(abc.ABC):
    @abc.abstractmethod
    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(OSError) if kind else contextlib.nullcontext():
            self.close(timeout=_patience(kind))


class AsyncClosing(abc.ABC):
    @abc.abstractmethod
    async def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(OSError) if kind else contextlib.nullcontext():
            await self.close(timeout=_patience(kind))
