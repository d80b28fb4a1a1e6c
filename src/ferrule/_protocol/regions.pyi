from ferrule._protocol.operation import Operation

KEY_SIZE: int

class Exposure(Operation[None]):
    @property
    def key(self) -> bytes: ...
