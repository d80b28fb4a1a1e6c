"""Makes the back end known to PyTorch, and makes the process groups that it asks for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

import ferrule
from ferrule.torch._meeting import meet
from ferrule.torch._process_group import NAME, ProcessGroup


class Formed(NamedTuple):
    """As `pg_options`, a group whose members have met already."""

    group: ferrule.Group
    options: dict[str, Any]


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(request: Any, given: object) -> ProcessGroup:
    if isinstance(given, Formed):
        group, options = given
    else:
        options, seconds = _options(given), request.timeout.total_seconds()
        group = meet(request.store, request.group_rank, request.group_size, seconds, options)
    return ProcessGroup(group, request.store, request.timeout, options)


def _options(given: object) -> dict[str, Any]:
    """A subgroup must be as well protected as its parent, though DeviceMesh passes it nothing."""
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"pg_options must be a dict of ferrule's options, not {type(given).__name__}"
        )
    parent = dist.group.WORLD
    return {**(parent.settings if isinstance(parent, ProcessGroup) else {}), **(given or {})}
