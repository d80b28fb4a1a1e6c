from ferrule._base.operation import Operation

def new_key() -> bytes: ...

class Exposure(Operation[None]):
    @property
    def key(self) -> bytes: ...
