"""Whether to finish a collective at once, although its caller has only asked for a future.

Within a host, communicating is all work for the CPU. If no core is spare, overlapping that with
computing gains nothing, and costs hand-overs and the cache.
"""

import contextlib
import os
from typing import Any

import torch

import ferrule

_PATIENCE = 0.02  # seconds; the other ranks may be waiting for what this one does next


class Crowding:
    def __init__(self, group: ferrule.Group) -> None:
        is_one_host = group.address.host == "127.0.0.1"
        self._cores_each = (os.cpu_count() or 1) / group.size if is_one_host else float("inf")
        self._overdue: Any = None

    def attend(self, operation: ferrule.Operation[Any]) -> None:
        """Waits for a moment, unless an earlier call has outlasted that and is still under way."""
        if torch.get_num_threads() < self._cores_each:
            return
        if self._overdue is None or self._overdue.done():
            with contextlib.suppress(OSError):  # which its future will report
                operation.wait(timeout=_PATIENCE)
            self._overdue = None if operation.done() else operation
