"""UCX's rdmacm connection manager, for rdma:// addresses. Importing this loads no rdma-core."""

from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._base.options import Options
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import Reactor
from ferrule._transports import rdma
from ferrule._transports.rdma.private_data import Checked
from ferrule._transports.rdma.tuning import Tuning
from ferrule._transports.rdma.ucx_header import UcxHeader
from ferrule.compat.ucx._session import Session

MAX_PRIVATE_DATA = UcxHeader.room.connect


async def open_listener(
    reactor: Reactor, address: Address, options: Options, backlog: int
) -> Listener[Session]:
    rdma.require()
    from ferrule.compat.ucx import _rdmacm_session

    return await _rdmacm_session.open_listener(reactor, address, options, backlog)


async def dial(
    reactor: Reactor,
    address: Address,
    options: Options,
    tuning: Tuning,
    private_data: Checked,
    source: Address | None,
    set_step: Callable[[str], None],
) -> Session:
    rdma.require()
    from ferrule.compat.ucx import _rdmacm_session

    return await _rdmacm_session.dial(reactor, address, tuning, private_data, source, set_step)
