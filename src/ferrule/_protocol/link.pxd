# The interface between the protocol and a transport: an ordered, reliable stream of bytes that
# never blocks, and optionally a way to copy straight out of the peer's memory.
#
# Every call is made with the GIL and the channel's lock held, by whichever thread is driving.
# A method may release the GIL for a long copy or a registration. These run on the main thread
# too, so they must call no Python code: Ctrl-C could interrupt it halfway.
# A peer that breaks the link's own rules is reported by raising ProtocolError.

from libc.stdint cimport uint64_t
from posix.uio cimport iovec

cdef enum:
    REFUSED = -2  # from fetch: this cannot be copied, so the peer has to stream it
    MAX_ACCESSES = 16
    BEYOND_CACHE = 12 << 20  # a transfer whose source and copy would fill a shared cache


cdef class Link:
    cdef readonly str name  # "tcp", "shm" or "rdma"
    cdef readonly int fd  # what a sleeper polls; -1 once closed
    # Why nothing more will arrive. Set only when peek has handed out all that did arrive.
    cdef readonly str ended
    cdef readonly str slow_path  # why large messages are not copied directly, for stats()
    # Called, from the service thread, when something changed that `fd` will not show.
    cdef public object on_change
    cdef bint cheap_peek  # an empty peek makes no system call
    cdef Py_ssize_t min_loan  # smaller pieces are streamed; 0 if the link does not lend
    cdef Py_ssize_t max_loan
    cdef int headroom  # how much of a write should precede a long body, even if it is padding
    cdef bint registers  # taking up memory for a loan or a fetch is slow, and so is letting it go
    cdef bint fetch_pending  # kept by the protocol: the last fetch returned 0
    # A link may write memory of its own that it cannot reuse until the peer has read it. It adds
    # such bytes to `pinned`, and the protocol raises `unpinned` to match as receipts come.
    cdef readonly uint64_t pinned, unpinned

    # Takes as many bytes as there is room for, and returns that count. What is taken arrives
    # with no further call. A dead link takes nothing; `ended` reports that in due course.
    cdef Py_ssize_t write(self, iovec* pieces, int count) except -1
    # Points at the next received bytes and returns their count, which is 0 if there are none.
    cdef Py_ssize_t peek(self, char** data) except -1
    cdef int consume(self, Py_ssize_t count) except -1
    # peek, copy and consume in one, which a link may do without the copy. `total` is the size of
    # the transfer that they belong to, if any.
    cdef Py_ssize_t read(self, char* into, Py_ssize_t room, Py_ssize_t total) except -1
    # Does the link's own chores on each turn. Returns whether the peer is seen to be busy for us.
    cdef bint work(self) except -1

    # Prepares for sleep. Returns the poll events to wait for on `fd`, or 0 if there is already
    # something to do: input, the end, a fetch that can advance, or room if `writing`.
    # Input does not count while a fetch is in flight, since it is not read until that ends.
    # `fd` then stays ready until someone calls drain. It is called often, so it must be cheap
    # when the link is armed already.
    cdef int arm(self, bint writing) except -1
    # Called after `fd` was seen ready, to clear the wake-up. It may have been cleared already.
    cdef int drain(self) except -1

    # How many of the next `size` bytes to lend, of a transfer of `total`; with 0, a chunk of them
    # is streamed. Either is followed by `note_moved`, unless the link ends or `lend` fails.
    cdef Py_ssize_t size_to_lend(self, Py_ssize_t size, Py_ssize_t total,
                                 bint waited_for) except -1
    cdef void note_moved(self, Py_ssize_t size) noexcept
    # Lets the peer fetch this memory, until reclaim. There is one loan at a time.
    # Returns false if it cannot be lent, and then it is streamed.
    cdef bint lend(self, char* data, Py_ssize_t size, uint64_t* key) except -1
    # The loan's owner wants its memory back. The peer may still be fetching, which must not fail
    # the link; what it gets is thrown away.
    cdef int recall(self) except -1
    cdef int reclaim(self) except -1
    # On a link that registers: the transfer's next bytes will go here, and may well be lent.
    cdef int prepare_fetch(self, char* into, Py_ssize_t room) except -1
    # Copies from the peer's loan. Returns how many more bytes have landed at the front of `into`,
    # or REFUSED. The caller moves `into` and `address` on by that many and calls again, so the
    # link may keep copies for the rest in flight.
    cdef Py_ssize_t fetch(self, char* into, uint64_t address, uint64_t key,
                          Py_ssize_t size) except -1
    # On return nothing more lands, even if that means ending the link. Harmless when idle.
    # Until then a link that registers may hold the memory that it fetched into or prepared.
    cdef int stop_fetch(self) except -1
    cdef int call_off_fetch(self) except -1  # how the protocol calls stop_fetch

    # One-sided access that needs nothing from the target, on links that have it. Without it the
    # protocol asks the peer. `share` returns a handle for `unshare`, or None if it cannot.
    cdef object share(self, char* data, Py_ssize_t size, bint writable, uint64_t* key)
    cdef int unshare(self, handle) except -1
    # Begins reading or writing what the peer shared, or returns false. `size` is above 0, and at
    # most MAX_ACCESSES are in flight. When one has ended, `arm` returns 0 until `finished_access`
    # has returned its `owner`; a write is then in place. One that fails ends the link.
    cdef bint start_access(self, owner, char* local, uint64_t address, uint64_t key,
                           Py_ssize_t size, bint writing) except -1
    cdef object finished_access(self)
    # On return its local memory is not touched again, even if that means ending the link.
    cdef int stop_access(self, owner) except -1

    # Whether input was lately left unread for so long that the peer may have exited meanwhile.
    cdef bint lagged(self) noexcept
    # Whether the peer would still get all that was written if the link were closed now.
    cdef bint delivered(self) except -1
    # Called a few times in each `peer_timeout`, to notice an unreachable host.
    cdef int check(self, double now) except -1
    # Ends the link at once. On return no lent or fetched memory is touched. May be repeated.
    cpdef close(self)
    # In a forked child: closes descriptors, and does nothing that the peer or parent could see.
    cpdef disown(self)
