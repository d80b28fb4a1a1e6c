# What the protocol needs of a transport: a `Stream`, and if it has one a `RemoteMemory`.
#
# Their methods are called under the connection's lock, by any thread, with or without the GIL.
# None of them blocks, except to make sure that memory is no longer in use.

from libc.stdint cimport uint64_t
from posix.uio cimport iovec

from ferrule._base.lists cimport Node
from ferrule._base.segments cimport Segments
from ferrule._base.threads cimport Gil

cdef enum:
    SLOW_PATH_SIZE = 256

cdef enum CauseKind:
    NO_CAUSE
    LOST  # the peer or the network has gone
    BROKEN  # the peer broke the protocol
    FAILED  # something went wrong on this side
    CLOSED_HERE
    CLOSED_BY_PEER
    ABORTED_HERE
    ABORTED_BY_PEER

cdef struct Cause:  # it is set once, and may then be read without the lock
    CauseKind kind
    char text[124]

cdef struct Registration:
    uint64_t key  # for the peer
    void* handle  # NULL if there is none

cdef enum CopyState:
    COPYING
    COPIED
    REFUSED  # perhaps midway; the stream has to carry the rest
    NEVER_POSSIBLE  # as REFUSED, and there is no point in trying another

cdef struct Copy:
    Segments* local  # none is strided
    Segments* remote  # addresses in the peer
    uint64_t local_offset, remote_offset, size
    uint64_t key
    bint writing
    void* owner
    bint for_message
    # The rest is set by the transport.
    CopyState state
    uint64_t done  # the bytes at the front that have been copied
    uint64_t issued
    Node node
    void* handle


cdef class RemoteMemory:
    cdef uint64_t min_message  # the smallest that is offered by READ; with 0, none is
    cdef int max_reads  # messages of one tag that are offered, and are read, at once
    cdef int max_in_flight  # gets and puts
    cdef bint unflushed
    cdef bint busy  # it is registered or copying, so that `poll` is worth calling
    cdef uint64_t moves  # grows whenever bytes were copied

    # Opens memory to the peer. `memory` must outlive the registration. Returns false if it cannot.
    cdef bint register(self, Segments* memory, bint writable,
                       Registration* registration) noexcept nogil
    # The same for a message, from `offset` on. If it declines, it is asked again further on.
    cdef bint lend(self, Segments* memory, uint64_t offset,
                   Registration* registration) noexcept nogil
    # After this and `flush`, a peer that uses the key is refused, and the stream carries on.
    cdef void deregister(self, Registration* registration) noexcept nogil
    # Carries out together what the other calls have put off. The lock is never released before.
    cdef void flush(self, Gil* gil) noexcept nogil
    # Starts a copy of at least one byte, or returns false.
    cdef bint submit(self, Copy* copy) noexcept nogil
    # Whether `poll` has something to do. If not, an armed stream wakes when it has.
    cdef bint has_work(self) noexcept nogil
    # Does a bounded share of the work, without the GIL if that is long. Returns a copy that has
    # ended, or NULL.
    cdef Copy* poll(self, Gil* gil) noexcept nogil
    # On return its local memory is not touched again.
    cdef void cancel(self, Copy* copy) noexcept nogil
    cdef void tick(self) noexcept nogil


# Ordered, reliable bytes.
cdef class Stream:
    cdef readonly str name  # "tcp", "shm" or "rdma"
    cdef readonly int fd  # what a waiter polls
    cdef RemoteMemory memory
    cdef Cause fault  # a loss is reported only once all that arrived has been read
    cdef char slow_path[SLOW_PATH_SIZE]  # why large transfers are not copied directly, for stats()
    cdef bint cheap_peek  # an empty `peek` makes no system call
    cdef bint resets  # a write to a peer that has exited makes its host drop what it has not sent
    cdef bint corked  # it holds back written bytes until the next `peek` or `progress`
    cdef bint unwritable  # a write has failed for good, though there may still be input to read
    cdef size_t sealed  # bytes after those it has taken that are encrypted, and so cannot change
    cdef double keepalive  # seconds of silence after which something should be written, or 0
    cdef bint needs_service  # the service thread should call `serve`
    cdef public object on_change  # called after a change that `fd` does not show

    # Takes as many bytes as there is room for. They arrive even if this process then ends.
    cdef size_t write(self, iovec* pieces, int count) noexcept nogil
    # How much the next `write` can be expected to take whole. With 0, `arm` waits for room.
    cdef size_t room(self) noexcept nogil
    # Points at the next bytes that have arrived, and returns their count.
    cdef size_t peek(self, char** data) noexcept nogil
    cdef void consume(self, size_t count) noexcept nogil
    # `peek`, a copy and `consume` in one, which a transport may do without the copy.
    cdef size_t read(self, iovec* pieces, int count) noexcept nogil
    # Prepares for sleep. Returns the poll events to wait for on `fd`, or 0 if there is input, a
    # fault, or room while `writing`. It is called often, so it is cheap when already armed.
    cdef int arm(self, bint writing) noexcept nogil
    # Chores at the start of a turn. `woken` says that `fd` may be ready, and has to be cleared.
    cdef void progress(self, bint woken) noexcept nogil
    # Called about once a second, and at least ten times in each `peer_timeout`.
    cdef void tick(self, double now) noexcept nogil
    # Bytes that were written, but may not have reached the peer's host.
    cdef uint64_t undelivered(self) noexcept nogil
    # Prepares for `close`. Returns whether all that was written will arrive nonetheless.
    cdef bint shutdown(self) noexcept nogil
    cdef void disconnect(self) noexcept nogil


cdef void set_cause(Cause* cause, CauseKind kind, const char* text) noexcept nogil
