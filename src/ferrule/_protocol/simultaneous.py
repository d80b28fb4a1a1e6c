"""How two peers that dial each other at once end up with one connection.

Only one of them may choose, or each could keep what the other drops. That is the higher one: by
listening address in UCX's protocol, and by node id in ours. It keeps the first connection that
it can, and says so on that connection. The lower one drops nothing until it has heard, since a
dialer whose socket is closed would dial again.
"""

import enum


class Verdict(enum.Enum):
    KEEP = "keep it, and tell the peer"
    HOLD = "hold it until the peer has chosen"
    DROP = "drop it, since another was chosen"


_VERDICTS = {
    # (we are the higher one, a connection that was chosen is open)
    (True, False): Verdict.KEEP,
    (False, False): Verdict.HOLD,
    (True, True): Verdict.DROP,
    (False, True): Verdict.DROP,
}


def judge(*, higher: bool, settled: bool) -> Verdict:
    """What to do with one more connection to a peer."""
    return _VERDICTS[higher, settled]
