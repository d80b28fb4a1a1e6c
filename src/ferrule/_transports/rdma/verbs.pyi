from ferrule._base.options import Buffer

LOCAL_WRITE: int
REMOTE_WRITE: int
REMOTE_READ: int
SEND: int
READ: int
WRITE: int

def locked_memory_limit() -> int: ...
def registered_bytes() -> int: ...
def status_text(status: int) -> str: ...

class Device:
    name: str
    iwarp: bool
    has_xrc: bool
    max_queue_pairs: int
    max_queue_depth: int
    max_shared_queues: int
    max_responder_resources: int
    max_initiator_depth: int
    def __init__(self, name: str) -> None: ...
    def port(self, number: int) -> tuple[bool, int]: ...
    def disown(self) -> None: ...

class Domain:
    device: Device
    def __init__(self, device: Device) -> None: ...
    def close(self) -> None: ...

class Memory:
    address: int
    size: int
    key: int
    def __init__(self, domain: Domain, buffer: Buffer, access: int) -> None: ...
    def close(self) -> None: ...

class SharedQueue:
    def __init__(self, domain: Domain, depth: int) -> None: ...
    def post_receive(self, ticket: int, memory: Memory, offset: int, size: int) -> None: ...
    def close(self) -> None: ...

class QueuePair:
    domain: Domain
    shared: SharedQueue | None
    number: int
    fd: int
    max_inline: int
    def __init__(
        self,
        domain: Domain,
        send_depth: int,
        receive_depth: int,
        *,
        shared: SharedQueue | None = None,
        datagram: bool = False,
    ) -> None: ...
    def post_receive(self, ticket: int, memory: Memory, offset: int, size: int) -> None: ...
    def post(
        self,
        ticket: int,
        opcode: int,
        memory: Memory,
        offset: int,
        size: int,
        address: int = 0,
        key: int = 0,
    ) -> None: ...
    def poll(self) -> list[tuple[int, int, int]]: ...
    def arm(self) -> None: ...
    def drain(self) -> bool: ...
    def halt(self) -> None: ...
    def close(self) -> None: ...
    def disown(self) -> None: ...
