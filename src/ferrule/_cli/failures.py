"""How the command fails: one line that names the step, and an exit status."""

import contextlib
import enum
import socket
from collections.abc import Iterator

import ferrule


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    REFUSED = 4
    UNAVAILABLE = 5


class Failure(Exception):
    def __init__(self, step: str, reason: str, status: Exit = Exit.FAILED) -> None:
        super().__init__(f"{step}: {reason}")
        self.step, self.reason, self.status = step, reason, status


# The first that matches counts.
_STATUSES = (
    (ValueError, Exit.USAGE),
    (ferrule.TransportUnavailable, Exit.UNAVAILABLE),
    (ferrule.Rejected | ferrule.AuthenticationError, Exit.REFUSED),
    (ferrule.ProtocolError | ferrule.PeerLost, Exit.FAILED),
    (socket.gaierror, Exit.UNREACHABLE),
)


@contextlib.contextmanager
def step(name: str, otherwise: Exit = Exit.FAILED) -> Iterator[None]:
    """Turns what the library raises into a Failure. Print nothing inside: that can fail too."""
    try:
        yield
    except (OSError, ValueError) as error:
        status = next((code for kind, code in _STATUSES if isinstance(error, kind)), otherwise)
        raise Failure(name, reason_of(error), status) from None


def reason_of(error: Exception) -> str:
    return " ".join(str(getattr(error, "strerror", None) or error).split())
