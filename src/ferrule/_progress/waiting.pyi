from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, TypeVarTuple, overload

from ferrule._base.operation import Operation

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")

def check_timeout(timeout: float | None) -> float: ...
def wait(operation: Operation[Any], limit: float) -> bool: ...
def wait_any(operations: list[Operation[Any]], limit: float) -> None: ...
def pick_finished(given: list[_T], operations: list[Operation[Any]], limit: float) -> list[_T]: ...
def finish(operation: Operation[_T], timeout: float | None) -> _T: ...
def run(
    start: Callable[[*_Arguments], Operation[_T]], *arguments: *_Arguments, timeout: float | None
) -> _T: ...

_Start: TypeAlias = Callable[..., Operation[Any]]

class Performer:
    @overload
    def __getitem__(
        self, steps: tuple[Callable[..., Operation[_T]], tuple[Any, ...], float | None, None]
    ) -> _T: ...
    @overload
    def __getitem__(
        self, steps: tuple[_Start, tuple[Any, ...], float | None, Callable[[Any], _T]]
    ) -> _T: ...

perform: Performer
