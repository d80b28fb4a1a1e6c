"""Says once that an adapter is going unused, which nothing else would show but the speed."""

from ferrule._runtime.reactor import log
from ferrule._transports.rdma import sysfs

_warned = False


def note_passed_over(peer: object, reason: str) -> None:
    global _warned
    if not _warned and _has_adapter():
        _warned = True
        log.warning(
            "%s: using TCP, although this host has an RDMA adapter: %s. "
            'For other connections, see stats()["passed_over"]',
            peer,
            reason,
        )


def _has_adapter() -> bool:
    try:
        return not all(map(sysfs.is_software, sysfs.names()))
    except OSError:  # a shortage of descriptors, which must not cost the connection
        return False
