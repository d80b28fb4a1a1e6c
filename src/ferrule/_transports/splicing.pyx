"""Long TCP writes within a host, copied to a ring of ours whose pages the socket then refers to.

A plain write clears and fills pages that the receiver's core has just read, which halves its speed
where the two cores share no cache. The ring is filled past the cache instead. The receiver reads
the ring itself, so a part is reused only after the peer's receipt for it.

The caller's own pages are never spliced: a peer could read them after the send had returned.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uintptr_t
from posix cimport unistd
from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, fcntl
from posix.mman cimport (
    MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap,
    munmap,
)
from posix.signal cimport SIG_BLOCK, SIG_SETMASK, sigaddset, sigemptyset, sigset_t
from posix.time cimport timespec

from ferrule._protocol.copying cimport copy_to_peer
from ferrule._base.native cimport monotonic
from ferrule._base.system cimport POLLOUT, is_ready
from ferrule._transports.race cimport USUAL


cdef extern from "<fcntl.h>" nogil:
    enum:
        F_SETPIPE_SZ, SPLICE_F_MORE, SPLICE_F_NONBLOCK
    Py_ssize_t vmsplice(int pipe, iovec* pieces, size_t count, unsigned flags)
    Py_ssize_t splice(int source, void* at, int target, void* to, size_t size, unsigned flags)

cdef extern from "<unistd.h>" nogil:
    int pipe2(int* ends, int flags)

cdef extern from "<signal.h>" nogil:
    enum: SIGPIPE
    int pthread_sigmask(int how, sigset_t* signals, sigset_t* before)
    int sigtimedwait(sigset_t* signals, void* details, timespec* timeout)

cdef extern from "<sys/mman.h>" nogil:
    enum: MADV_WIPEONFORK

cdef enum:
    PAGE = 4096
    HUGE_PAGE = 2 << 20
    RING = 8 << 20
    STEP = 512 << 10  # the receiver waits for the copy of the first
    MAX_RINGS = 8  # in a process

cdef double HANDICAP = 1.1  # for what the sender does not see: the receiver reads from memory

cdef int rings = 0, pipes = 0


@cython.final
@cython.no_gc
cdef class Splicer:
    def __cinit__(self):
        self.race = Race.__new__(Race)
        self.pipe[0] = -1

    def __dealloc__(self):
        self.free()

    cdef Py_ssize_t write(self, Link link, iovec* pieces, Py_ssize_t size) noexcept:
        """Returns how much the socket took. With 0, a plain write follows, and finds any error."""
        cdef Py_ssize_t sent = 0
        cdef double started
        if self.race.running == USUAL:
            return 0
        if self.ring == NULL and not self.make_ring(link):
            self.race.record(size, INFINITY)
            return 0
        size = min(size, <Py_ssize_t>(RING - (link.pinned - link.unpinned)))
        if size < MIN_SPLICE or not is_ready(link.fd, POLLOUT):
            return 0
        self.used, started = True, monotonic()
        if self.pipe[0] >= 0 or self.open_pipe():
            with nogil:
                sent = send_through(link.fd, self.pipe, self.ring, link.pinned % RING, pieces, size)
        # It may hold bytes that the socket had no room for. And large pipes count against a quota
        # that the user's other programs share, so a process keeps just one.
        if sent < size or pipes > 1:
            self.close_pipe()
        if sent:
            self.race.record(sent, HANDICAP * (monotonic() - started))
        else:
            self.race.record(size, INFINITY)
        link.pinned += sent + -<size_t>sent % PAGE  # as a plain write does, each starts a page
        return sent

    cdef void note_plain_write(self, Py_ssize_t size, double seconds) noexcept:
        if self.race.running == USUAL and size >= MIN_SPLICE:
            self.race.record(size, seconds)

    cdef bint make_ring(self, Link link) noexcept:
        global rings
        cdef char* mapping
        cdef size_t before
        if rings == MAX_RINGS:
            return False
        mapping = <char*>mmap(
            NULL, RING + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
        )
        if mapping == MAP_FAILED:
            return False
        before = -<uintptr_t>mapping % HUGE_PAGE
        self.ring = mapping + before
        munmap(mapping, before)
        munmap(self.ring + RING, HUGE_PAGE - before)
        madvise(self.ring, RING, MADV_HUGEPAGE)
        madvise(self.ring, RING, MADV_WIPEONFORK)  # or a fork would split its huge pages
        link.unpinned = link.pinned
        rings += 1
        return True

    cdef bint open_pipe(self) noexcept:
        global pipes
        if pipe2(self.pipe, O_CLOEXEC | O_NONBLOCK):
            return False
        pipes += 1
        return fcntl(self.pipe[0], F_SETPIPE_SZ, <int>STEP) >= 0

    cdef void close_pipe(self) noexcept:
        global pipes
        if self.pipe[0] >= 0:
            unistd.close(self.pipe[0])
            unistd.close(self.pipe[1])
            self.pipe[0] = -1
            pipes -= 1

    cdef void free_if_idle(self) noexcept:
        if not self.used:
            self.free()
        self.used = False

    cdef void free(self) noexcept:
        """The kernel keeps the pages that the peer has yet to read."""
        global rings
        self.close_pipe()
        if self.ring != NULL:
            munmap(self.ring, RING)
            self.ring = NULL
            rings -= 1


cdef Py_ssize_t send_through(int fd, int* ends, char* ring, Py_ssize_t start, iovec* pieces,
                             Py_ssize_t size) noexcept nogil:
    cdef sigset_t broken_pipe, mask
    cdef timespec no_time = timespec(0, 0)
    cdef Py_ssize_t sent
    sigemptyset(&broken_pipe)  # splice has no MSG_NOSIGNAL
    sigaddset(&broken_pipe, SIGPIPE)
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &mask)
    sent = splice_steps(fd, ends, ring, start, pieces, size)
    if sent < size:
        sigtimedwait(&broken_pipe, NULL, &no_time)
    pthread_sigmask(SIG_SETMASK, &mask, NULL)
    return sent


cdef Py_ssize_t splice_steps(int fd, int* ends, char* ring, Py_ssize_t start, iovec* pieces,
                             Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t sent = 0, place, length, count
    cdef iovec step
    while sent < size:
        place = (start + sent) % RING
        length = min(size - sent, RING - place, STEP)
        step = iovec(ring + place, length)
        fill(step, pieces, sent)
        count = vmsplice(ends[1], &step, 1, SPLICE_F_NONBLOCK)
        if count > 0:
            count = splice(ends[0], NULL, fd, NULL, count, SPLICE_F_MORE * (sent + count < size))
        sent += max(count, 0)
        if count < length:
            break
    return sent


cdef void fill(iovec target, iovec* pieces, size_t skip) noexcept nogil:
    cdef size_t filled = 0, count
    while filled < target.iov_len:
        if skip < pieces.iov_len:
            count = min(pieces.iov_len - skip, target.iov_len - filled)
            copy_to_peer(<char*>target.iov_base + filled, <char*>pieces.iov_base + skip, count)
            filled += count
        skip -= min(skip, pieces.iov_len)
        pieces += 1
