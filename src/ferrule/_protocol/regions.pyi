from ferrule._protocol.operation import Operation

class Exposure(Operation[None]):
    @property
    def key(self) -> bytes: ...
