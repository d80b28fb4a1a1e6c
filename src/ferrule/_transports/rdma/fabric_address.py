"""Where a peer is on the fabric, below its IP address."""

from typing import Literal, NamedTuple

_UNICAST_LIDS = range(1, 0xC000)


class FabricAddress(NamedTuple):
    """A GID on Ethernet; a LID within an InfiniBand subnet; across subnets, a LID and a GID."""

    form: Literal["ethernet", "infiniband-local", "infiniband-global"]
    gid: bytes | None = None
    lid: int | None = None

    @property
    def subnet_prefix(self) -> int | None:
        return self._half_of_gid(0)

    @property
    def interface_id(self) -> int | None:
        return self._half_of_gid(8)

    def _half_of_gid(self, start: int) -> int | None:
        if self.form != "infiniband-global" or self.gid is None:
            return None
        return int.from_bytes(self.gid[start : start + 8], "big")


def fabric_address(*, ethernet: bool, routed: bool, lid: int, gid: bytes) -> FabricAddress:
    """From the path that the kernel found. Raises ValueError if that names no port."""
    if (ethernet or routed) and (len(gid) != 16 or not any(gid)):
        raise ValueError("the path to it has no GID")
    if ethernet:
        return FabricAddress("ethernet", gid)
    if lid not in _UNICAST_LIDS:
        raise ValueError(f"the path to it has the LID {lid:#x}, which names no single port")
    if routed:
        return FabricAddress("infiniband-global", gid, lid)
    return FabricAddress("infiniband-local", None, lid)
