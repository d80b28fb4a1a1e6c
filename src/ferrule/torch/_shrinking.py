"""Replaces the default process group with its survivors."""

import json
import secrets
import socket
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ferrule
from ferrule.torch._backend import Formed
from ferrule.torch._errors import translated
from ferrule.torch._meeting import innermost
from ferrule.torch._process_group import NAME, ProcessGroup

_CONNECT_TIMEOUT = timedelta(seconds=20)  # to a store that is listening already, or else is dead


def shrink(
    *models: torch.nn.Module, exclude: Iterable[int] = (), min_size: int | None = None
) -> list[int]:
    """Makes the survivors the default group, and tells these `DistributedDataParallel` models.

    Every survivor calls it. It returns their old ranks, in the order of their new ones. All other
    process groups end. `exclude` and `min_size` are as for `ferrule.Group.shrink`; if too few are
    left, it raises `GroupBroken` and can be called again.
    """
    old = dist.group.WORLD
    if not isinstance(old, ProcessGroup):
        raise RuntimeError(f'shrink needs a default process group with the back end "{NAME}"')
    wrappers = [_wrapper_of(model, old) for model in models]
    current, group = old, old.survivors
    while True:
        try:
            group = group.shrink(exclude=exclude, min_size=min_size, timeout=old.timeout)
        except OSError as error:
            raise translated(error) from None
        current.survivors, exclude = group, ()
        ranks = torch.empty(group.size, dtype=torch.int64, device="cpu")
        try:
            group.allgather(ranks.new_tensor([old.group.rank]), out=ranks, timeout=old.timeout)
            current = _install(group, _store_for(group, old), old)
            for wrapper in wrappers:
                _tell(wrapper, current)
        except ferrule.GroupBroken as error:
            if not error.lost:
                raise translated(error) from None
        else:
            return list(ranks.tolist())


def _wrapper_of(model: Any, group: ProcessGroup) -> DistributedDataParallel:
    wrapper = getattr(model, "_orig_mod", model)  # which is what torch.compile has wrapped
    if not isinstance(wrapper, DistributedDataParallel):
        raise TypeError(f"shrink takes DistributedDataParallel models, not {type(model).__name__}")
    if wrapper.process_group is not group:
        raise ValueError("shrink takes only models that use the default process group")
    return wrapper


def _store_for(group: ferrule.Group, old: ProcessGroup) -> dist.Store:
    """For later subgroups. A `TCPStore` may have died with its host, so rank 0 serves a new one."""
    store = innermost(old.get_group_store())
    is_served = isinstance(store, dist.TCPStore)
    news: dict[str, Any] = {"prefix": secrets.token_hex(8), "host": group.address.host, "port": 0}
    if is_served and group.rank == 0:
        family = socket.AF_INET6 if ":" in news["host"] else socket.AF_INET
        # Left to itself, it would listen on every interface.
        with socket.create_server((news["host"], 0), family=family) as listener:
            news["port"] = listener.getsockname()[1]
            store = _tcp_store(news, is_master=True, master_listen_fd=listener.detach())
    news = _from_first(group, news, old.timeout)
    if is_served and group.rank != 0:
        try:
            store = _tcp_store(news)
        except dist.DistError:
            group.barrier(timeout=old.timeout)  # which raises if rank 0 has died meanwhile
            raise
    group.barrier(timeout=old.timeout)
    store.set_timeout(timedelta(seconds=old.timeout))
    return dist.PrefixStore(news["prefix"], store)


def _from_first(group: ferrule.Group, news: dict[str, Any], timeout: float) -> dict[str, Any]:
    buffer = bytearray(json.dumps(news).encode().ljust(512))
    group.broadcast(buffer, timeout=timeout)
    return dict(json.loads(buffer))


def _tcp_store(news: dict[str, Any], **options: Any) -> dist.Store:
    host, port = news["host"], news["port"]
    return dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False, **options)


def _install(group: ferrule.Group, store: dist.Store, old: ProcessGroup) -> ProcessGroup:
    # Closing a subgroup would wait for members that are about to leave it too.
    for other in dist.distributed_c10d._world.pg_map:
        if other is not dist.group.WORLD:
            other.abort()
    dist.destroy_process_group()
    hook = sys.excepthook  # which would gain one more "[rank N]" each time
    dist.init_process_group(
        NAME,
        store=store,
        rank=group.rank,
        world_size=group.size,
        timeout=timedelta(seconds=old.timeout),
        pg_options=Formed(group, old.settings),
    )
    sys.excepthook = hook
    new = dist.group.WORLD
    assert isinstance(new, ProcessGroup)
    return new


def _tell(wrapper: Any, group: ProcessGroup) -> None:
    """Without this, DDP would go on dividing gradients by the old size."""
    wrapper._update_process_group(group)
    # After a step, DDP orders its buckets anew by a broadcast. If only some survivors got that
    # one, they would add up the gradients of different parameters. So they all do it again.
    wrapper.reducer._push_all_rebuilt_params()
    wrapper.reducer._rebuild_buckets()
    # That order is the worst for overlapping. This has DDP find a good one after the next step.
    wrapper._update_process_group(group)
    wrapper.require_forward_param_sync = True
