"""Private data that may be chosen once the local device is known. This loads no rdma-core."""

import threading
from collections.abc import Callable

from ferrule._base.errors import Error
from ferrule._base.operation import Operation
from ferrule._base.options import Buffer, check_private_data
from ferrule._runtime.tasks import outcome

Chooser = Callable[[str], Buffer]
Checked = bytes | Chooser


def check(data: Buffer | Chooser, limit: int) -> Checked:
    return data if callable(data) else check_private_data(data, limit)


async def for_device(data: Checked, device_name: str, limit: int) -> bytes:
    """In a job. The function is the application's and may block, so it gets a thread."""
    if isinstance(data, bytes):
        return data
    chosen: Operation[bytes] = Operation()

    def choose() -> None:
        try:
            chosen.succeed(check_private_data(data(device_name), limit))
        except Exception as error:
            chosen.fail(error)
        except BaseException as error:  # which would end the service thread
            chosen.fail(Error(f"the function for the private data raised {error!r}"))

    threading.Thread(target=choose, name="ferrule-private-data", daemon=True).start()
    return await outcome(chosen)
