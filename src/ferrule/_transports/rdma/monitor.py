"""Reads the asynchronous events of a device that is in use, on the service thread."""

from collections.abc import Callable

from ferrule._runtime.reactor import READABLE, Reactor, log
from ferrule._transports.rdma import async_events
from ferrule._transports.rdma.paths import Paths
from ferrule._transports.rdma.verbs import Device


class Monitor:
    """It keeps the device open until `close`. The two tables are by queue pair number."""

    def __init__(self, reactor: Reactor, device: Device, on_failure: Callable[[], object]) -> None:
        self.name = device.name
        self.device: Device | None = device
        self.on_fault: dict[int, Callable[[str], object]] = {}
        self.on_last_receive: dict[int, Callable[[], object]] = {}
        self._reactor, self._on_failure = reactor, on_failure
        self._fd = async_events.descriptor(device)
        reactor.watch(self._fd, READABLE, self._drain)

    def close(self) -> None:
        if self.device is not None:
            self._reactor.unwatch(self._fd)
            self.device = None
            for call in list(self.on_last_receive.values()):
                call()

    def dispatch(self, kind: int, number: int) -> None:
        text = async_events.describe(kind)
        if kind == async_events.LAST_RECEIVE:
            if drained := self.on_last_receive.get(number):
                drained()
        elif kind in async_events.PAIR_FAULTS:
            log.debug("%s, queue pair %d: %s", self.name, number, text)
            if failed := self.on_fault.get(number):
                failed(text)
        elif kind == async_events.DEVICE_FAULT:
            log.warning("%s: %s", self.name, text)
            self._on_failure()
        elif kind in async_events.PORT_CHANGES:
            note = log.warning if kind == async_events.PORT_DOWN else log.info
            note("%s, port %d: %s", self.name, number, text)
            self._reactor.service(Paths).clear()
        else:
            # The queue pairs of a queue that has failed get events of their own.
            note = log.warning if kind in async_events.QUEUE_FAULTS else log.debug
            note("%s: %s", self.name, text)

    def _drain(self) -> None:
        try:
            while self.device is not None and (event := async_events.next_event(self.device)):
                self.dispatch(*event)
        except OSError as error:  # it was removed, and its descriptor stays readable
            log.debug("%s: %s", self.name, error)
            self.close()
