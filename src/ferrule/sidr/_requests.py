"""What the two APIs share of one-shot requests. Only the jobs load rdma-core."""

import functools
from typing import Any

from ferrule._base.address import (
    Address,
    AddressLike,
    for_rdma,
    parse_address,
    parse_destination,
    parse_source,
)
from ferrule._base.errors import Closed
from ferrule._base.operation import Operation, finished
from ferrule._base.options import RESOLVE_TIMEOUT, Buffer, check_count, check_seconds
from ferrule._progress.channel import must_not_wait
from ferrule._runtime.listening import Listener
from ferrule._runtime.reactor import get_reactor
from ferrule._runtime.tasks import Job, Task, submit
from ferrule._transports import rdma
from ferrule._transports.rdma.private_data import Checked, Chooser, check
from ferrule._transports.rdma.tuning import Tuning
from ferrule.sidr._protocol import RequestHeader
from ferrule.sidr._quota import Errand, Quota

QUOTA = 64


def start_listen(address: AddressLike, backlog: int) -> Task[Listener[None]]:
    async def listen() -> Listener[None]:
        rdma.require()
        from ferrule.sidr import _exchange

        return await _exchange.open_listener(reactor, local, size)

    local, size = for_rdma(parse_address(address)), check_count("backlog", backlog)
    reactor = get_reactor()
    job: Job[Listener[None]] = Job(reactor, f"binding {local}", undo=Listener.shutdown)
    return job.start(listen())


class ClientBase:
    def __init__(
        self,
        quota: int = QUOTA,
        *,
        source: AddressLike | None = None,
        resolve_timeout: float = RESOLVE_TIMEOUT,
    ) -> None:
        self._tuning = Tuning(resolve_timeout=check_seconds("resolve_timeout", resolve_timeout))
        self._source = parse_source(source)
        if self._source and self._source.port:
            raise ValueError(f"source {source!r} has a port, but each request needs its own")
        self._quota = Quota(get_reactor(), check_count("quota", quota))
        self._has_device = False

    def __reduce__(self) -> Any:
        raise TypeError("a client cannot be copied or sent to another process")

    def _start_request(
        self, address: AddressLike, data: Buffer | Chooser, *, awaited: bool
    ) -> Task[bytes]:
        target = for_rdma(parse_destination(address))
        payload = check(data, RequestHeader.room.connect)
        errand = Errand(
            self._quota.reactor,
            f"waiting for a place in the quota, to ask {target}",
            functools.partial(self._request, target, payload),
        )
        errand.reported = awaited
        self._quota.add(errand)
        return errand

    async def _request(self, address: Address, data: Checked, errand: Errand[bytes]) -> bytes:
        if not self._has_device:
            rdma.require()
        from ferrule._transports.rdma import sidr
        from ferrule.sidr import _exchange

        if not self._has_device:
            sidr.require()
            self._has_device = True
        set_step = functools.partial(setattr, errand, "step")
        return await _exchange.request(
            errand.reactor, address, self._source, self._tuning, data, set_step
        )

    def _start_flush(self) -> Task[None]:
        return self._quota.flush("waiting for earlier requests to end")

    def _start_close(self) -> Operation[None]:
        reactor = self._quota.reactor
        if reactor.inherited:
            return finished()
        self._quota.refuse(Closed("the client is closed"))
        reactor.call_soon(self._quota.abort)  # even if the wait is interrupted
        return (
            finished() if must_not_wait() else submit(reactor, "closing the client", lambda: None)
        )
