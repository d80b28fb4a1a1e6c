"""The TCP stream. Large bodies go straight between the user's buffer and the socket."""

cimport cython
from libc.errno cimport EFAULT, errno
from libc.math cimport ceil
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset, strerror
from posix.ioctl cimport ioctl
from posix.uio cimport iovec, readv

from ferrule._base.descriptors cimport Descriptor, close_descriptor, own_descriptor
from ferrule._base.native cimport monotonic
from ferrule._base.segments cimport MAX_PIECES
from ferrule._base.system cimport (
    MSG_DONTWAIT, MSG_NOSIGNAL, POLLIN, POLLOUT, is_passing, is_ready, recv, send,
)
from ferrule._protocol.stream cimport FAILED, LOST, Cause, Stream, set_cause


cdef extern from "<sys/socket.h>" nogil:
    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    Py_ssize_t sendmsg(int fd, msghdr* message, int flags)
    int getsockopt(int fd, int level, int name, void* value, unsigned* size)
    int setsockopt(int fd, int level, int name, const void* value, unsigned size)
    enum:
        SOL_SOCKET, SO_KEEPALIVE, SO_ATTACH_FILTER, SO_MEMINFO, MSG_MORE, MSG_TRUNC

cdef extern from "<linux/tcp.h>" nogil:
    struct tcp_info:
        uint8_t tcpi_retransmits
        uint8_t tcpi_probes
        uint8_t tcpi_backoff
        uint32_t tcpi_segs_in
    enum:
        TCP_INFO, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_NODELAY, TCP_NOTSENT_LOWAT

cdef extern from "<linux/sock_diag.h>" nogil:
    enum:
        SK_MEMINFO_SNDBUF, SK_MEMINFO_WMEM_QUEUED

cdef extern from "<linux/filter.h>" nogil:
    struct sock_filter:
        uint16_t code
        uint8_t jt
        uint8_t jf
        uint32_t k
    struct sock_fprog:
        unsigned short len
        sock_filter* filter
    enum:
        BPF_RET

cdef extern from "<linux/sockios.h>" nogil:
    enum:
        SIOCOUTQ

cdef enum:
    IPPROTO_TCP = 6
    TCP_RTO_MAX_MS = 44  # since Linux 6.15
    USUAL_RTO_MAX = 120  # seconds
    STAGE = (64 << 10) + 256
    DIRECT_READ = 4096
    AFTER_BODY = 256  # read along with a body: its verdict, and the frames that open the next
    LONG_READ = 64 << 10
    MAX_CORKED = 20 << 10
    MAX_JOINED = 2048  # copying so little costs less than the kernel's fetching a list of pieces
    LEAST_ROOM = 4096  # in a socket that polls as writable
    BURST = 4  # writes that go at once before the kernel is told that more will follow
    RARE_PROBES = 5  # doublings, after which a full window is probed only every 6 s or more

cdef double BURST_GAP = 10e-6
cdef double KEEPALIVE_GAP = 3.5  # the most between the probes of a peer's kernel, as seen by ticks


@cython.final
cdef class TcpStream(Stream):
    cdef Descriptor socket
    cdef char* stage
    cdef size_t stage_start, staged
    cdef bint stage_used  # since the last tick
    cdef int burst
    cdef double last_write
    cdef int write_error
    cdef bint low_water_lifted
    cdef Cause loss  # becomes the fault once the socket has been read dry

    cdef double peer_timeout
    cdef uint32_t segments_seen
    cdef double last_heard, silent_since, no_pings_until
    cdef int steady_probes  # of the peer's kernel, heard while our own were rare
    cdef bint retrying_often

    def __init__(self, int fd, double peer_timeout, bytes early=b""):
        """Takes over a non-blocking `fd` that has had `keep_alive`, and what was read early."""
        self.socket = own_descriptor(fd)
        self.name, self.fd, self.peer_timeout = "tcp", self.socket.fd, peer_timeout
        self.resets = True
        if len(early) > STAGE:
            raise ValueError("more was read early than any handshake allows")
        if self.fd < 0 or (early and not self.need_stage()):
            raise MemoryError
        if early:
            self.staged = len(early)
            memcpy(self.stage, <char*>early, self.staged)

    def __dealloc__(self):
        close_descriptor(&self.socket)
        free(self.stage)

    cdef inline bint need_stage(self) noexcept nogil:
        self.stage_used = True
        if self.stage == NULL:
            self.stage = <char*>malloc(STAGE)
            if self.stage == NULL:
                set_cause(&self.fault, FAILED, "out of memory")
        return self.stage != NULL

    cdef size_t write(self, iovec* pieces, int count) noexcept nogil:
        """In a burst the kernel coalesces, so that what was written outlives this process."""
        cdef size_t size = 0
        cdef Py_ssize_t sent
        cdef int index, flags = MSG_DONTWAIT | MSG_NOSIGNAL
        if self.write_error:
            return 0
        for index in range(count):
            size += pieces[index].iov_len
        self.burst = min(self.burst + 1, BURST) if monotonic() - self.last_write < BURST_GAP else 0
        if self.burst == BURST and size <= MAX_CORKED:
            flags |= MSG_MORE
        sent = send_pieces(self.fd, pieces, count, size, flags)
        if sent > 0:
            self.corked = flags & MSG_MORE != 0
        elif not is_passing(errno):
            self.write_error, self.unwritable = errno, True
            if self.write_error == EFAULT:
                set_cause(&self.fault, FAILED, "a buffer cannot be read; was its file truncated?")
        self.last_write = monotonic()
        return max(sent, 0)

    cdef size_t room(self) noexcept nogil:
        """Half of what is free, since the kernel charges its bookkeeping to the same buffer."""
        cdef uint32_t memory[16]
        cdef unsigned size = sizeof(memory)
        cdef Py_ssize_t unused
        if not self.low_water_lifted:  # the host's setting could refuse what there is room for
            self.low_water_lifted = True
            set_option(self.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1 << 30)
        if not is_ready(self.fd, POLLOUT):  # asking also has the kernel grow a full buffer
            return 0
        memset(memory, 0, size)
        getsockopt(self.fd, SOL_SOCKET, SO_MEMINFO, memory, &size)
        unused = <Py_ssize_t>memory[<int>SK_MEMINFO_SNDBUF] - memory[<int>SK_MEMINFO_WMEM_QUEUED]
        return max(unused // 2, <Py_ssize_t>LEAST_ROOM)

    cdef void progress(self, bint woken) noexcept nogil:
        if self.corked:
            self.corked = False
            set_option(self.fd, IPPROTO_TCP, TCP_NODELAY, 1)

    cdef size_t peek(self, char** data) noexcept nogil:
        if self.staged == 0 and not self.fault.kind and self.need_stage():
            self.progress(False)
            self.stage_start, self.burst = 0, 0
            self.staged = self.received(recv(self.fd, self.stage, STAGE, MSG_DONTWAIT))
        data[0] = self.stage + self.stage_start
        return self.staged

    cdef void consume(self, size_t count) noexcept nogil:
        self.stage_start += count
        self.staged -= count

    cdef size_t read(self, iovec* pieces, int count) noexcept nogil:
        cdef iovec with_stage[MAX_PIECES]
        cdef size_t room = 0, size
        cdef int index
        for index in range(count):
            room += pieces[index].iov_len
        if self.staged or room < DIRECT_READ:
            return self.read_staged(pieces, count)
        if self.fault.kind or not self.need_stage():
            return 0
        # Polling by reading would hold the socket's lock against the packets of a long body.
        if room > LONG_READ and not self.loss.kind and not is_ready(self.fd, POLLIN):
            return 0
        memcpy(with_stage, pieces, count * sizeof(iovec))
        with_stage[count] = iovec(self.stage, AFTER_BODY)
        size = self.received(readv(self.fd, with_stage, count + 1))
        self.stage_start, self.staged = 0, size - min(size, room)
        return min(size, room)

    cdef size_t read_staged(self, iovec* pieces, int count) noexcept nogil:
        cdef char* data
        cdef size_t size = self.peek(&data), total = 0, step
        cdef int index
        for index in range(count):
            if (step := min(pieces[index].iov_len, size - total)) == 0:
                break
            memcpy(pieces[index].iov_base, data + total, step)
            total += step
        self.consume(total)
        return total

    cdef size_t received(self, Py_ssize_t count) noexcept nogil:
        cdef int error = errno if count else self.write_error  # which the kernel reports only once
        if count > 0:
            return count
        if error == EFAULT:
            set_cause(&self.fault, FAILED, "a buffer cannot be written; was its file truncated?")
        elif count == 0 and not error:
            set_cause(&self.fault, LOST, "it died or aborted")
        elif not is_passing(error):
            set_cause(&self.fault, LOST, strerror(error))
        elif self.loss.kind:
            set_cause(&self.fault, LOST, self.loss.text)
        return 0

    cdef int arm(self, bint writing) noexcept nogil:
        if self.staged or self.loss.kind or self.fault.kind:
            return 0
        return POLLIN | POLLOUT if writing else POLLIN

    cdef uint64_t undelivered(self) noexcept nogil:
        cdef int unacknowledged = 0
        ioctl(self.fd, SIOCOUTQ, &unacknowledged)
        return unacknowledged

    cdef void tick(self, double now) noexcept nogil:
        if not self.stage_used and not self.staged:  # an idle stream holds no buffers
            free(self.stage)
            self.stage = NULL
        self.stage_used = False
        self.watch_for_outage(now)
        # After an outage, a peer that has exited may still have data to resend.
        if self.silent_since or now < self.no_pings_until:
            self.keepalive = 0
        else:  # within half of peer_timeout, though a ping can be two ticks late
            self.keepalive = 0.45 * self.peer_timeout - 2 * min(1.0, self.peer_timeout / 10)

    cdef void watch_for_outage(self, double now) noexcept nogil:
        """Keepalive is silent while data waits, so then we look for unanswered retries.

        TCP_USER_TIMEOUT would do that, but it also ends a live peer that is not reading.
        """
        cdef tcp_info info = read_info(self.fd)
        cdef double retry_gap = min(max(1.0, self.peer_timeout / 10), <double>USUAL_RTO_MAX)
        cdef int retries = max(info.tcpi_retransmits, info.tcpi_probes)
        cdef bint steady = now - self.last_heard < KEEPALIVE_GAP
        cdef char text[96]
        if info.tcpi_segs_in != self.segments_seen:
            steady &= info.tcpi_backoff >= RARE_PROBES
            self.steady_probes = self.steady_probes + 1 if steady else 0
            if self.silent_since:
                self.no_pings_until = 2 * now - self.silent_since + KEEPALIVE_GAP
            self.segments_seen, self.last_heard, self.silent_since = info.tcpi_segs_in, now, 0
            self.retry_at_most_after(USUAL_RTO_MAX)
        elif not self.silent_since:
            if retries or (self.steady_probes > 2 and not steady):
                self.silent_since = now
        elif now - self.silent_since >= self.peer_timeout + retry_gap:
            if retries >= 2 or self.steady_probes > 2:
                snprintf(text, sizeof(text), "its host has not answered for %g s (peer_timeout)",
                         self.peer_timeout)
                set_cause(&self.loss, LOST, text)
        elif now - self.silent_since >= self.peer_timeout / 2 - retry_gap:
            self.retry_at_most_after(retry_gap)

    cdef void retry_at_most_after(self, double seconds) noexcept nogil:
        """Only while it is needed: it also has the kernel give up sooner on a closed socket."""
        if self.retrying_often != (seconds < USUAL_RTO_MAX):
            self.retrying_often = not self.retrying_often
            set_option(self.fd, IPPROTO_TCP, TCP_RTO_MAX_MS, 1000 * seconds)

    cdef bint shutdown(self) noexcept nogil:
        """A closed socket is reset by any data, unread or new. The filter cuts new data off."""
        cdef sock_filter headers_only = sock_filter(BPF_RET, 0, 0, 1)
        cdef sock_fprog program = sock_fprog(1, &headers_only)
        cdef bint safe = self.undelivered() == 0 or setsockopt(
            self.fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program)
        ) == 0
        self.retry_at_most_after(USUAL_RTO_MAX)
        recv(self.fd, NULL, 1 << 30, MSG_DONTWAIT | MSG_TRUNC)
        return safe

    cdef void disconnect(self) noexcept nogil:
        close_descriptor(&self.socket)
        free(self.stage)
        self.fd, self.stage, self.staged, self.corked = -1, NULL, 0, False


cdef Py_ssize_t send_pieces(int fd, iovec* pieces, int count, size_t size,
                            int flags) noexcept nogil:
    cdef char joined[MAX_JOINED]
    cdef msghdr message
    cdef int index
    if size > MAX_JOINED:
        memset(&message, 0, sizeof(message))
        message.msg_iov, message.msg_iovlen = pieces, count
        return sendmsg(fd, &message, flags)
    size = 0
    for index in range(count):
        if pieces[index].iov_len:
            memcpy(joined + size, pieces[index].iov_base, pieces[index].iov_len)
            size += pieces[index].iov_len
    return send(fd, joined, size, flags)


cdef tcp_info read_info(int fd) noexcept nogil:
    cdef tcp_info info
    cdef unsigned size = sizeof(info)
    memset(&info, 0, size)
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size)
    return info


cdef void set_option(int fd, int level, int name, double value) noexcept nogil:
    cdef int number = <int>value
    setsockopt(fd, level, name, &number, sizeof(number))


cpdef void keep_alive(int fd, double peer_timeout) noexcept:
    """Has the kernel end an idle socket once an outage has lasted `peer_timeout`, and no sooner.

    It counts from the last answer, so it has to ask often to know when the outage began.
    """
    cdef double interval = min(max(1 + (peer_timeout >= 16), ceil(peer_timeout / 120)), 32767.0)
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1)
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval)
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, min(ceil(peer_timeout / interval) + 1, 127.0))
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, interval)
