"""ferrule's errors as PyTorch's programs expect them: each is a `RuntimeError` too."""

from torch.distributed import DistBackendError

import ferrule


class Error(ferrule.Error, DistBackendError):
    pass


class GroupBroken(ferrule.GroupBroken, Error):
    pass


class Mismatch(ferrule.Mismatch, Error):
    pass


class Timeout(TimeoutError, DistBackendError):
    pass


def translated(error: OSError) -> OSError:
    if isinstance(error, Error | Timeout):
        return error
    twins = {ferrule.Mismatch: Mismatch, ferrule.GroupBroken: GroupBroken, TimeoutError: Timeout}
    kind = next((twins[base] for base in type(error).__mro__ if base in twins), Error)
    # Programs tell a timeout by that word, with a space on each side.
    is_late = kind is Timeout or (isinstance(error, ferrule.GroupBroken) and bool(error.late))
    twin: OSError = kind(f"the timeout has run out: {error}" if is_late else str(error))
    twin.__dict__.update(error.__dict__)
    return twin
