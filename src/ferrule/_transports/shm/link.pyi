from ferrule._transports.shm.ring import RingLink

class ShmLink(RingLink):
    def __init__(
        self, fd: int, memory: int, is_server: bool, pid: int, splits: bool, slow_path: str | None
    ) -> None: ...
