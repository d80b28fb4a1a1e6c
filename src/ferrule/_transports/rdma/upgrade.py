"""Moves two ends that have met over TCP to RDMA, between the same two addresses."""

import hmac

from ferrule._base.address import Address
from ferrule._base.errors import ProtocolError, TransportUnavailable
from ferrule._base.operation import Operation
from ferrule._protocol.link import Link
from ferrule._runtime.tasks import Job
from ferrule._transports.opening import Meeting
from ferrule._transports.rdma import linking, starting, sysfs
from ferrule._transports.rdma.endpoints import Endpoint, Holder, Passive
from ferrule._transports.rdma.starting import closed_on_error


class Invitation:
    """Listens on a port of its own for the one client that has the token."""

    def __init__(self, meeting: Meeting, passive: Passive) -> None:
        self._meeting, self._passive = meeting, passive
        self._job: Job[Link] = Job(meeting.reactor, "waiting for RDMA", undo=_close_link)
        self._request: Endpoint | None = None
        self.link: Operation[Link] = self._job
        passive.on_request = self._on_request
        passive.when_ended(self.close)
        self.details = passive.local_address.port.to_bytes(2, "big")

    def close(self) -> None:
        self._passive.close()
        if self._job.cancel() and self._request:
            # After the job has stopped; one that never began would not close it.
            self._meeting.reactor.call_soon(self._request.close)

    def _on_request(self, request: Endpoint) -> None:
        invited = hmac.compare_digest(request.private_data, self._meeting.client_token)
        if not invited or self._job.finished:
            request.reject()
            return
        self._passive.close()
        self._request = request
        self._job.start(self._accept(request))

    async def _accept(self, request: Endpoint) -> Link:
        with closed_on_error(request):
            _check_device(request, self._meeting)
            return await linking.accept(request, self._meeting.server_token, self._meeting.options)


async def invite(meeting: Meeting) -> Invitation:
    here = Address(meeting.local_address.host, 0)
    passive = await starting.listen(meeting.reactor, here, linking.header_for(meeting.options), 8)
    with closed_on_error(passive):
        _check_device(passive, meeting)
        return Invitation(meeting, passive)


async def join(meeting: Meeting, details: bytes) -> Link:
    if len(details) != 2:
        raise ProtocolError(f"{meeting.peer_address} sent an RDMA invitation that names no port")
    there = Address(meeting.peer_address.host, int.from_bytes(details, "big"))

    def check_token(token: bytes) -> None:
        if not hmac.compare_digest(token, meeting.server_token):
            raise ProtocolError(f"{there} is not the program that was met over TCP")

    async def open_one(endpoint: Endpoint) -> Link:
        _check_device(endpoint, meeting)
        return await linking.connect(endpoint, meeting.client_token, meeting.options, check_token)

    here, header = Address(meeting.local_address.host, 0), linking.header_for(meeting.options)
    return await starting.dial(meeting.reactor, there, here, header, open_one)


def _check_device(holder: Holder, meeting: Meeting) -> None:
    name = holder.device_name
    if name and not meeting.options.takes_software_rdma and sysfs.is_software(name):
        raise TransportUnavailable(sysfs.software_passed_over(name))


def _close_link(link: Link) -> None:
    link.close()
