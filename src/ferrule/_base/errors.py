"""The exceptions that ferrule raises, and how a peer's text is quoted in them."""

import errno


class Error(OSError):
    """The base of ferrule's own exceptions."""


class Rejected(Error, ConnectionRefusedError):
    """The server's application said no; `private_data` is what it said."""

    def __init__(self, message: str, private_data: bytes = b"") -> None:
        super().__init__(message)
        self.private_data = private_data


class Closed(Error):
    """The connection or listener was closed on purpose, by either side."""


class PeerLost(Error, ConnectionResetError):
    """The peer died, aborted or cannot be reached. `reason` is what it said, if anything."""

    def __init__(self, *args: object, reason: str = "") -> None:
        super().__init__(*args)
        self.reason = reason


class Withdrawn(Error):
    """The sender took back the message that `probe` reported. The connection lives."""


class BufferTooSmall(Error):
    """The next message needs `size` bytes. It is still queued."""

    def __init__(self, message: str, size: int = 0) -> None:
        super().__init__(message)
        self.size = size


class MessageTooLarge(Error):
    """A message or private data is over the limit. Nothing was sent."""


class AuthenticationError(Error):
    """The secrets differ, a certificate failed a check, or only one side has either."""


class ProtocolError(Error):
    """The peer broke the protocol, which ended its connection."""


class TransportUnavailable(Error):
    """A transport that was demanded cannot be had."""


class AccessDenied(Error):
    """A `get` or `put` had a wrong or closed key, was out of bounds, or may not write."""


class GroupBroken(Error):
    """A group can make no more calls. `lost` and `late` are the ranks that caused it, if any."""

    def __init__(
        self, *args: object, lost: tuple[int, ...] = (), late: tuple[int, ...] = ()
    ) -> None:
        super().__init__(*args)
        self.lost, self.late = lost, late


class Mismatch(Error):
    """The members of a group made different calls, which has broken it."""


for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "ferrule"


def inherited_error() -> Error:
    return Error("this object belongs to the process that forked this one; make a new one here")


def blamed(peer: object, error: ProtocolError) -> ProtocolError:
    """Parsers say what was wrong; this adds who sent it."""
    return ProtocolError(f"{peer} broke the protocol: {error}")


def rejected(peer: object, private_data: bytes) -> Rejected:
    text = private_data.rstrip(b"\0")  # which RDMA fabrics pad with
    reason = f": '{printable(text, 80)}'" if text else ""
    return Rejected(f"{peer} rejected the connection{reason}", private_data)


def nobody_listening(peer: object) -> ConnectionRefusedError:
    return ConnectionRefusedError(errno.ECONNREFUSED, f"nobody is listening at {peer}")


def fresh_copy(error: BaseException) -> BaseException:
    """An exception that is raised twice would pile up tracebacks, and keep their frames alive."""
    twin = type(error)(*error.args)
    twin.__dict__.update(error.__dict__)
    twin.__cause__ = error.__cause__
    return twin


def printable(text: bytes, limit: int = 400) -> str:
    """A peer's bytes, made safe for a log or a terminal."""
    return "".join(chr(byte) if 32 <= byte < 127 else f"\\x{byte:02x}" for byte in text[:limit])
