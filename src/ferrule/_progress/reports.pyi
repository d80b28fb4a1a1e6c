from typing import TypedDict

from ferrule._progress.channel import Channel

class Activity(TypedDict):
    sends_pending: int
    receives_pending: int
    queued_by_tag: dict[int, int]
    blocked_on: str | None
    bytes_got: int
    bytes_put: int
    idle_seconds: float

def activity(channel: Channel) -> Activity: ...
