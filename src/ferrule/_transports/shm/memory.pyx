"""Copies straight between two processes on one host, with process_vm_readv and _writev.

An owner can take its memory back even from a peer that is stopped. It clears the key, and spoils
the list of addresses that the peer's system call will read from shared memory. Then it has only to
wait out a call that has already begun.

Two cores copy faster than one, so a large copy is cut into jobs, which the owner of the memory
takes too if it is at hand.
"""

cimport cython
from libc.errno cimport EINVAL, ENOSYS, EPERM, errno
from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, strerror, strrchr
from posix cimport unistd
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.uio cimport iovec

from ferrule._base.lists cimport List, append, first, init_list, unlink
from ferrule._base.native cimport (
    compare_and_swap, exchange, full_fence, load_acquire, monotonic, store_release,
)
from ferrule._base.segments cimport MAX_PIECES, Segments, gather, segment_size
from ferrule._base.system cimport POLLRDHUP, is_ready, thread_id
from ferrule._base.threads cimport Gil, drop_gil
from ferrule._protocol.stream cimport (
    COPIED, COPYING, NEVER_POSSIBLE, REFUSED, Copy, CopyState, Registration, RemoteMemory,
)
from ferrule._transports.shm.layout cimport FOR_INPUT, GRANTS, JOBS, Copying, Job, wake
from ferrule._transports.shm.stream cimport ShmStream

import os


cdef extern from "<sys/uio.h>" nogil:
    Py_ssize_t process_vm_readv(int pid, iovec* local, unsigned long locals, iovec* remote,
                                unsigned long remotes, unsigned long flags)
    Py_ssize_t process_vm_writev(int pid, iovec* local, unsigned long locals, iovec* remote,
                                 unsigned long remotes, unsigned long flags)

cdef enum:
    # A job's states.
    IDLE = 0
    OPEN = 1
    TAKEN = 2
    DONE = 3
    FAILED = 4

cdef enum:
    MIN_MESSAGE = 192 << 10
    MIN_JOB = 64 << 10
    MAX_JOB = 2 << 20
    MAX_BATCH = 4 << 20
    LONG_COPY = 96 << 10
    MAX_IN_FLIGHT = 16
    OWN_GRANT = 0  # for the memory that our jobs name

# Far longer than one copy takes. It keeps a peer that is frozen, or lying, from hanging us.
cdef double REVOKE_TIMEOUT = 2.0

cdef struct Grant:
    Segments* memory  # NULL if it is free
    uint64_t key
    bint writable
    size_t last_hit  # the segment that the last job lay in
    size_t next_free

cdef struct Piece:  # what we know of a job of ours
    uint64_t offset
    uint64_t size  # 0 if there is none


def attach(ShmStream stream, int pid, bint peer_may_help):
    """`pid` is what the kernel says of the peer, which is not taken on trust."""
    stream.memory = ShmMemory(stream, pid, peer_may_help)


def explain(ShmStream stream, str why):
    cdef bytes text = why.encode()
    snprintf(stream.slow_path, sizeof(stream.slow_path), "%s", <char*>text)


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
cdef class ShmMemory(RemoteMemory):
    cdef ShmStream stream
    cdef int pid
    cdef uint64_t nonce[2]
    cdef bint proven, unreachable
    cdef bint peer_may_help

    cdef Grant* grants
    cdef size_t grant_count, first_free, registered
    cdef uint64_t last_key, own_key

    cdef List copies
    cdef Piece pieces[JOBS]  # of the first copy
    cdef uint64_t moves_seen
    cdef bint alone  # the first copy is not to be cut into jobs

    def __init__(self, ShmStream stream, int pid, bint peer_may_help):
        self.stream, self.pid, self.peer_may_help = stream, pid, peer_may_help
        self.min_message, self.max_in_flight = MIN_MESSAGE, MAX_IN_FLIGHT
        self.grant_count = OWN_GRANT + 1
        init_list(&self.copies)
        nonce = os.urandom(sizeof(self.nonce))
        memcpy(self.nonce, <char*>nonce, sizeof(self.nonce))
        memcpy(stream.ours.nonce, self.nonce, sizeof(self.nonce))
        store_release(&stream.ours.nonce_address, <uint64_t>self.nonce)

    def __dealloc__(self):
        free(self.grants)

    # As the owner of memory

    cdef uint64_t grant(self, size_t index) noexcept nogil:
        self.last_key += GRANTS
        store_release(&self.stream.ours.grants[index], self.last_key + index)
        return self.last_key + index

    cdef void revoke(self, uint64_t key) noexcept nogil:
        cdef Copying* copying = &self.stream.theirs.copying
        cdef double deadline
        exchange(&self.stream.ours.grants[key % GRANTS], 0)
        full_fence()
        if load_acquire(&copying.key) != key:
            return
        exchange(<uint64_t*>&copying.remote[0].iov_len, <uint64_t>-1)
        full_fence()
        deadline = monotonic() + REVOKE_TIMEOUT
        while (
            load_acquire(&copying.key) == key
            and may_be_copying(self.pid, load_acquire(&copying.thread))
            and not is_ready(self.stream.fd, POLLRDHUP)
            and monotonic() < deadline
        ):
            unistd.usleep(20)

    cdef bint register(self, Segments* memory, bint writable,
                       Registration* registration) noexcept nogil:
        cdef size_t index = self.first_free
        cdef Grant* grants
        if index:
            self.first_free = self.grants[index].next_free
        else:
            if (index := self.grant_count) == GRANTS:
                return False
            if (grants := <Grant*>realloc(self.grants, (index + 1) * sizeof(Grant))) == NULL:
                return False
            self.grants, self.grant_count = grants, index + 1
        self.grants[index] = Grant(memory, self.grant(index), writable, 0, 0)
        registration[0] = Registration(self.grants[index].key, memory)
        self.registered, self.busy = self.registered + 1, True
        return True

    cdef void deregister(self, Registration* registration) noexcept nogil:
        cdef size_t index = registration.key % GRANTS
        self.revoke(registration.key)
        self.grants[index] = Grant(NULL, 0, False, 0, self.first_free)
        self.first_free, registration.handle = index, NULL
        self.registered -= 1
        self.busy = self.registered or first(&self.copies) != NULL

    cdef Job* open_job(self) noexcept nogil:
        """The peer takes its jobs from the front."""
        cdef int index
        if self.registered and not self.unreachable:
            for index in reversed(range(JOBS)):
                if load_acquire(&self.stream.theirs.jobs[index].state) == OPEN:
                    return &self.stream.theirs.jobs[index]
        return NULL

    cdef void help(self, Job* shared) noexcept nogil:
        cdef Job job
        cdef iovec local, remote
        cdef bint done = False
        if not compare_and_swap(&shared.state, OPEN, TAKEN):
            return
        job.key, job.address = load_acquire(&shared.key), load_acquire(&shared.address)
        job.size, job.writing = load_acquire(&shared.size), load_acquire(&shared.writing)
        if job.size <= MAX_JOB and self.is_granted(&job):
            local = iovec(<void*>job.address, job.size)
            remote = iovec(<void*>load_acquire(&shared.own_address), job.size)
            done = self.transfer(
                load_acquire(&shared.own_key), &local, 1, &remote, 1, job.size, not job.writing
            ) == COPIED
        store_release(&shared.state, DONE if done else FAILED)
        wake(self.stream.theirs, self.stream.fd, FOR_INPUT)

    cdef bint is_granted(self, Job* job) noexcept nogil:
        cdef Grant* grant
        cdef uint64_t within, size
        if not OWN_GRANT < job.key % GRANTS < self.grant_count:
            return False
        grant = &self.grants[job.key % GRANTS]
        if grant.memory == NULL or grant.key != job.key or (job.writing and not grant.writable):
            return False
        for _ in range(grant.memory.count):
            within = job.address - <uint64_t>grant.memory.items[grant.last_hit].start
            size = segment_size(grant.memory, grant.last_hit)
            if within < size and job.size <= size - within:
                return True
            grant.last_hit = (grant.last_hit + 1) % grant.memory.count
        return False

    # Copying

    cdef bint prove(self) noexcept nogil:
        """Some kernels have given a process its own id as the peer's."""
        cdef uint64_t[2] found = [0, 0]
        cdef uint64_t* nonce = self.stream.theirs.nonce
        cdef iovec local = iovec(<void*>found, sizeof(found))
        cdef iovec remote = iovec(
            <void*>load_acquire(&self.stream.theirs.nonce_address), sizeof(found)
        )
        cdef Py_ssize_t size = process_vm_readv(self.pid, &local, 1, &remote, 1, 0)
        cdef int error = errno
        self.proven = size == sizeof(found) and found[0] == nonce[0] and found[1] == nonce[1]
        self.proven &= found[0] != 0
        if self.proven:
            return True
        if size < 0 and (error == EPERM or error == ENOSYS):
            self.note_refusal(error)
        elif not is_ready(self.stream.fd, POLLRDHUP):
            self.unreachable = True
            snprintf(self.stream.slow_path, sizeof(self.stream.slow_path),
                     "process %d is not the peer, so large messages take two copies", self.pid)
        return False

    cdef void note_refusal(self, int error) noexcept nogil:
        self.unreachable = True
        snprintf(
            self.stream.slow_path, sizeof(self.stream.slow_path),
            "cross-process copy is refused (%s), so large messages take two copies; "
            "see kernel.yama.ptrace_scope and seccomp",
            strerror(error),
        )

    cdef CopyState transfer(self, uint64_t key, iovec* local, int locals, iovec* remote,
                            int remotes, uint64_t size, bint writing) noexcept nogil:
        cdef Copying* copying = &self.stream.ours.copying
        cdef Py_ssize_t count = -1
        cdef int error = EINVAL
        if self.unreachable or not (self.proven or self.prove()):
            return NEVER_POSSIBLE if self.unreachable else REFUSED
        if is_ready(self.stream.fd, POLLRDHUP):  # a dead peer's id may be another's
            return REFUSED
        store_release(&copying.thread, thread_id())
        for _ in range(2):  # the list may be spoilt late, for the sake of an earlier key
            memcpy(copying.remote, remote, remotes * sizeof(iovec))
            exchange(&copying.key, key)
            full_fence()
            if key and load_acquire(&self.stream.theirs.grants[key % GRANTS]) == key:
                if writing:
                    count = process_vm_writev(self.pid, local, locals, copying.remote, remotes, 0)
                else:
                    count = process_vm_readv(self.pid, local, locals, copying.remote, remotes, 0)
                error = errno if count < 0 else 0
            exchange(&copying.key, 0)
            if error != EINVAL:
                break
        if error == EPERM or error == ENOSYS:
            self.note_refusal(error)
            return NEVER_POSSIBLE
        self.moves += 1
        return COPIED if <uint64_t>count == size else REFUSED

    cdef CopyState copy_range(self, Copy* copy, uint64_t offset, uint64_t* size) noexcept nogil:
        """Lowers `size` to what one system call takes."""
        cdef iovec local[MAX_PIECES]
        cdef iovec remote[MAX_PIECES]
        cdef int locals = gather(copy.local, copy.local_offset + offset, size, local, MAX_PIECES)
        cdef uint64_t listed = size[0]
        cdef int remotes = gather(
            copy.remote, copy.remote_offset + offset, size, remote, MAX_PIECES
        )
        if size[0] != listed:
            locals = gather(copy.local, copy.local_offset + offset, size, local, MAX_PIECES)
        return self.transfer(copy.key, local, locals, remote, remotes, size[0], copy.writing)

    cdef bint submit(self, Copy* copy) noexcept nogil:
        copy.state, copy.done, copy.issued = COPYING, 0, 0
        append(&self.copies, &copy.node, copy)
        self.busy = True
        return True

    cdef bint can_advance(self) noexcept nogil:
        """Whether the first copy waits for more than the jobs that the peer has taken."""
        cdef Copy* copy = <Copy*>first(&self.copies)
        cdef bint waits = False
        cdef int index
        if copy == NULL:
            return False
        for index in range(JOBS):
            if self.pieces[index].size:
                if load_acquire(&self.stream.ours.jobs[index].state) != TAKEN:
                    return True
                waits = True
        return copy.issued < copy.size or not waits

    cdef bint has_work(self) noexcept nogil:
        return self.can_advance() or self.open_job() != NULL

    cdef Copy* poll(self, Gil* gil) noexcept nogil:
        cdef Copy* copy = <Copy*>first(&self.copies)
        cdef Job* job
        if not self.can_advance():
            if (job := self.open_job()) != NULL:
                drop_gil(gil)
                self.help(job)
            return NULL
        if copy.size >= LONG_COPY or copy.remote.count > 64:
            drop_gil(gil)
        copy.state = self.advance(copy)
        self.note_done(copy)
        if copy.state == COPIED and copy.done < copy.size:
            copy.state = COPYING
            return NULL
        self.cancel(copy)
        return copy

    cdef CopyState advance(self, Copy* copy) noexcept nogil:
        """Makes one system call at most."""
        cdef CopyState state = COPIED
        cdef Piece* piece = NULL
        cdef uint64_t size = min(copy.size - copy.issued, <uint64_t>MAX_BATCH)
        if self.peer_may_help and not self.alone and copy.size >= 2 * MIN_JOB:
            self.publish_jobs(copy)
        if (piece := self.take_own_job()) != NULL:
            size = piece.size
            if (state := self.copy_range(copy, piece.offset, &size)) == COPIED:
                piece.size = 0
        elif size := min(size, copy.size - copy.issued):
            if (state := self.copy_range(copy, copy.issued, &size)) == COPIED:
                copy.issued += size
        return state

    cdef void publish_jobs(self, Copy* copy) noexcept nogil:
        cdef uint64_t most = min((copy.size // 2 + 4095) // 4096 * 4096, <uint64_t>MAX_JOB), size
        cdef iovec local, remote
        cdef Job* job
        cdef bint published = False
        cdef int index
        for index in range(JOBS):
            job = &self.stream.ours.jobs[index]
            if self.pieces[index].size or load_acquire(&job.state) == TAKEN:
                continue
            size = min(most, copy.size - copy.issued)
            gather(copy.local, copy.local_offset + copy.issued, &size, &local, 1)
            gather(copy.remote, copy.remote_offset + copy.issued, &size, &remote, 1)
            if size == 0 or (size < MIN_JOB and not published):
                break
            self.own_key = self.own_key or self.grant(OWN_GRANT)
            job.key, job.address = copy.key, <uint64_t>remote.iov_base
            job.own_key, job.own_address = self.own_key, <uint64_t>local.iov_base
            job.size, job.writing = size, copy.writing
            store_release(&job.state, OPEN)
            self.pieces[index], published = Piece(copy.issued, size), True
            copy.issued += size
        if published:
            wake(self.stream.theirs, self.stream.fd, FOR_INPUT)

    cdef Piece* take_own_job(self) noexcept nogil:
        """Also notes those that the peer has done."""
        cdef Piece* piece = NULL
        cdef uint64_t* state
        cdef int index
        for index in range(JOBS):
            state = &self.stream.ours.jobs[index].state
            if not self.pieces[index].size or load_acquire(state) == TAKEN:
                continue
            if load_acquire(state) == DONE:
                self.pieces[index].size = 0
                self.moves += 1
            elif piece == NULL or self.pieces[index].offset < piece.offset:
                piece = &self.pieces[index]
        if piece == NULL:
            return NULL
        state = &self.stream.ours.jobs[piece - self.pieces].state
        if compare_and_swap(state, OPEN, IDLE) or load_acquire(state) not in (TAKEN, DONE):
            return piece
        return NULL

    cdef void note_done(self, Copy* copy) noexcept nogil:
        cdef int index
        copy.done = copy.issued
        for index in range(JOBS):
            if self.pieces[index].size:
                copy.done = min(copy.done, self.pieces[index].offset)

    cdef void withdraw_jobs(self, Copy* copy) noexcept nogil:
        cdef bint taken = False
        cdef int index
        self.note_done(copy)
        for index in range(JOBS):
            if self.pieces[index].size:
                taken |= not compare_and_swap(&self.stream.ours.jobs[index].state, OPEN, IDLE)
                self.pieces[index].size = 0
        if taken:
            self.revoke(self.own_key)
            self.own_key = 0
        copy.issued = copy.done

    cdef void cancel(self, Copy* copy) noexcept nogil:
        if copy == first(&self.copies):
            self.withdraw_jobs(copy)
            self.alone = False
        unlink(&copy.node)
        self.busy = self.registered or first(&self.copies) != NULL

    cdef void tick(self) noexcept nogil:
        """A peer that was stopped with a job in hand is not waited for."""
        if first(&self.copies) != NULL and self.moves == self.moves_seen:
            self.withdraw_jobs(<Copy*>first(&self.copies))
            self.alone = True
        self.moves_seen = self.moves
