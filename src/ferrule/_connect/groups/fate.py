"""Why a group takes no more calls."""

from ferrule._base.errors import Closed, Error, GroupBroken, Mismatch
from ferrule._protocol.group_messages import Notice

LATER = 2**63 - 1  # as the number of a call: after all that have been entered


class Fate:
    """The service thread sets it, and any thread reads it."""

    def __init__(self) -> None:
        self.cause: Notice | None = None
        self.closed = ""  # or else, why
        self.last_call = LATER  # later ones are refused because it is closed, not broken

    def explain(self, number: int = LATER) -> Error:
        """The error of the call with this number."""
        cause = self.cause
        if cause is None or number > self.last_call:
            return Closed(self.closed)
        if number <= cause.mismatch:
            return Mismatch(cause.text)
        text = f"the group is broken: {cause.text}"
        return GroupBroken(text, lost=tuple(cause.lost), late=tuple(cause.late))
