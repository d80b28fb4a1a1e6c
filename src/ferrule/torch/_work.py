"""What a call returns to PyTorch."""

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import ferrule
from ferrule.torch import _finishing
from ferrule.torch._errors import Mismatch, translated

_first_future = threading.RLock()


class Work(dist.Work):
    """Collectives that end by themselves, and the tensors that then hold their results."""

    _future: "torch.futures.Future[Any] | None" = None

    def __init__(self, operations: Sequence[ferrule.Operation[Any]], tensors: list[Any]) -> None:
        super().__init__()
        self._operations, self._tensors = operations, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout of zero is PyTorch's word for none."""
        if self._operations:
            self._finish(timeout.total_seconds() if timeout else None)
            if self._future is not None:
                self._future.wait()  # Programs take its value as soon as this returns.
        return True

    def _finish(self, seconds: float | None) -> None:
        try:
            self._wait(seconds)
        except OSError as error:
            raise translated(error) from None

    def _wait(self, seconds: float | None) -> None:
        start = time.monotonic()
        for operation in self._operations:
            left = seconds and max(0.0, start + seconds - time.monotonic())
            operation.wait(timeout=left)

    def unfinished(self) -> ferrule.Operation[Any] | None:
        return next((each for each in self._operations if not each.done()), None)

    def is_completed(self) -> bool:
        return self.unfinished() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self._finish(None)
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def get_future(self) -> "torch.futures.Future[Any]":
        with _first_future:
            if self._future is not None:
                return self._future
            self._ended: torch.futures.Future[Any] = torch.futures.Future()
            # C++ takes what `set_exception` stores for the result, and DDP then segfaults. Only a
            # callback that raises gives a future an error that C++ sees.
            self._future = self._ended.then(torch.futures.Future.value)
        if self.is_completed():
            self.settle()
        else:
            _finishing.add(self)
        return self._future

    def settle(self) -> None:
        """Completes the future, which runs the program's callbacks."""
        if self.is_completed():
            error = self.exception()
        else:
            error = RuntimeError("the process is exiting, and this call has not finished")
        if error is None:
            self._ended.set_result(self._tensors)
        else:
            self._ended.set_exception(error)


class Transfer(Work):
    """A send or a receive. Its group's timeout counts from when somebody waits for it."""

    def __init__(
        self, operation: ferrule.Operation[Any], tensor: Any, peer: int, patience: float
    ) -> None:
        super().__init__((operation,), [tensor])
        self._peer, self._patience, self._timed_out = peer, patience, ""

    def _wait(self, seconds: float | None) -> None:
        if self._timed_out:
            raise TimeoutError(self._timed_out)
        (operation,) = self._operations
        try:
            outcome = operation.wait(timeout=seconds or self._patience)
        except BaseException as error:
            # Or it would go on to use a tensor that the caller takes for its own again.
            if operation.cancel():
                self._timed_out = str(error) if isinstance(error, TimeoutError) else ""
                raise
            if not isinstance(error, TimeoutError):
                raise
            outcome = operation.wait()
        self._check(outcome)

    def _check(self, outcome: Any) -> None:
        pass


class Receive(Transfer):
    def _check(self, outcome: Any) -> None:
        self._peer, size = outcome if isinstance(outcome, tuple) else (self._peer, outcome)
        if size != (expected := self._tensors[0].nbytes):
            raise Mismatch(f"rank {self._peer} sent {size} bytes to a tensor of {expected}")

    def _source_rank(self) -> int:
        self.wait()
        return self._peer

    source_rank = _source_rank
