"""libfabric's XRC connections: their private data, and how two one-way halves become one."""

import enum
import struct
from collections import OrderedDict
from typing import NamedTuple

from ferrule._base.errors import PeerLost, ProtocolError
from ferrule._protocol.rdma_headers import Room
from ferrule.compat.libfabric._header import LibfabricHeader

VERSION = 2
_FIELDS = struct.Struct(">BBHIII")
_LARGEST_NUMBER = 2**24 - 1  # of a queue pair or a shared receive queue
ANSWERS_KEPT = 4096
ANSWER_LIFETIME = 120.0  # the kernel repeats a request for about 70 s


class Fields(NamedTuple):
    """An answer repeats the direction, the port and the tag of its request."""

    reciprocal: bool
    port: int  # where the sender of the request listens
    target: int  # the queue pair to share, or 0 to ask for a new one
    queue: int  # the sender's shared receive queue, or 0 in a reject
    tag: int

    @classmethod
    def unpack(cls, raw: bytes, peer: object) -> "Fields":
        if len(raw) < _FIELDS.size:
            raise ProtocolError(f"{peer} sent {len(raw)} bytes, too few for an XRC header")
        version, reciprocal, port, target, queue, tag = _FIELDS.unpack_from(raw)
        if version != VERSION:
            raise ProtocolError(
                f"{peer} does not speak version {VERSION} of libfabric's XRC protocol (its first "
                f"byte is {version}); both sides need XRC, and libfabric 1.10 or later"
            )
        if reciprocal > 1 or max(target, queue) > _LARGEST_NUMBER:
            raise ProtocolError(f"{peer} sent an XRC header that makes no sense: {raw[:16].hex()}")
        return cls(bool(reciprocal), port, target, queue, tag)

    def pack(self) -> bytes:
        return _FIELDS.pack(VERSION, *self)

    def answer(self, queue: int = 0) -> "Fields":
        return self._replace(target=0, queue=queue)


class Dropped(PeerLost):
    """A request was refused with no data, so by no application."""


class XrcHeader(LibfabricHeader):
    """Puts `fields` before libfabric's own header. A listener has none until a request comes."""

    room = Room(*(size - _FIELDS.size for size in LibfabricHeader.room))

    def __init__(self, fields: Fields | None = None) -> None:
        self.fields = fields

    def pack(self, payload: bytes) -> bytes:
        return self.fields.pack() + super().pack(payload) if self.fields else b""

    def unpack(self, raw: bytes, peer: object) -> bytes:
        theirs, ours = Fields.unpack(raw, peer), self.fields
        if not theirs.queue:
            raise ProtocolError(f"{peer} named no shared receive queue; is its endpoint XRC?")
        if ours is None and not (theirs.reciprocal or theirs.port):
            raise ProtocolError(f"{peer} named no port for the reciprocal connection")
        if ours and (ours.reciprocal, ours.tag) != (theirs.reciprocal, theirs.tag):
            raise ProtocolError(f"{peer} answered some other XRC request: {raw[:16].hex()}")
        return super().unpack(raw[_FIELDS.size :], peer)

    def refusal(self, raw: bytes, peer: object) -> OSError:
        if not any(raw):
            return Dropped(
                f"{peer} refused the XRC request with no XRC header; is its endpoint XRC?"
            )
        try:
            Fields.unpack(raw, peer)
        except ProtocolError as error:
            return error
        return LibfabricHeader().refusal(raw[_FIELDS.size :], peer)


class Answer(NamedTuple):
    """What a service-id request was told. One that was rejected has no target queue pair."""

    data: bytes
    target: int | None


class Answers:
    """The latest answers, for requests that come again because theirs was lost."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, Fields], tuple[Answer, float]] = OrderedDict()

    def keep(self, host: str, request: Fields, answer: Answer, now: float) -> None:
        self._kept[host, request] = answer, now + ANSWER_LIFETIME
        if len(self._kept) > ANSWERS_KEPT:
            self._kept.popitem(last=False)

    def find(self, host: str, request: Fields, now: float) -> Answer | None:
        answer, expiry = self._kept.get((host, request), (None, now))
        return answer if expiry > now else None


class State(enum.Enum):
    DIALING = "waiting for the original half to be accepted"
    DIALING_ASKED = "holding a reciprocal request that came first"
    AWAITING = "waiting for the reciprocal request"
    ANSWERING = "accepting the reciprocal half"
    ACCEPTING = "accepting the original half"
    DIALING_BACK = "dialing the reciprocal half"
    CONNECTED = "connected"
    FAILED = "failed"


class Event(enum.Enum):
    ORIGINAL_UP = enum.auto()
    RECIPROCAL_ASKED = enum.auto()
    RECIPROCAL_UP = enum.auto()
    RELEASED = enum.auto()  # the peer disconnected the id of a half that was up
    FAILURE = enum.auto()  # a reject, an error, a timeout, or our caller giving up


class Action(enum.Enum):
    NOTHING = enum.auto()
    AWAIT_RECIPROCAL = enum.auto()
    HOLD_REQUEST = enum.auto()
    ACCEPT_REQUEST = enum.auto()
    REFUSE_REQUEST = enum.auto()
    DIAL_BACK = enum.auto()
    REPORT_SUCCESS = enum.auto()
    REPORT_FAILURE = enum.auto()


TRANSITIONS: dict[tuple[State, Event], tuple[State, Action]] = {
    (State.DIALING, Event.ORIGINAL_UP): (State.AWAITING, Action.AWAIT_RECIPROCAL),
    (State.AWAITING, Event.RECIPROCAL_ASKED): (State.ANSWERING, Action.ACCEPT_REQUEST),
    # The reciprocal request overtakes a reply that is lost or slow.
    (State.DIALING, Event.RECIPROCAL_ASKED): (State.DIALING_ASKED, Action.HOLD_REQUEST),
    (State.DIALING_ASKED, Event.ORIGINAL_UP): (State.ANSWERING, Action.ACCEPT_REQUEST),
    (State.ANSWERING, Event.RECIPROCAL_UP): (State.CONNECTED, Action.REPORT_SUCCESS),
    (State.ACCEPTING, Event.ORIGINAL_UP): (State.DIALING_BACK, Action.DIAL_BACK),
    (State.DIALING_BACK, Event.RECIPROCAL_UP): (State.CONNECTED, Action.REPORT_SUCCESS),
    # Each side lets go of the ids once it has both halves, and the peer may get there first.
    (State.ANSWERING, Event.RELEASED): (State.ANSWERING, Action.NOTHING),
    (State.DIALING_BACK, Event.RELEASED): (State.DIALING_BACK, Action.NOTHING),
}


class Machine:
    """Starts as DIALING or ACCEPTING, and reports at most once."""

    def __init__(self, state: State) -> None:
        self.state = state

    @property
    def over(self) -> bool:
        return self.state in (State.CONNECTED, State.FAILED)

    def handle(self, event: Event) -> Action:
        if row := TRANSITIONS.get((self.state, event)):
            self.state, action = row
            return action
        if event is Event.RECIPROCAL_ASKED:
            return Action.REFUSE_REQUEST
        if event in (Event.RELEASED, Event.FAILURE) and not self.over:
            self.state = State.FAILED
            return Action.REPORT_FAILURE
        return Action.NOTHING
