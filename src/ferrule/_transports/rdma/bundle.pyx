"""A connection's stream together with its rails, as the engine and the service thread see them.

The engine sleeps on one descriptor for all of them. The service thread dials the rails, and never
has the connection's lock, so what passes between the two goes through mailboxes here.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memmove
from posix.uio cimport iovec

from ferrule._base.descriptors cimport Descriptor, close_descriptor, own_descriptor
from ferrule._base.epoll cimport EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLLIN, control, epoll_create1
from ferrule._base.native cimport exchange, load_acquire, store_release
from ferrule._base.threads cimport Mutex, lock, unlock
from ferrule._transports.rdma.memory cimport RdmaMemory
from ferrule._transports.rdma.queue cimport MAX_RAILS
from ferrule._transports.rdma.rail cimport Rail
from ferrule._transports.rdma.stream cimport RdmaStream
from ferrule._transports.rdma.verbs cimport fail

cdef enum:
    MAX_NOTES = 8  # further ones are lost, which whoever waits for an answer has to allow for
    NOTE_SIZE = 200

RAILS = MAX_RAILS
MAX_NOTE = NOTE_SIZE

cdef struct Note:
    int size
    char data[NOTE_SIZE]

cdef struct Notes:
    int count
    Note items[MAX_NOTES]


cdef void add_note(Notes* notes, char* data, int size) noexcept nogil:
    if notes.count < MAX_NOTES:
        notes.items[notes.count].size = size
        memcpy(notes.items[notes.count].data, data, size)
        notes.count += 1


@cython.final
cdef class Bundle(RdmaStream):
    cdef RdmaMemory remote
    cdef Descriptor epoll
    cdef Mutex mutex  # of the notes
    cdef Notes incoming, outgoing
    cdef uint64_t new_rails[MAX_RAILS]
    cdef uint64_t has_new_rails
    cdef public object dialer

    def __init__(self, pins, *args, **options):
        """`pins` are those of its device. The rest is as for any `RdmaStream`."""
        RdmaStream.__init__(self, *args, **options)
        self.epoll = own_descriptor(epoll_create1(EPOLL_CLOEXEC))
        if self.epoll.fd < 0 or control(self.epoll.fd, EPOLL_CTL_ADD, self.pair.fd, EPOLLIN, 0):
            fail("epoll")
        self.fd = self.epoll.fd
        self.memory = self.remote = RdmaMemory(self, pins, self.fd)

    def __dealloc__(self):
        close_descriptor(&self.epoll)

    # For the service thread

    @property
    def wanted_rails(self):
        return load_acquire(&self.remote.wanted)

    def add_rail(self, Rail rail not None):
        """The caller holds it until it is dropped, or this is closed."""
        cdef void* unseen = <void*>exchange(&self.new_rails[rail.index], <uint64_t><void*>rail)
        if unseen != NULL:
            store_release(&(<Rail>unseen).is_dropped, True)
        store_release(&self.has_new_rails, True)
        self.report_change()

    def send_note(self, bytes note not None):
        cdef char* data = note
        cdef int size = len(note)
        if not 0 < size <= NOTE_SIZE:
            raise ValueError(f"a note of {size} bytes")
        lock(&self.mutex)
        add_note(&self.outgoing, data, size)
        store_release(&self.has_notes, True)
        unlock(&self.mutex)
        self.report_change()

    def take_notes(self):
        cdef Notes notes
        lock(&self.mutex)
        notes = self.incoming
        self.incoming.count = 0
        unlock(&self.mutex)
        return [notes.items[index].data[:notes.items[index].size] for index in range(notes.count)]

    def report_change(self):
        if self.on_change is not None:
            self.on_change()

    def serve(self):
        if self.dialer is not None:
            self.dialer.serve()

    def stats(self):
        dialer = self.dialer
        return {} if dialer is None else dialer.stats()

    def close(self):
        RdmaStream.close(self)
        close_descriptor(&self.epoll)
        self.remote.stream, self.remote.pins, self.dialer = None, None, None

    # For the engine

    cdef void take_note(self, char* data, int length) noexcept nogil:
        if length > NOTE_SIZE:
            self.violation("it sent a note that is too long")
            return
        lock(&self.mutex)
        add_note(&self.incoming, data, length)
        unlock(&self.mutex)
        self.needs_service = True

    cdef void send_notes(self) noexcept nogil:
        cdef Note* notes = self.outgoing.items
        cdef iovec piece
        lock(&self.mutex)
        while self.outgoing.count and self.data_room() > 0:
            piece = iovec(&notes.data[0], notes.size)
            self.send(&piece, piece.iov_len, 1, True)
            self.outgoing.count -= 1
            memmove(notes, notes + 1, self.outgoing.count * sizeof(Note))
        store_release(&self.has_notes, self.outgoing.count)
        unlock(&self.mutex)

    cdef void progress(self, bint woken) noexcept nogil:
        cdef void* rail
        cdef int index
        if load_acquire(&self.has_new_rails) and exchange(&self.has_new_rails, False):
            for index in range(MAX_RAILS):
                if (rail := <void*>exchange(&self.new_rails[index], 0)) != NULL:
                    self.remote.attach(rail)
        RdmaStream.progress(self, woken)
        for index in range(self.remote.rail_count if woken else 0):
            if (rail := self.remote.rails[index]) != NULL:
                (<Rail>rail).stream.progress(True)

    cdef int arm(self, bint writing) noexcept nogil:
        """The session then asks the memory whether the rails have work."""
        cdef int index
        for index in range(self.remote.rail_count):
            if self.remote.rails[index] != NULL:
                (<Rail>self.remote.rails[index]).stream.arm(False)
        return RdmaStream.arm(self, writing)

    cdef void tick(self, double now) noexcept nogil:
        cdef void* rail
        cdef int index
        RdmaStream.tick(self, now)
        for index in range(self.remote.rail_count):
            if (rail := self.remote.rails[index]) != NULL:
                (<Rail>rail).stream.tick(now)
                (<Rail>rail).grantor.send_records()

    cdef void disconnect(self) noexcept nogil:
        cdef int index
        RdmaStream.disconnect(self)
        for index in range(self.remote.rail_count):
            self.remote.drop(index, NULL)
