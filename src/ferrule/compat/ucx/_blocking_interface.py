"""UCX's TCP transport, for threads."""

from ferrule._api.closing import Closing
from ferrule._base.address import AddressLike
from ferrule._base.options import CLOSE_TIMEOUT, CONNECT_TIMEOUT, Buffer
from ferrule._progress.waiting import check_timeout, finish
from ferrule.compat.ucx._handshake import DEFAULTS
from ferrule.compat.ucx._interface import EndpointBase, InterfaceBase
from ferrule.compat.ucx._matching import CONNECT_ATTEMPTS


class Endpoint(EndpointBase, Closing):
    """Sends active messages to one peer. What the peer sends goes to the interface's handlers."""

    def connect(
        self,
        device_address: Buffer,
        endpoint_address: Buffer,
        *,
        timeout: float | None = CONNECT_TIMEOUT,
    ) -> None:
        """Pairs an endpoint from `Interface.endpoint` with the peer's, which must do the same.

        It does not wait for the peer; `flush` does.
        """
        check_timeout(timeout)
        finish(self._sender.hub.pair(self._sender, device_address, endpoint_address), timeout)

    def send(self, id: int, data: Buffer, *, timeout: float | None = None) -> None:
        """Queues a copy of `data`, up to 65,536 bytes, for the peer's handler of `id`.

        It waits only while the queue is full; after a timeout the message is not sent. Raises
        MessageTooLarge, Closed, or the error that ended the endpoint, such as PeerLost.
        """
        check_timeout(timeout)
        if task := self._sender.send(id, data):
            finish(task, timeout)

    def keepalive(self, *, timeout: float | None = None) -> None:
        """Sends UCX's keepalive, which is never answered but shows up a peer that has gone."""
        check_timeout(timeout)
        if task := self._sender.keepalive():
            finish(task, timeout)

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the connection is made and the peer has read all that was sent before.

        Raises as `send` does. A timeout withdraws nothing.
        """
        check_timeout(timeout)
        finish(self._sender.flush(), timeout)

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Delivers what was sent. The peer can still send to the interface. May be repeated.

        It raises if messages were lost and no earlier call has said so. A timeout aborts.
        """
        check_timeout(timeout)
        if not self._sender.hub.reactor.inherited:
            finish(self._sender.close(), timeout)


class Interface(InterfaceBase, Closing):
    """A peer of UCX's TCP transport, listening on one address of this host.

    Handlers run on a thread of their own.
    """

    def __init__(
        self,
        address: AddressLike,
        *,
        peer_timeout: float = DEFAULTS.peer_timeout,
        handshake_timeout: float = DEFAULTS.handshake_timeout,
        connect_attempts: int = CONNECT_ATTEMPTS,
    ) -> None:
        super().__init__(address, peer_timeout, handshake_timeout, connect_attempts, None)
        finish(self._opening, None)

    def connect(
        self,
        device_address: Buffer,
        iface_address: Buffer,
        *,
        timeout: float | None = CONNECT_TIMEOUT,
    ) -> Endpoint:
        """A new endpoint to that interface, as soon as there is a socket.

        Sends are queued until the peer has answered. Raises ConnectionRefusedError if nobody is
        listening, and ValueError for a malformed address or one of the other IP version.
        """
        check_timeout(timeout)
        return Endpoint(self, finish(self._hub.connect(device_address, iface_address), timeout))

    def endpoint(self) -> Endpoint:
        """A new endpoint, to be paired with one of the peer's by `Endpoint.connect`."""
        return Endpoint(self, finish(self._hub.new_endpoint(), None))

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Waits for the running handler, drops the messages behind it, and closes each endpoint.

        May be repeated, and called from a handler. A timeout aborts what is left.
        """
        check_timeout(timeout)
        if not self._opening.reactor.inherited:
            finish(self._hub.close(), timeout)
