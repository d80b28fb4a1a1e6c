"""An XRC connection: its own receive queue, and a share of the queue pair to the peer's host."""

import contextlib

from ferrule._runtime.reactor import READABLE
from ferrule._transports.rdma import verbs
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.plain import PlainConnection, Posted, Work
from ferrule._transports.rdma.receives import Receives
from ferrule.compat.libfabric._xrc.numbers import XrcNumbers
from ferrule.compat.libfabric._xrc.sharing import Send, SharedPair


class XrcConnection(PlainConnection):
    """Its ids do not outlast the negotiation, so `endpoint` only tells who the peer is."""

    def __init__(
        self,
        endpoint: Endpoint,
        receives: Receives,
        queue: verbs.QueuePair,
        sending: SharedPair,
        peer_queue: int,
        held: contextlib.ExitStack,
        max_buffered: int,
    ) -> None:
        super().__init__(endpoint, None, max_buffered)
        self._receives, self._pair = receives, queue
        self._sending, self._peer_queue, self._held = sending, peer_queue, held
        self.numbers = XrcNumbers(sending.pair.number, sending.target, queue.number, peer_queue)
        self.reactor.resources.add(self)
        self.reactor.watch(queue.fd, READABLE, self._serve)
        sending.users.add(self)
        self._serve()
        if sending.error:
            self.lose(sending.error)

    def sent(self) -> None:
        self._posted.popleft()
        self._pump()

    def lose(self, error: OSError) -> None:
        self._end(error)

    def disown(self) -> None:
        assert self._pair is not None
        self._pair.disown()
        self._sending.pair.disown()

    def _post(self, work: Work, large: bool) -> None:
        if work.task.succeed(None):
            self._posted.append(Posted(work, None, 0))
            self._sending.send(Send(self, self._peer_queue, work.data))

    def _lasting_queue(self) -> verbs.QueuePair | None:
        """A send that found no receive there would be repeated for ever, where it should fail."""
        return self._pair

    def _end(self, error: OSError, *, clean: bool = False) -> None:
        self._sending.withdraw(self)
        super()._end(error, clean=clean)
        self._held.close()
