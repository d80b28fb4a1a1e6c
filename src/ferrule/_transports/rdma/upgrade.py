"""Moves the two ends of a TCP handshake to RDMA, between the same two addresses."""

import hmac

from ferrule._base.address import Address
from ferrule._base.errors import ProtocolError, TransportUnavailable
from ferrule._base.operation import Operation
from ferrule._protocol.stream import Stream
from ferrule._runtime.tasks import Job
from ferrule._transports.opening import HandshakeInfo
from ferrule._transports.rdma import linking, starting, sysfs
from ferrule._transports.rdma.endpoints import Endpoint, Holder, Passive
from ferrule._transports.rdma.starting import closed_on_error
from ferrule._transports.rdma.tuning import Tuning


class Invitation:
    """Listens on a port of its own for the one client that has the token."""

    def __init__(self, handshake: HandshakeInfo, passive: Passive) -> None:
        self._handshake, self._passive = handshake, passive
        self._job: Job[Stream] = Job(handshake.reactor, "waiting for RDMA", undo=_close_stream)
        self._request: Endpoint | None = None
        self.stream: Operation[Stream] = self._job
        passive.on_request = self._on_request
        passive.when_ended(self.close)
        self.details = passive.local_address.port.to_bytes(2, "big")

    def close(self) -> None:
        self._passive.close()
        if self._job.cancel() and self._request:
            # After the job has stopped; one that never began would not close it.
            self._handshake.reactor.call_soon(self._request.close)

    def _on_request(self, request: Endpoint) -> None:
        invited = hmac.compare_digest(request.private_data, self._handshake.client_token)
        if not invited or self._job.finished:
            request.reject()
            return
        self._passive.close()
        self._request = request
        self._job.start(self._accept(request))

    async def _accept(self, request: Endpoint) -> Stream:
        with closed_on_error(request):
            _check_device(request, self._handshake)
            return await linking.accept(
                request, self._handshake.server_token, self._handshake.options
            )


async def invite(handshake: HandshakeInfo) -> Invitation:
    here = Address(handshake.local_address.host, 0)
    header, tuning = linking.header_for(handshake.options), Tuning.of(handshake.options)
    passive = await starting.listen(handshake.reactor, here, header, 8, tuning=tuning)
    with closed_on_error(passive):
        _check_device(passive, handshake)
        return Invitation(handshake, passive)


async def join(handshake: HandshakeInfo, details: bytes) -> Stream:
    if len(details) != 2:
        raise ProtocolError(f"{handshake.peer_address} sent an RDMA invitation that names no port")
    there = Address(handshake.peer_address.host, int.from_bytes(details, "big"))

    def check_token(token: bytes) -> None:
        if not hmac.compare_digest(token, handshake.server_token):
            raise ProtocolError(f"{there} is not the program that answered over TCP")

    async def open_one(endpoint: Endpoint) -> Stream:
        _check_device(endpoint, handshake)
        return await linking.connect(
            endpoint, handshake.client_token, handshake.options, check_token
        )

    here, header = Address(handshake.local_address.host, 0), linking.header_for(handshake.options)
    tuning = Tuning.of(handshake.options)
    return await starting.dial(handshake.reactor, there, here, header, open_one, tuning=tuning)


def _check_device(holder: Holder, handshake: HandshakeInfo) -> None:
    name = holder.device_name
    if name and not handshake.options.takes_software_rdma and sysfs.is_software(name):
        raise TransportUnavailable(sysfs.software_passed_over(name))


def _close_stream(stream: Stream) -> None:
    stream.close()
