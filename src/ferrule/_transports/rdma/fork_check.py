"""Before Linux 5.12, a fork can part a process from the pages that it has registered.

`ibv_fork_init` prevents that by leaving those pages out of the child, which then crashes on
whatever else lay in them. So the application has to choose it.
"""

import os
import re

from ferrule._runtime.reactor import log

_DISABLED = 0  # of `enum ibv_fork_status`
_VARIABLES = ("RDMAV_FORK_SAFE", "IBV_FORK_SAFE")


def is_safe() -> bool:
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 12):
        return True
    import ctypes

    try:  # it also knows of the distributions that mended an older kernel
        return bool(ctypes.CDLL("libibverbs.so.1").ibv_is_fork_initialized() != _DISABLED)
    except (OSError, AttributeError):  # before rdma-core 35
        return any(name in os.environ for name in _VARIABLES)


def warn_at_first_fork() -> None:
    """Does nothing where a fork is safe."""
    warned = False

    def warn() -> None:
        nonlocal warned
        if not warned:
            warned = True
            log.warning(
                "this process has forked while it uses RDMA, and on this kernel the device may "
                "now miss changes to buffers that are registered or exposed; set "
                "RDMAV_FORK_SAFE=1, or start processes with spawn"
            )

    if not is_safe():
        os.register_at_fork(after_in_parent=warn)
