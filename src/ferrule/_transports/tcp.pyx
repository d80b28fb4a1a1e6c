"""The TCP link. Large bodies go straight between the user's buffer and the socket."""

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset, strerror, strncmp
from posix cimport unistd
from posix.ioctl cimport ioctl
from posix.uio cimport iovec, readv

from ferrule._protocol.link cimport Link
from ferrule._base.native cimport monotonic
from ferrule._base.system cimport (
    MSG_DONTWAIT, MSG_NOSIGNAL, POLLIN, POLLOUT, is_passing, is_ready, recv, send,
)
from ferrule._transports.gather cimport Gather, add_to, close_gather, join, open_gather, push
from ferrule._transports.splicing cimport MIN_SPLICE, Splicer


cdef extern from "<sys/socket.h>" nogil:
    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    Py_ssize_t sendmsg(int fd, msghdr* message, int flags)
    int getsockopt(int fd, int level, int name, void* value, unsigned* size)
    int setsockopt(int fd, int level, int name, const void* value, unsigned size)
    enum:
        SOL_SOCKET, SO_KEEPALIVE

cdef extern from "<linux/tcp.h>" nogil:
    struct tcp_info:
        uint8_t tcpi_retransmits
        uint8_t tcpi_probes
        uint32_t tcpi_last_data_recv
        uint32_t tcpi_segs_in
        uint32_t tcpi_min_rtt
    enum:
        TCP_CONGESTION, TCP_INFO, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT

cdef extern from "<linux/sockios.h>" nogil:
    enum:
        SIOCOUTQ

cdef enum:
    IPPROTO_TCP = 6
    TCP_RTO_MAX_MS = 44  # since Linux 6.15
    STAGE = 64 << 10
    DIRECT_READ = 4096
    AFTER_BODY = 256  # read along with a body: its COMMIT, and the frames that open the next
    LONG_CALL = 64 << 10  # worth releasing the GIL for
    SHORT_PATH = 10  # microseconds there and back, as within a host or between its containers
    BEFORE_SPLICING = 32 << 20  # so that only a long stream pays for a ring
    MAX_GATHERED = 20 << 10
    MAX_JOINED = 2048  # copying so little costs less than the kernel's fetching a list of pieces
    # The kernel's copy can be ten times slower when its target is 1 to 31 bytes further into a page
    # than its source. A write often starts a page, and large buffers start within 64 bytes of one.
    HEADROOM = 112
    BURST = 4  # writes that go at once before gathering starts

cdef double BURST_GAP = 10e-6
cdef double LAG = 0.5  # well within the time for which an exiting peer waits
cdef double CATCHING_UP = 2.0  # a full socket drops packets, and so runs dry before they are resent


@cython.final
cdef class TcpLink(Link):
    cdef char* stage
    cdef Py_ssize_t stage_start
    cdef Py_ssize_t staged
    cdef bint stage_used  # since the last check
    cdef Gather gather
    cdef public bint short_path
    cdef Py_ssize_t written_long
    cdef Splicer splicer
    cdef int burst
    cdef double last_write
    cdef double last_read, lagged_until
    cdef int write_error
    cdef str lost
    cdef double peer_timeout
    cdef bint in_flight
    cdef uint32_t segments_seen
    cdef double last_heard

    def __init__(self, int fd, double peer_timeout, bytes early=b""):
        """Takes over a non-blocking `fd` that has had `keep_alive`, and what was read early."""
        self.name, self.fd, self.peer_timeout = "tcp", fd, peer_timeout
        self.headroom = HEADROOM
        self.in_flight = True  # the end of the greeting may be
        self.last_read = monotonic()
        open_gather(&self.gather, fd)
        self.need_stage()
        if len(early) > STAGE:
            raise ValueError("more was read early than any greeting allows")
        self.staged = len(early)
        memcpy(self.stage, <char*>early, self.staged)

    def __dealloc__(self):
        self.release()

    cdef inline int need_stage(self) except -1:
        self.stage_used = True
        if self.stage == NULL:
            self.stage = <char*>malloc(STAGE)
            if self.stage == NULL:
                raise MemoryError
        return 0

    cdef Py_ssize_t write(self, iovec* pieces, int count) except -1:
        cdef Py_ssize_t size = 0, sent
        cdef int index
        for index in range(count):
            size += pieces[index].iov_len
        self.in_flight = True
        if size <= MAX_GATHERED and self.in_burst() and add_to(&self.gather, pieces, count, size):
            return size
        if self.write_error or not push(&self.gather):
            return 0
        if size > LONG_CALL:
            return self.write_long(pieces, count, size)
        sent = send_pieces(self.fd, pieces, count, size, &self.write_error)
        self.last_write = monotonic()
        return sent

    cdef Py_ssize_t write_long(self, iovec* pieces, int count, Py_ssize_t size) except -1:
        cdef Py_ssize_t sent
        cdef double started
        if self.splicer is None and self.written_long >= BEFORE_SPLICING and self.short_path:
            self.splicer = Splicer.__new__(Splicer)
        if self.splicer is not None and size >= MIN_SPLICE:
            sent = self.splicer.write(self, pieces, size)
            if sent:
                return sent
        started = monotonic()
        with nogil:
            sent = send_pieces(self.fd, pieces, count, size, &self.write_error)
        self.written_long += sent
        if self.splicer is not None:
            self.splicer.note_plain_write(sent, monotonic() - started)
        # The first round trips are too slow to tell a short path by.
        elif sent > LONG_CALL and not self.short_path:
            self.short_path = read_info(self.fd).tcpi_min_rtt <= SHORT_PATH
            if self.short_path:
                avoid_needless_pacing(self.fd)
        return sent

    cdef inline bint in_burst(self) noexcept:
        if self.gather.size:
            return True
        self.burst = self.burst + 1 if monotonic() - self.last_write < BURST_GAP else 0
        return self.burst >= BURST and not self.write_error

    cdef bint work(self) except -1:
        self.burst = 0
        if self.gather.size:
            push(&self.gather)
        return False

    cdef Py_ssize_t peek(self, char** data) except -1:
        cdef Py_ssize_t count
        if self.staged == 0 and self.ended is None:
            self.work()
            self.need_stage()
            self.look_for_lag()
            self.stage_start = 0
            count = recv(self.fd, self.stage, STAGE, MSG_DONTWAIT)
            self.staged = self.received(count, errno)
        data[0] = self.stage + self.stage_start
        return self.staged

    cdef int consume(self, Py_ssize_t count) except -1:
        self.stage_start += count
        self.staged -= count
        return 0

    cdef Py_ssize_t read(self, char* into, Py_ssize_t room, Py_ssize_t total) except -1:
        cdef iovec pieces[2]
        cdef Py_ssize_t count
        cdef int error
        if self.staged or room < DIRECT_READ or self.ended is not None:
            return Link.read(self, into, room, total)
        # Polling by reading would hold the socket's lock against the packets of a long body.
        if room > LONG_CALL and self.lost is None and not is_ready(self.fd, POLLIN):
            return 0
        self.need_stage()
        self.look_for_lag()
        pieces[0] = iovec(into, room)
        pieces[1] = iovec(self.stage, AFTER_BODY)
        if room > LONG_CALL:
            with nogil:
                count = readv(self.fd, pieces, 2)
                error = errno
        else:
            count = readv(self.fd, pieces, 2)
            error = errno
        count = self.received(count, error)
        self.stage_start, self.staged = 0, max(0, count - room)
        return min(count, room)

    cdef inline void look_for_lag(self) noexcept:
        """Before a read, which would let new data in."""
        cdef double now = monotonic()
        if now - self.last_read > LAG and is_ready(self.fd, POLLIN):
            if read_info(self.fd).tcpi_last_data_recv > 1000 * LAG:
                self.lagged_until = now + CATCHING_UP
        self.last_read = now

    cdef bint lagged(self) noexcept:
        return self.last_read < self.lagged_until

    cdef Py_ssize_t received(self, Py_ssize_t count, int error) except -1:
        if count > 0:
            return count
        if count == 0:
            error = self.write_error  # which the kernel reports only once
        elif is_passing(error):
            self.ended = self.lost
            return 0
        self.ended = strerror(error).decode("ascii", "replace") if error else "it died or aborted"
        return 0

    cdef int arm(self, bint writing) except -1:
        if self.staged or self.lost is not None:
            return 0
        return POLLIN | POLLOUT if writing else POLLIN

    cdef bint delivered(self) except -1:
        cdef int unacknowledged = 0
        ioctl(self.fd, SIOCOUTQ, &unacknowledged)
        return unacknowledged == 0 and self.gather.size == 0

    cdef int check(self, double now) except -1:
        """Keepalive is silent while data waits, so then we look for unanswered retries.

        TCP_USER_TIMEOUT would do that, but it also ends a live peer that is not reading.
        """
        cdef tcp_info info
        if not self.stage_used and not self.staged:  # an idle link holds no buffers
            free(self.stage)
            self.stage = NULL
        self.stage_used = False
        if self.splicer is not None:
            self.splicer.free_if_idle()
        if not self.in_flight:
            close_gather(&self.gather)
            return 0
        if self.delivered():
            self.in_flight, self.last_heard = False, 0
            return 0
        info = read_info(self.fd)
        if info.tcpi_segs_in != self.segments_seen or not self.last_heard:
            self.segments_seen, self.last_heard = info.tcpi_segs_in, now
        elif now - self.last_heard >= self.peer_timeout:
            if info.tcpi_retransmits >= 2 or info.tcpi_probes >= 2:
                self.lost = f"its host has not answered for {self.peer_timeout:g} s (peer_timeout)"
        return 0

    cdef void release(self) noexcept:
        if self.fd >= 0:
            close_gather(&self.gather)
            unistd.close(self.fd)
        free(self.stage)
        self.fd, self.stage, self.staged, self.splicer = -1, NULL, 0, None

    cpdef close(self):
        self.release()

    cpdef disown(self):
        unistd.close(self.fd)
        self.fd, self.splicer = -1, None


cdef Py_ssize_t send_pieces(int fd, iovec* pieces, int count, Py_ssize_t size,
                            int* error) noexcept nogil:
    cdef char joined[MAX_JOINED]
    cdef msghdr message
    cdef Py_ssize_t sent
    if size <= MAX_JOINED:
        join(joined, pieces, count)
        sent = send(fd, joined, size, MSG_DONTWAIT | MSG_NOSIGNAL)
    else:
        memset(&message, 0, sizeof(message))
        message.msg_iov, message.msg_iovlen = pieces, count
        sent = sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
    if sent < 0 and not is_passing(errno):
        error[0] = errno
    return max(sent, 0)


cdef tcp_info read_info(int fd) noexcept:
    cdef tcp_info info
    cdef unsigned size = sizeof(info)
    memset(&info, 0, size)
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size)
    return info


cdef void avoid_needless_pacing(int fd) noexcept:
    """BBR spaces packets out with timers, to spare the queues on their path. Within a host there
    are none, and the timers cost a fifth of the speed. Anyone may choose Reno.
    """
    cdef char name[16]
    cdef unsigned size = sizeof(name)
    if not (getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &size) or strncmp(name, "bbr", 3)):
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, <const char*>"reno", 4)


cdef void set_option(int fd, int level, int name, double value) noexcept:
    cdef int number = <int>value
    setsockopt(fd, level, name, &number, sizeof(number))


cpdef void keep_alive(int fd, double peer_timeout) noexcept:
    """Has the kernel end an idle socket about `peer_timeout` after its peer last answered."""
    cdef double interval = <int>min(max(1.0, peer_timeout / 8), 3600.0)
    cdef double probes = <int>min(max(2.0, peer_timeout / interval / 2), 127.0)
    cdef double idle = min(max(1.0, peer_timeout - probes * interval), 32767.0)
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1)
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval)
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, probes)
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, idle)
    # Probes of a full window otherwise back off to two minutes apart.
    set_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, 1000 * min(max(2.0, peer_timeout / 4), 120.0))
