"""What the blocking and the asyncio messenger share: everything that does not wait."""

from typing import TYPE_CHECKING, Any

from ferrule._base.address import Address, AddressLike, for_rdma, parse_address, parse_destination
from ferrule._base.errors import Error, MessageTooLarge
from ferrule._base.operation import Operation, finished
from ferrule._base.options import Buffer, check_count, check_seconds
from ferrule._progress.channel import must_not_wait
from ferrule._runtime.handlers import Handler, check_id
from ferrule._runtime.reactor import get_reactor
from ferrule._runtime.tasks import Job, Task
from ferrule._transports import rdma
from ferrule.sidr._protocol import MAX_PAYLOAD, MessageHeader, Retries
from ferrule.sidr._quota import Errand

if TYPE_CHECKING:
    import asyncio

    from ferrule.sidr._station import Station

MAX_OUTSTANDING = 1024
RETRY_TIMEOUT = 0.3
RETRIES = 20


class MessengerBase:
    _opening: "Task[Station] | None" = None

    def _start_open(
        self,
        address: AddressLike,
        max_outstanding: int,
        retry_timeout: float,
        retries: int,
        loop: "asyncio.AbstractEventLoop | None",
    ) -> "Task[Station]":
        async def open_station() -> "Station":
            rdma.require()
            from ferrule._transports.rdma import sidr
            from ferrule.sidr._station import Station

            return Station(await sidr.listen(reactor, local, MessageHeader()), size, plan, loop)

        local = for_rdma(parse_address(address))
        size = check_count("max_outstanding", max_outstanding)
        plan = Retries(
            check_seconds("retry_timeout", retry_timeout), check_count("retries", retries, 0)
        )
        reactor = get_reactor()
        job: Job[Station] = Job(reactor, f"binding {local}", undo=lambda station: station.abort())
        self._opening = job.start(open_station())
        return job

    def __del__(self) -> None:
        opening = self._opening
        if opening is not None and not opening.cancel() and opening.error is None:
            opening.reactor.call_soon(opening.value.shutdown)

    def __reduce__(self) -> Any:
        raise TypeError("a messenger cannot be copied or sent to another process")

    @property
    def _station(self) -> "Station":
        if self._opening is None or not self._opening.finished:
            raise Error("the messenger is not open yet; await it, or use `async with`")
        return self._opening.result()

    @property
    def address(self) -> Address:
        """Where it listens, with the port that it got."""
        return self._station.address

    def on(self, id: int, handler: Handler | None) -> None:
        """Calls `handler(payload)` for each message with this id, from 0 to 31. None removes it.

        Handlers run one at a time. What one raises is logged, and its message counts as handled.
        """
        self._station.handlers.on(id, handler)

    def try_send(self, address: AddressLike, id: int, data: Buffer) -> bool:
        """As `send`, but returns false rather than wait for room or overtake a send that does."""
        return self._station.quota.add_if_room(self._errand(address, id, data))

    def _errand(self, address: AddressLike, id: int, data: Buffer) -> Errand[None]:
        target, id, view = (
            for_rdma(parse_destination(address)),
            check_id(id),
            memoryview(data),
        )
        if view.nbytes > MAX_PAYLOAD:
            raise MessageTooLarge(
                f"message to {target} has {view.nbytes} bytes but at most {MAX_PAYLOAD} fit; "
                "send it over a connection"
            )
        payload, station = view.tobytes(), self._station
        step = f"waiting for room to send to {target}"
        return Errand(station.reactor, step, lambda _: station.sender.send(target, id, payload))

    def _start_send(self, address: AddressLike, id: int, data: Buffer) -> Operation[None]:
        errand, station = self._errand(address, id, data), self._station
        if station.quota.add_if_room(errand):
            return finished()
        errand.admission = Task(station.reactor, errand.step)
        station.quota.add(errand)
        return station.watch(errand.admission)

    def _start_flush(self) -> Task[None]:
        station = self._station
        return station.watch(station.quota.flush("waiting for the receipts of earlier messages"))

    def _start_close(self) -> Operation[None]:
        opening = self._opening
        if opening is None or opening.reactor.inherited or opening.cancel() or opening.error:
            return finished()
        closing = self._station.close()
        return finished() if must_not_wait() else closing
