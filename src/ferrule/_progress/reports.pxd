from libc.stdint cimport uint64_t

from ferrule._progress.channel cimport Channel
from ferrule._protocol.outbox cimport Outbox, Send

cdef enum Obstacle:  # to a send
    NO_OBSTACLE
    PEER_IS_FULL
    NEEDS_RECEIVE  # it is larger than the peer's max_buffered
    TRANSPORT


cdef Obstacle obstacle_to(Outbox outbox, Send* send) noexcept nogil
cdef str explain_obstacle(Channel channel, Obstacle obstacle)
cdef str explain_queue(Channel channel, uint64_t tag)
