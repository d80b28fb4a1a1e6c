from ferrule._protocol.link import Link

SIZE: int

class RingLink(Link): ...
