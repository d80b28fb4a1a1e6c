from ferrule._transports.rdma.verbs import Device

LAST_RECEIVE: int
DEVICE_FAULT: int
PORT_DOWN: int
PAIR_FAULTS: frozenset[int]
QUEUE_FAULTS: frozenset[int]
PORT_CHANGES: frozenset[int]

def descriptor(device: Device) -> int: ...
def next_event(device: Device) -> tuple[int, int] | None: ...
def describe(kind: int) -> str: ...
