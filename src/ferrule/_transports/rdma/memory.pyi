from ferrule._transports.rdma.stream import RdmaStream

SEND_DEPTH: int

def attach(stream: RdmaStream, piece_size: int, read_size: int) -> None: ...
