"""The life of one id of the RDMA connection manager, whatever order its events come in."""

import enum
import errno


class Event(enum.IntEnum):
    """What the kernel reports, with librdmacm's numbers."""

    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    ADDR_CHANGE = 14
    TIMEWAIT_EXIT = 15


class Call(enum.Enum):
    """What our own side does."""

    LISTEN = enum.auto()
    RESOLVE = enum.auto()
    CONNECT = enum.auto()
    CONFIRM = enum.auto()
    ACCEPT = enum.auto()
    REPLY = enum.auto()  # accepts a service-id request, to which no confirmation follows


class State(enum.Enum):
    IDLE = "starting"
    LISTENING = "listening"
    RESOLVING_ADDRESS = "resolving the address"
    RESOLVING_ROUTE = "resolving the route"
    ROUTED = "preparing the request"
    CONNECTING = "waiting for an answer"
    RESPONDED = "confirming"
    REQUESTED = "preparing the answer"
    ACCEPTING = "waiting for the confirmation"
    CONNECTED = "connected"
    ENDED = "ended"


class Cause(enum.Enum):
    """Why an id ended."""

    ADDRESS_ERROR = "its address cannot be resolved"
    ROUTE_ERROR = "no route to it was found"
    CONNECT_ERROR = "the connection could not be set up"
    UNREACHABLE = "it is unreachable, or did not answer in the time that the fabric allows"
    NOBODY_LISTENING = "nobody is listening"
    REJECTED = "it rejected the request"
    STALE = "it still has an earlier connection with this queue pair's number"
    RESET = "it reset the connection"
    DISCONNECTED = "it disconnected"
    DEVICE_REMOVED = "the RDMA device was removed"
    DEVICE_FAILED = "the RDMA device failed"
    PAIR_FAILED = "the RDMA device stopped the queue pair"
    ADDRESS_CHANGED = "the local address moved to another RDMA device"
    CHANNEL_FAILED = "RDMA events cannot be read, as happens when a process changes its user"
    CLOSED = "it was closed on this side"


class PortSpace(enum.IntEnum):
    TCP = 0x106  # connections
    UDP = 0x111  # service-id requests


TRANSITIONS: dict[tuple[State, Event | Call], State | Cause] = {
    (State.IDLE, Call.LISTEN): State.LISTENING,
    (State.IDLE, Call.RESOLVE): State.RESOLVING_ADDRESS,
    (State.RESOLVING_ADDRESS, Event.ADDR_RESOLVED): State.RESOLVING_ROUTE,
    (State.RESOLVING_ROUTE, Event.ROUTE_RESOLVED): State.ROUTED,
    (State.ROUTED, Call.CONNECT): State.CONNECTING,
    (State.CONNECTING, Event.CONNECT_RESPONSE): State.RESPONDED,
    (State.RESPONDED, Call.CONFIRM): State.CONNECTED,
    # iWARP and service-id requests have no third step.
    (State.CONNECTING, Event.ESTABLISHED): State.CONNECTED,
    (State.CONNECTING, Event.REJECTED): Cause.REJECTED,
    (State.REQUESTED, Call.ACCEPT): State.ACCEPTING,
    (State.REQUESTED, Call.REPLY): State.CONNECTED,
    (State.ACCEPTING, Event.ESTABLISHED): State.CONNECTED,
    (State.CONNECTED, Event.DISCONNECTED): Cause.DISCONNECTED,
}

# What an event means in every state that has no row above.
FAILURES = {
    Event.ADDR_ERROR: Cause.ADDRESS_ERROR,
    Event.ROUTE_ERROR: Cause.ROUTE_ERROR,
    Event.CONNECT_ERROR: Cause.CONNECT_ERROR,
    Event.UNREACHABLE: Cause.UNREACHABLE,
    # Only a client that is waiting for its answer can be rejected.
    Event.REJECTED: Cause.RESET,
    # It may overtake the response or the confirmation.
    Event.DISCONNECTED: Cause.RESET,
    Event.DEVICE_REMOVAL: Cause.DEVICE_REMOVED,
    Event.ADDR_CHANGE: Cause.ADDRESS_CHANGED,
}

# The status of a refusal: InfiniBand's reasons are positive, and iWARP's are negated errnos.
REFUSALS = {
    (PortSpace.TCP, Event.REJECTED, 8): Cause.NOBODY_LISTENING,
    (PortSpace.TCP, Event.REJECTED, 10): Cause.STALE,
    (PortSpace.TCP, Event.REJECTED, 28): Cause.REJECTED,
    (PortSpace.TCP, Event.REJECTED, -errno.ECONNREFUSED): Cause.REJECTED,
    (PortSpace.TCP, Event.REJECTED, -errno.ECONNRESET): Cause.NOBODY_LISTENING,
    (PortSpace.UDP, Event.UNREACHABLE, 1): Cause.NOBODY_LISTENING,
    (PortSpace.UDP, Event.UNREACHABLE, 2): Cause.REJECTED,
}


def iwarp_status(status: int, *, has_data: bool, software: bool) -> int:
    """The status of a refusal, as irdma and cxgb4 give it.

    Soft-iWARP calls a reject a reset, and fails the call itself if nobody is listening.
    """
    if status == -errno.ECONNRESET and (has_data or software):
        return -errno.ECONNREFUSED
    return status


class Machine:
    """Ends once, with one cause, and never moves afterwards."""

    def __init__(self, port_space: PortSpace, state: State = State.IDLE) -> None:
        self.port_space = port_space
        self.state = state
        self.cause: Cause | None = None

    def call(self, call: Call) -> bool:
        """Returns false if the call may not be made now."""
        return self._move(TRANSITIONS.get((self.state, call)))

    def handle(self, event: Event, status: int = 0) -> bool:
        """Returns false if the event means nothing now."""
        outcome = TRANSITIONS.get((self.state, event)) or FAILURES.get(event)
        if self.state is State.CONNECTING:
            if outcome is Cause.REJECTED:
                outcome = Cause.CONNECT_ERROR  # unless the status says who refused
            outcome = REFUSALS.get((self.port_space, event, status), outcome)
        if isinstance(outcome, State) and status:
            outcome = Cause.CONNECT_ERROR
        return self._move(outcome)

    def end(self, cause: Cause) -> bool:
        """Returns false if it had ended already."""
        return self._move(cause)

    def _move(self, outcome: State | Cause | None) -> bool:
        if outcome is None or self.state is State.ENDED:
            return False
        if isinstance(outcome, Cause):
            self.state, self.cause = State.ENDED, outcome
        else:
            self.state = outcome
        return True
