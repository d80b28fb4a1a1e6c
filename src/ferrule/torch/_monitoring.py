"""PyTorch's `monitored_barrier`: rank 0 hears from everybody, or says who is missing.

It is no collective, so it also finds a rank that is stuck in one. Programs search its errors for
certain phrases, so those are the ones that Gloo uses.
"""

import time

import ferrule
from ferrule.torch._errors import Error

_TAG = 2**31  # above PyTorch's


def barrier(group: ferrule.Group, timeout: float, patience: float, names_all: bool) -> None:
    """Rank 0 waits for `timeout`, and the others for `patience`. A failure breaks the group."""
    if group.rank == 0:
        if failure := _collect(group, timeout, names_all):
            group.abort(failure)
            raise Error(failure)
        return
    try:
        group.send(b"", 0, tag=_TAG, timeout=patience)
        group.recv_into(bytearray(), 0, tag=_TAG, timeout=patience)
    except OSError as error:
        raise Error(
            f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank 0: {error}"
        ) from error


def _collect(group: ferrule.Group, timeout: float, names_all: bool) -> str | None:
    if timeout <= 0 and group.size > 1:
        return "Rank 0 timed out in monitoredBarrier, since it was given no time"
    deadline, others, missing = time.monotonic() + timeout, range(1, group.size), []
    try:
        for rank in others:
            try:
                left = max(0.0, deadline - time.monotonic())
                group.recv_into(bytearray(), rank, tag=_TAG, timeout=left)
            except TimeoutError:
                missing.append(rank)
        if not missing:
            for rank in others:
                group.send(b"", rank, tag=_TAG, timeout=timeout)
            return None
    except ferrule.GroupBroken as error:
        if not (missing := list(error.lost)):
            return f"monitoredBarrier failed: {error}"
    who = f"Ranks {', '.join(map(str, missing))}" if names_all else f"Rank {missing[0]}"
    return f"{who} failed to pass monitoredBarrier in {timeout:g} s"
