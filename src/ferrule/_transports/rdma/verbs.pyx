"""libibverbs: devices, protection domains, registered memory and queue pairs.

Close an object before what it was made from. In a forked child closing frees nothing, since the
kernel's objects are still the parent's.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.errno cimport EFAULT, EINVAL, ENODEV, ENOMEM, EPERM, errno
from libc.stdio cimport snprintf
from libc.string cimport memset, strerror
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_NONE, mmap, munmap
from posix.resource cimport RLIM_INFINITY, getrlimit, rlimit
from posix.unistd cimport close, getpid

from ferrule._base.errors import TransportUnavailable


cdef extern from "<sys/resource.h>":
    enum:
        RLIMIT_MEMLOCK

LOCAL_WRITE = libs.IBV_ACCESS_LOCAL_WRITE
REMOTE_WRITE = libs.IBV_ACCESS_REMOTE_WRITE
REMOTE_READ = libs.IBV_ACCESS_REMOTE_READ
SEND = libs.IBV_WR_SEND
READ = libs.IBV_WR_RDMA_READ
WRITE = libs.IBV_WR_RDMA_WRITE

cdef uint32_t SOFT_IWARP = 0x626D74
cdef Py_ssize_t UNLIMITED = 1LL << 62
cdef Py_ssize_t registered = 0


cdef int fail(str call, int code=0) except -1:
    code = abs(code) or errno
    if code == ENOMEM and locked_memory_limit() != UNLIMITED:
        raise OSError(
            code,
            f"{call}: no memory; the driver locks some for its queues, and the locked-memory "
            f"limit is {locked_memory_limit()} bytes; raise it with `ulimit -l`",
        )
    raise OSError(code, f"{call}: {strerror(code).decode()}")


cpdef Py_ssize_t locked_memory_limit() noexcept nogil:
    cdef rlimit limit
    if getrlimit(RLIMIT_MEMLOCK, &limit) or limit.rlim_cur == RLIM_INFINITY:
        return UNLIMITED
    return min(limit.rlim_cur, <size_t>UNLIMITED)


def registered_bytes():
    return registered


def status_text(int status):
    return libs.ibv_wc_status_str(status).decode()


cdef void explain_registration(char* text, size_t room, Py_ssize_t size, int code) noexcept nogil:
    cdef Py_ssize_t limit = locked_memory_limit()
    if code not in (ENOMEM, EPERM) or limit == UNLIMITED:
        snprintf(text, room, "cannot register %zd bytes for RDMA: %s", size, strerror(code))
    else:
        snprintf(
            text, room,
            "cannot register %zd bytes for RDMA: the locked-memory limit is %zd bytes, and "
            "connections hold %zd; raise it with `ulimit -l`, memlock in "
            "/etc/security/limits.conf, or a container's --ulimit memlock=-1",
            size, limit, registered,
        )


cdef class Device:
    """A context of our own. librdmacm's is never closed, and a forked child would share it."""

    def __init__(self, str name):
        cdef libs.ibv_device_attr attr
        cdef int count = 0, code = ENODEV, index
        cdef bytes wanted = name.encode()
        cdef libs.ibv_device** devices = libs.ibv_get_device_list(&count)
        for index in range(count if devices else 0):
            if libs.ibv_get_device_name(devices[index]) == wanted:
                self.context = libs.ibv_open_device(devices[index])
                code = errno
        if devices:
            libs.ibv_free_device_list(devices)
        if not self.context:
            fail(f"opening the RDMA device {name}", code)
        self.pid = getpid()
        self.name = name
        if code := libs.ibv_query_device(self.context, &attr):
            fail("ibv_query_device", code)
        self.iwarp = self.context.device.transport_type == libs.IBV_TRANSPORT_IWARP
        if attr.vendor_id == SOFT_IWARP:
            # Its library takes the mapping offset 0x90000 for an error, and so cannot make the
            # queue that happens to get it. This one lies across that offset.
            self.filler = libs.ibv_create_cq(self.context, 1 << 15, NULL, NULL, 0)
        self.has_xrc = attr.device_cap_flags & libs.IBV_DEVICE_XRC != 0
        self.max_queue_pairs = attr.max_qp
        self.max_queue_depth = attr.max_qp_wr
        self.max_shared_queues = attr.max_srq
        # 255 would ask librdmacm to choose.
        self.max_responder_resources = min(attr.max_qp_rd_atom, 254)
        self.max_initiator_depth = min(attr.max_qp_init_rd_atom, 254)

    def __dealloc__(self):
        if self.context and self.ours():
            if self.filler:
                libs.ibv_destroy_cq(self.filler)
            libs.ibv_close_device(self.context)

    cdef bint ours(self) noexcept:
        return self.pid == getpid()

    def port(self, int number):
        """Whether the port is Ethernet, and the size of its largest message."""
        cdef libs.ibv_port_attr attr
        cdef int code = libs.ibv_query_port(self.context, number, &attr)
        if code:
            fail("ibv_query_port", code)
        ethernet = attr.link_layer > libs.IBV_LINK_LAYER_INFINIBAND
        # Some iWARP drivers leave the size at 0.
        return ethernet or self.iwarp, attr.max_msg_sz or 1 << 30

    def disown(self):
        if self.context:
            close(self.context.cmd_fd)
            close(self.context.async_fd)
            self.context = NULL


@cython.no_gc
cdef class Domain:
    """A protection domain: a key opens memory only to the queue pairs of its own domain."""

    def __init__(self, Device device not None):
        with nogil:
            self.pd = libs.ibv_alloc_pd(device.context)
        if not self.pd:
            fail("ibv_alloc_pd")
        self.device = device

    def __dealloc__(self):
        if self.pd and self.device.ours():
            libs.ibv_dealloc_pd(self.pd)

    def has_windows(self):
        """Some drivers advertise memory windows that their library cannot make."""
        cdef libs.ibv_mw* window
        with nogil:
            if (window := libs.ibv_alloc_mw(self.pd, libs.IBV_MW_TYPE_2)) != NULL:
                libs.ibv_dealloc_mw(window)
        return window != NULL

    def lock_limit(self):
        """How much memory this process may register here."""
        cdef Py_ssize_t limit = locked_memory_limit()
        if limit != UNLIMITED and limit != self.device.probed_limit:
            self.device.probed_limit, self.device.waives_limit = limit, self.is_limit_waived(limit)
        return UNLIMITED if self.device.waives_limit else limit

    cdef bint is_limit_waived(self, Py_ssize_t limit) noexcept:
        """CAP_IPC_LOCK waives it, but not in a user namespace, and not for every driver.

        The kernel checks the limit before it looks at the pages. So a range that is too large and
        has no pages fails with ENOMEM if the limit holds, and with EFAULT if not.
        """
        cdef size_t size = limit + (1 << 20)
        cdef void* nothing = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        cdef libs.ibv_mr* mr
        cdef bint waived
        if nothing == MAP_FAILED:
            return False
        mr = libs.ibv_reg_mr(self.pd, nothing, size, libs.IBV_ACCESS_LOCAL_WRITE)
        waived = mr != NULL or errno == EFAULT
        if mr != NULL:
            libs.ibv_dereg_mr(mr)
        munmap(nothing, size)
        return waived

    def close(self):
        cdef libs.ibv_pd* pd = self.pd
        self.pd = NULL
        if pd and self.device.ours():
            with nogil:
                libs.ibv_dealloc_pd(pd)
        self.device = None


cdef class Memory:
    """A contiguous buffer, registered and held until `close`."""

    def __init__(self, Domain domain not None, buffer, int access):
        global registered
        cdef int code
        cdef char problem[256]
        cdef bint writable = access & libs.IBV_ACCESS_LOCAL_WRITE
        if not domain.pd:
            fail("ibv_reg_mr", EINVAL)
        PyObject_GetBuffer(buffer, &self.view, PyBUF_WRITABLE if writable else PyBUF_SIMPLE)
        self.held = True
        with nogil:
            self.mr = libs.ibv_reg_mr(domain.pd, self.view.buf, self.view.len, access)
            code = errno
        self.size = self.view.len
        if not self.mr:
            self.close()
            explain_registration(problem, sizeof(problem), self.size, code)
            raise TransportUnavailable(problem.decode())
        self.domain = domain
        self.address = <size_t>self.view.buf
        self.key = self.mr.rkey
        registered += self.size

    cdef int describe(self, libs.ibv_sge* piece, Py_ssize_t offset, Py_ssize_t size) except -1:
        if not self.mr or offset < 0 or size < 0 or size > min(self.size - offset, 0xFFFFFFFF):
            raise ValueError(f"{size} bytes at {offset} are outside the registered memory")
        piece.addr = self.address + offset
        piece.length = size
        piece.lkey = self.mr.lkey
        return 0

    def close(self):
        global registered
        cdef libs.ibv_mr* mr = self.mr
        self.mr = NULL
        if mr and self.domain.device.ours():
            registered -= self.size
            with nogil:
                libs.ibv_dereg_mr(mr)
        self.domain = None
        if self.held:
            self.held = False
            PyBuffer_Release(&self.view)


cdef class SharedQueue:
    """Receives that several queue pairs draw on."""

    def __init__(self, Domain domain not None, int depth):
        cdef libs.ibv_srq_init_attr attr
        memset(&attr, 0, sizeof(attr))
        attr.attr.max_wr = depth
        attr.attr.max_sge = 1
        self.srq = libs.ibv_create_srq(domain.pd, &attr)
        if not self.srq:
            fail("ibv_create_srq")
        self.domain = domain

    def post_receive(self, uint64_t ticket, Memory memory not None, offset, size):
        cdef libs.ibv_sge piece
        cdef libs.ibv_recv_wr work = libs.ibv_recv_wr(ticket, NULL, &piece, 1)
        cdef libs.ibv_recv_wr* bad
        memory.describe(&piece, offset, size)
        cdef int code = libs.ibv_post_srq_recv(self.srq, &work, &bad) if self.srq else EINVAL
        if code:
            fail("ibv_post_srq_recv", code)

    def close(self):
        if self.srq and self.domain.device.ours():
            libs.ibv_destroy_srq(self.srq)
        self.srq = NULL
        self.domain = None


cdef class QueuePair:
    """A queue pair with one completion queue for both ways, which wakes `fd`."""

    def __cinit__(self):
        self.fd = -1

    def __init__(self, Domain domain not None, int send_depth, int receive_depth, *,
                 SharedQueue shared=None, bint datagram=False):
        self.domain = domain
        self.shared = shared
        try:
            self._create(send_depth, receive_depth, datagram)
        except BaseException:
            self.close()
            raise

    cdef int add_completions(self, int depth) except -1:
        cdef libs.ibv_context* context = self.domain.device.context
        cdef int vector = self.domain.device.next_vector % max(context.num_comp_vectors, 1)
        self.domain.device.next_vector = vector + 1
        self.channel = libs.ibv_create_comp_channel(context)
        if not self.channel:
            fail("ibv_create_comp_channel")
        self.fd = self.channel.fd
        fcntl(self.fd, F_SETFL, O_NONBLOCK)
        with nogil:
            self.cq = libs.ibv_create_cq(context, depth, NULL, self.channel, vector)
        if not self.cq:
            fail("ibv_create_cq")
        return 0

    def _create(self, int send_depth, int receive_depth, bint datagram):
        cdef libs.ibv_qp_init_attr attr
        self.add_completions(send_depth + receive_depth)
        # Nothing tells how much a device can send inline, except that it refuses more.
        # More than 124 bytes doubles the size of mlx5's send queue.
        for inline_size in (124, 96, 64, 0):
            memset(&attr, 0, sizeof(attr))
            attr.send_cq = attr.recv_cq = self.cq
            attr.qp_type = libs.IBV_QPT_UD if datagram else libs.IBV_QPT_RC
            attr.cap = libs.ibv_qp_cap(send_depth, receive_depth, 1, 1, inline_size)
            if self.shared is not None:
                attr.srq = self.shared.srq
            with nogil:
                self.qp = libs.ibv_create_qp(self.domain.pd, &attr)
            if self.qp:
                self.number = self.qp.qp_num
                self.max_inline = min(attr.cap.max_inline_data, inline_size)
                return
        fail("ibv_create_qp")

    def post_receive(self, uint64_t ticket, Memory memory not None, offset, size):
        cdef libs.ibv_sge piece
        cdef libs.ibv_recv_wr work = libs.ibv_recv_wr(ticket, NULL, &piece, 1)
        cdef libs.ibv_recv_wr* bad
        memory.describe(&piece, offset, size)
        cdef int code = libs.ibv_post_recv(self.qp, &work, &bad) if self.qp else EINVAL
        if code:
            fail("ibv_post_recv", code)

    def post(self, uint64_t ticket, int opcode, Memory memory not None, offset, size,
             uint64_t address=0, uint32_t key=0):
        """A signalled send, read or write."""
        cdef libs.ibv_sge piece
        cdef libs.ibv_send_wr work
        cdef libs.ibv_send_wr* bad
        memory.describe(&piece, offset, size)
        memset(&work, 0, sizeof(work))
        work.wr_id = ticket
        work.sg_list = &piece
        work.num_sge = 1 if piece.length else 0  # to some adapters a length of 0 means 2 GiB
        work.opcode = opcode
        work.send_flags = libs.IBV_SEND_SIGNALED
        work.wr.rdma.remote_addr = address
        work.wr.rdma.rkey = key
        cdef int code = libs.ibv_post_send(self.qp, &work, &bad) if self.qp else EINVAL
        if code:
            fail("ibv_post_send", code)

    def poll(self):
        """Every completion so far, as (ticket, status, bytes received)."""
        cdef libs.ibv_wc done
        found = []
        while self.cq and libs.ibv_poll_cq(self.cq, 1, &done) > 0:
            received = done.byte_len if done.opcode == libs.IBV_WC_RECV else 0
            found.append((done.wr_id, done.status, received))
        return found

    def arm(self):
        """`fd` wakes only for completions that come after this, so poll afterwards."""
        if self.cq:
            libs.ibv_req_notify_cq(self.cq, 0)

    def drain(self):
        """Clears the wake-up, and returns whether there was one."""
        return self.take_event()

    cdef bint take_event(self) noexcept nogil:
        cdef libs.ibv_cq* cq
        cdef void* user
        if self.fd < 0 or libs.ibv_get_cq_event(self.channel, &cq, &user):
            return False
        libs.ibv_ack_cq_events(cq, 1)
        return True

    def halt(self):
        """Stops all traffic for good. Work that was posted completes with an error."""
        self.break_off()

    cdef void break_off(self) noexcept nogil:
        cdef libs.ibv_qp_attr attr
        if self.qp:
            memset(&attr, 0, sizeof(attr))
            attr.qp_state = libs.IBV_QPS_ERR
            libs.ibv_modify_qp(self.qp, &attr, libs.IBV_QP_STATE)

    def close(self):
        cdef libs.ibv_qp* qp = self.qp
        cdef libs.ibv_cq* cq = self.cq
        if self.domain is not None and self.domain.device.ours():
            self.qp, self.cq = NULL, NULL
            with nogil:
                if qp:
                    libs.ibv_destroy_qp(qp)
                if cq:
                    libs.ibv_destroy_cq(cq)
            # Once the device is removed these calls fail, and the descriptor is still ours.
            if self.channel and not libs.ibv_destroy_comp_channel(self.channel):
                self.fd = -1
        self.disown()

    cpdef disown(self):
        if self.fd >= 0:
            close(self.fd)
        self.qp, self.cq, self.channel, self.fd = NULL, NULL, NULL, -1
        self.domain = self.shared = None
