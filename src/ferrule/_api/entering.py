"""Lets `async with connect(...)` stand for `async with await connect(...)`."""

import functools
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T", bound=AbstractAsyncContextManager[Any, None])


class Entering(Coroutine[Any, Any, T]):
    """A coroutine still, so that it can be made a task."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __getattr__(self, name: str) -> Any:
        """For a task's repr and stack, which read `cr_frame` and the like."""
        return getattr(self._coroutine, name)

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> T:
        self._opened = await self._coroutine
        await self._opened.__aenter__()
        return self._opened

    async def __aexit__(self, *details: Any) -> None:
        await self._opened.__aexit__(*details)


class Enterable(Generic[P, T]):
    """A decorator. It has the function's code, so `inspect` still finds a coroutine function."""

    def __init__(self, function: Callable[P, Coroutine[Any, Any, T]]) -> None:
        self._function = function
        code = "__code__", "__defaults__", "__kwdefaults__", "__annotations__"
        functools.update_wrapper(self, function, (*functools.WRAPPER_ASSIGNMENTS, *code))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Entering[T]:
        return Entering(self._function(*args, **kwargs))

    def __reduce__(self) -> str:
        return self._function.__qualname__
