"""A further queue pair of a connection, on which memory is read and written where it lies.

A key that is used after it was taken back breaks the queue pair. That costs only the rail: what
was under way goes through the connection's stream, and the rail is dialed again.
"""

cimport cython

from ferrule._base.native cimport load_acquire


@cython.final
@cython.no_gc
cdef class Rail:
    def __init__(self, int index, RdmaStream stream not None, Pins pins not None, pace):
        self.index, self.stream, self.pins = index, stream, pins
        self.queue = WorkQueue(stream, pace)
        self.grantor, self.keys = Grantor(self.queue, pins, index), PeerKeys(stream)
        self.lock_limit = stream.pair.domain.lock_limit()
        self.iwarp = stream.pair.domain.device.iwarp

    @property
    def dropped(self):
        """Whether the engine has let go of it, so that its stream may be closed."""
        return load_acquire(&self.is_dropped) != 0

    cdef bint has_news(self) noexcept nogil:
        return (
            self.stream.ending.kind
            or self.stream.arrival_count
            or self.stream.last_success > self.queue.retired
            or self.grantor.has_work()
        )
