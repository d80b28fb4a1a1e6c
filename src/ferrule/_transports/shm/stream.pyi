from ferrule._protocol.stream import Stream

SIZE: int

class ShmStream(Stream):
    def __init__(self, fd: int, memory: int, is_server: bool) -> None: ...
