from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

from ferrule._base.operation import Operation

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")

async def wait(operation: Operation[Any], limit: float) -> None: ...
async def wait_any(operations: list[Operation[Any]], limit: float) -> None: ...
async def finish(operation: Operation[_T], timeout: float | None) -> _T: ...
def run(
    start: Callable[[*_Arguments], Operation[_T]], *arguments: *_Arguments, timeout: float | None
) -> Awaitable[_T]: ...
