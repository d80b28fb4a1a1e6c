"""The shared-memory link: the rings, and copying large messages straight between processes.

Two cores copy faster than one, so the receiver reads the front of each round while the sender, if
it is at hand, writes the back. The receiver can call that off even if the sender is stopped: the
sender's system call reads its target from shared memory, where the receiver can empty it.
"""

cimport cython
from libc.errno cimport ENOSYS, EPERM, errno
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.string cimport strerror, strrchr
from posix cimport unistd
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.uio cimport iovec

from ferrule._protocol.link cimport BEYOND_CACHE, REFUSED
from ferrule._base.native cimport (
    compare_and_swap, full_fence, load_acquire, monotonic, store_release,
)
from ferrule._base.system cimport POLLRDHUP, is_ready
from ferrule._transports.race cimport RIVAL, USUAL, Race
from ferrule._transports.shm.layout cimport FOR_INPUT, Job, wake
from ferrule._transports.shm.ring cimport RingLink


cdef extern from "<sys/uio.h>" nogil:
    Py_ssize_t process_vm_readv(int pid, iovec* local, unsigned long locals, iovec* remote,
                                unsigned long remotes, unsigned long flags)
    Py_ssize_t process_vm_writev(int pid, iovec* local, unsigned long locals, iovec* remote,
                                 unsigned long remotes, unsigned long flags)

cdef extern from "<unistd.h>" nogil:
    int gettid()

cdef enum:
    IDLE = 0
    OPEN = 1
    TAKEN = 2
    DONE = 3
    FAILED = 4

cdef enum:
    MIN_LOAN = 192 << 10
    MIN_SPLIT = 64 << 10
    ROUND = 4 << 20
    PAGE = 4096
    SHARES = 64  # the steps in which a round is divided
    LEAST_SHARE = 8

# Far longer than one copy takes. It keeps a peer that is frozen, or lying, from hanging us.
cdef double MAX_CALL_OFF = 2.0


cdef bint may_be_copying(int pid, uint64_t thread) noexcept nogil:
    """A thread stops for a signal or a debugger only outside its system call."""
    cdef char text[512]
    cdef char* name_end
    cdef Py_ssize_t size
    cdef int fd
    snprintf(text, sizeof(text), "/proc/%d/task/%d/stat", pid, <int>thread)
    fd = open(text, O_RDONLY | O_CLOEXEC)
    if fd < 0:
        return True
    size = unistd.read(fd, text, sizeof(text) - 3)
    unistd.close(fd)
    text[max(size, 0)] = 0
    name_end = strrchr(text, c")")
    return name_end == NULL or name_end[2] not in b"TtZX"


@cython.final
cdef class ShmLink(RingLink):
    cdef int pid  # 0 if its memory is out of reach
    cdef bint splits
    cdef int senders_share
    cdef char* loan
    cdef uint64_t loan_size
    cdef dict races  # by the order of magnitude of a transfer
    cdef Race race  # which the piece under way is timed for, if any
    cdef double started
    cdef object __weakref__
    cdef Py_ssize_t asked  # the bytes of our job, which come next

    def __init__(self, int fd, int memory, bint is_server, int pid, bint splits, str slow_path):
        RingLink.__init__(self, fd, memory, is_server)
        self.pid, self.splits, self.slow_path = pid, splits, slow_path
        self.senders_share = SHARES // 2
        self.races = {}
        if pid:
            self.min_loan = MIN_LOAN

    cdef Py_ssize_t size_to_lend(self, Py_ssize_t size, Py_ssize_t total,
                                 bint waited_for) except -1:
        """A loan takes one copy, but the kernel pins and copies it page by page. Its rival,
        streaming, takes two, in step on two cores, and so needs both sides at hand throughout.
        """
        self.race = None
        if not waited_for or load_acquire(&self.theirs.asleep):
            return size
        self.race = self.race_for(total)
        self.woke_reader, self.started = False, monotonic()
        if self.race.running == RIVAL:
            return 0
        return size if self.race.leader == USUAL else min(size, ROUND)

    cdef Race race_for(self, Py_ssize_t total):
        cdef int order = (total >= 512 << 10) + (total >= 3 << 20) + (total >= BEYOND_CACHE)
        if order not in self.races:
            self.races[order] = Race.__new__(Race)
        return self.races[order]

    cdef void note_moved(self, Py_ssize_t size) noexcept:
        if self.race is None or size == 0:
            return
        if self.race.running == RIVAL and self.woke_reader:
            self.race.record(size, INFINITY)
        else:
            self.race.record(size, monotonic() - self.started)

    cdef bint lend(self, char* data, Py_ssize_t size, uint64_t* key) except -1:
        self.loan, self.loan_size, key[0] = data, size, 0
        return True

    cdef int recall(self) except -1:
        self.loan_size = 0
        return 0

    cdef int reclaim(self) except -1:
        return self.recall()

    cdef inline bint can_help(self) noexcept:
        return self.loan_size and load_acquire(&self.theirs.job.state) == OPEN

    cdef bint work(self) except -1:
        cdef Job* job = &self.theirs.job
        cdef iovec source
        cdef uint64_t offset
        cdef bint done = False
        if not self.can_help():
            return False
        with nogil:
            store_release(&job.thread, gettid())
            if compare_and_swap(&job.state, OPEN, TAKEN):
                offset = load_acquire(&job.source) - <uint64_t>self.loan
                source = iovec(self.loan + offset, load_acquire(<uint64_t*>&job.target.iov_len))
                if (
                    offset <= self.loan_size
                    and source.iov_len <= min(self.loan_size - offset, <uint64_t>ROUND)
                    and not is_ready(self.fd, POLLRDHUP)  # a dead peer's pid may be another's
                ):
                    done = <size_t>process_vm_writev(
                        self.pid, &source, 1, &job.target, 1, 0
                    ) == source.iov_len
                store_release(&job.state, DONE if done else FAILED)
                wake(self.theirs, self.fd, FOR_INPUT)
        return True

    cdef Py_ssize_t fetch(self, char* into, uint64_t address, uint64_t key,
                          Py_ssize_t size) except -1:
        cdef Job* job = &self.ours.job
        cdef uint64_t state = load_acquire(&job.state)
        cdef Py_ssize_t asked = self.asked, count
        cdef iovec local, remote
        cdef int error
        if asked:
            if state == TAKEN and not self.hung_up:
                return 0
            self.asked = 0
            if state == DONE:
                return asked
            self.splits = False
        if not self.pid:
            return REFUSED
        size = min(size, ROUND)
        if self.splits and size >= MIN_SPLIT and state != TAKEN:
            self.asked = size * self.senders_share // SHARES // PAGE * PAGE
            size -= self.asked
            job.source, job.target = address + size, iovec(into + size, self.asked)
            store_release(&job.state, OPEN)
            wake(self.theirs, self.fd, FOR_INPUT)
        local, remote = iovec(into, size), iovec(<void*>address, size)
        with nogil:
            count = process_vm_readv(self.pid, &local, 1, &remote, 1, 0)
            error = errno
        if count != size:
            self.stop_fetch()
        elif self.asked and compare_and_swap(&job.state, OPEN, IDLE):
            self.asked = 0
        elif self.asked:
            self.rebalance(load_acquire(&job.state) == DONE)
        if count > 0:
            return count
        if error == EPERM or error == ENOSYS:
            self.slow_path = (
                f"cross-process copy is refused ({strerror(error).decode('ascii', 'replace')}), so "
                "large messages take two copies; see kernel.yama.ptrace_scope and seccomp"
            )
        return REFUSED

    cdef void rebalance(self, bint sender_was_first) noexcept:
        """The two should finish together, but the sender starts later and may copy slower."""
        cdef int share = self.senders_share + (1 if sender_was_first else -1)
        if LEAST_SHARE <= share <= SHARES - LEAST_SHARE:
            self.senders_share = share

    cdef int stop_fetch(self) except -1:
        cdef Job* job
        cdef double deadline
        if not self.asked:
            return 0
        job, self.asked = &self.ours.job, 0
        if compare_and_swap(&job.state, OPEN, IDLE):
            return 0
        store_release(<uint64_t*>&job.target.iov_len, 0)
        full_fence()
        deadline = monotonic() + MAX_CALL_OFF
        with nogil:
            while (
                load_acquire(&job.state) == TAKEN
                and may_be_copying(self.pid, load_acquire(&job.thread))
                and not is_ready(self.fd, POLLRDHUP)
                and monotonic() < deadline
            ):
                unistd.usleep(20)
        return 0

    cdef bint has_work(self) except -1:
        if self.can_help():
            return True
        if self.asked:
            return self.hung_up or load_acquire(&self.ours.job.state) != TAKEN
        return RingLink.has_work(self)

    cpdef close(self):
        self.stop_fetch()
        self.release()
