"""What each of UCX's connection managers provides, and which one an address chooses."""

from collections.abc import Callable
from typing import Protocol

from ferrule._base.address import Address
from ferrule._base.options import Options
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor
from ferrule._transports.rdma.private_data import Checked
from ferrule._transports.rdma.tuning import Tuning
from ferrule.compat.ucx import _rdmacm, _sockcm
from ferrule.compat.ucx._session import Session


class Manager(Protocol):
    MAX_PRIVATE_DATA: int  # checked before `dial` is called

    async def open_listener(
        self, reactor: Reactor, address: Address, options: Options, backlog: int
    ) -> Listener[Session]:
        """In a job. The listener announces `SessionRequest`s, and its address keeps the scheme."""

    async def dial(
        self,
        reactor: Reactor,
        address: Address,
        options: Options,
        tuning: Tuning,
        private_data: Checked,
        source: Address | None,
        set_step: Callable[[str], None],
    ) -> Session:
        """In a job: a session that the server has accepted and we have not yet confirmed."""


_MANAGERS: dict[str | None, Manager] = {"tcp": _sockcm, "rdma": _rdmacm}


def manager_for(address: Address) -> Manager:
    if address.scheme not in _MANAGERS:
        raise ValueError(
            f"address {str(address)!r} must start with tcp:// or rdma://, "
            "which chooses between UCX's connection managers"
        )
    return _MANAGERS[address.scheme]
