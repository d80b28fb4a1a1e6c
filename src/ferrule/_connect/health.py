"""A listener's own answer to `ferrule ping`, which its application never sees."""

from ferrule._progress.channel import Channel
from ferrule._runtime.listening import PendingRequest
from ferrule._runtime.reactor import log
from ferrule._runtime.tasks import Job

HEALTH_CHECK = b"\x89ferrule ping"  # as the private data of a request


def answer(reply: bytes, request: PendingRequest[Channel]) -> bool:
    """Returns whether the request was a health check."""
    if request.private_data != HEALTH_CHECK:
        return False
    job: Job[None] = Job(request.listener.reactor, "")
    job.start_now(_accept_and_abort(request, reply))
    return True


async def _accept_and_abort(request: PendingRequest[Channel], reply: bytes) -> None:
    """A clean close would let a client that no application has admitted fill `max_buffered`."""
    try:
        (await request.run_accept(reply)).abort("the health check is over")
    except OSError as error:
        log.debug("%s: health check not answered: %s", request.peer_address, error)
