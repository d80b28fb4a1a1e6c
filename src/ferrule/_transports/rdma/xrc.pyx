"""The XRC objects of libibverbs.

A sending queue pair is connected to a target queue pair, which belongs to a domain and not to a
process. Each send names the shared receive queue, of any process in that domain, that gets it.
"""

from libc.errno cimport EINVAL
from libc.stdint cimport uint32_t
from libc.string cimport memset
from posix.fcntl cimport O_CREAT

from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport Device, Domain, Memory, QueuePair, SharedQueue, fail


cdef extern from "<infiniband/verbs.h>" nogil:
    enum:
        IBV_XRCD_INIT_ATTR_FD
        IBV_XRCD_INIT_ATTR_OFLAGS
        IBV_SRQT_XRC
        IBV_SRQ_INIT_ATTR_TYPE
        IBV_SRQ_INIT_ATTR_PD
        IBV_SRQ_INIT_ATTR_XRCD
        IBV_SRQ_INIT_ATTR_CQ
        IBV_QPT_XRC_SEND
        IBV_QPT_XRC_RECV
        IBV_QP_INIT_ATTR_PD
        IBV_QP_INIT_ATTR_XRCD
        IBV_QP_OPEN_ATTR_NUM
        IBV_QP_OPEN_ATTR_XRCD
        IBV_QP_OPEN_ATTR_TYPE

    struct ibv_xrcd:
        pass
    struct ibv_xrcd_init_attr:
        uint32_t comp_mask
        int fd
        int oflags
    struct ibv_srq_init_attr_ex:
        libs.ibv_srq_attr attr
        uint32_t comp_mask
        int srq_type
        libs.ibv_pd* pd
        ibv_xrcd* xrcd
        libs.ibv_cq* cq
    struct ibv_qp_init_attr_ex:
        libs.ibv_cq* send_cq
        libs.ibv_qp_cap cap
        int qp_type
        uint32_t comp_mask
        libs.ibv_pd* pd
        ibv_xrcd* xrcd
    struct ibv_qp_open_attr:
        uint32_t comp_mask
        uint32_t qp_num
        ibv_xrcd* xrcd
        int qp_type
    ctypedef struct xrc_send_wr "struct ibv_send_wr":
        uint32_t remote_srqn "qp_type.xrc.remote_srqn"

    ibv_xrcd* ibv_open_xrcd(libs.ibv_context* context, ibv_xrcd_init_attr* attr)
    int ibv_close_xrcd(ibv_xrcd* xrcd)
    libs.ibv_srq* ibv_create_srq_ex(libs.ibv_context* context, ibv_srq_init_attr_ex* attr)
    int ibv_get_srq_num(libs.ibv_srq* srq, uint32_t* number)
    libs.ibv_qp* ibv_create_qp_ex(libs.ibv_context* context, ibv_qp_init_attr_ex* attr)
    libs.ibv_qp* ibv_open_qp(libs.ibv_context* context, ibv_qp_open_attr* attr)


def supports(Device device not None):
    return device.has_xrc


cdef class XrcDomain:
    """Processes that open the same file, here as `fd`, get the same domain."""

    cdef ibv_xrcd* xrcd
    cdef Device device

    def __init__(self, Device device not None, int fd):
        cdef ibv_xrcd_init_attr attr = ibv_xrcd_init_attr(
            IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, O_CREAT
        )
        with nogil:
            self.xrcd = ibv_open_xrcd(device.context, &attr)
        if not self.xrcd:
            fail("ibv_open_xrcd")
        self.device = device

    cdef ibv_xrcd* live(self) except NULL:
        if not self.xrcd:
            fail("using an XRC domain", EINVAL)
        return self.xrcd

    def close(self):
        if self.xrcd and self.device.ours():
            with nogil:
                ibv_close_xrcd(self.xrcd)
        self.xrcd = NULL
        self.device = None


cdef int adopt(QueuePair pair, libs.ibv_qp* qp, str call) except -1:
    if not qp:
        fail(call)
    pair.qp, pair.number = qp, qp.qp_num
    return 0


cdef int create(QueuePair pair, ibv_qp_init_attr_ex* attr) except -1:
    cdef libs.ibv_context* context = pair.domain.device.context
    cdef libs.ibv_qp* qp
    with nogil:  # it waits for the adapter's firmware; taking the GIL again keeps errno
        qp = ibv_create_qp_ex(context, attr)
    return adopt(pair, qp, "ibv_create_qp_ex")


cdef class ReceiveQueue(QueuePair):
    """A shared receive queue and its completions, which serve as a queue pair that only receives.

    `number` is what senders name.
    """

    cdef XrcDomain xrc

    def __init__(self, Domain domain not None, XrcDomain xrc not None, int depth):
        self.xrc = xrc
        QueuePair.__init__(self, domain, 0, depth)

    def _create(self, _send_depth, int depth, _datagram):
        cdef libs.ibv_context* context = self.domain.device.context
        cdef ibv_srq_init_attr_ex attr
        cdef SharedQueue queue = SharedQueue.__new__(SharedQueue)
        cdef int code
        self.add_completions(depth)
        memset(&attr, 0, sizeof(attr))
        attr.attr.max_wr = depth
        attr.attr.max_sge = 1
        attr.comp_mask = (
            IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD
            | IBV_SRQ_INIT_ATTR_CQ
        )
        attr.srq_type = IBV_SRQT_XRC
        attr.pd, attr.xrcd, attr.cq = self.domain.pd, self.xrc.live(), self.cq
        with nogil:
            queue.srq = ibv_create_srq_ex(context, &attr)
        if not queue.srq:
            fail("ibv_create_srq_ex")
        queue.domain = self.domain
        self.shared = queue
        if code := ibv_get_srq_num(queue.srq, &self.number):
            fail("ibv_get_srq_num", code)

    def post_receive(self, ticket, memory, offset, size):
        if self.shared is None:
            fail("ibv_post_srq_recv", EINVAL)
        self.shared.post_receive(ticket, memory, offset, size)

    def close(self):
        if self.shared is not None:
            self.shared.close()
        QueuePair.close(self)


cdef class SendingPair(QueuePair):
    def __init__(self, Domain domain not None, int depth):
        QueuePair.__init__(self, domain, depth, 0)

    def _create(self, int depth, _receive_depth, _datagram):
        cdef ibv_qp_init_attr_ex attr
        self.add_completions(depth)
        memset(&attr, 0, sizeof(attr))
        attr.qp_type = IBV_QPT_XRC_SEND
        attr.comp_mask = IBV_QP_INIT_ATTR_PD
        attr.pd, attr.send_cq = self.domain.pd, self.cq
        attr.cap.max_send_wr = depth
        attr.cap.max_send_sge = 1
        create(self, &attr)

    def send(self, uint32_t queue, Memory memory not None, offset, size):
        """A signalled send to the peer's shared receive queue of that number."""
        cdef libs.ibv_sge piece
        cdef libs.ibv_send_wr work
        cdef libs.ibv_send_wr* bad
        memset(&work, 0, sizeof(work))
        (<xrc_send_wr*>&work).remote_srqn = queue
        work.opcode, work.send_flags = libs.IBV_WR_SEND, libs.IBV_SEND_SIGNALED
        memory.describe(&piece, offset, size)
        if piece.length:
            work.sg_list, work.num_sge = &piece, 1
        cdef int code = libs.ibv_post_send(self.qp, &work, &bad) if self.qp else EINVAL
        if code:
            fail("ibv_post_send", code)


cdef class TargetPair(QueuePair):
    """A new one, or a hold on the one with that number. It lasts until its last holder closes."""

    cdef XrcDomain xrc

    def __init__(self, Domain domain not None, XrcDomain xrc not None, uint32_t number=0):
        self.xrc, self.number = xrc, number
        QueuePair.__init__(self, domain, 0, 0)

    def _create(self, _send_depth, _receive_depth, _datagram):
        cdef libs.ibv_context* context = self.domain.device.context
        cdef ibv_qp_open_attr existing
        cdef ibv_qp_init_attr_ex fresh
        if self.number:
            memset(&existing, 0, sizeof(existing))
            existing.comp_mask = (
                IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE
            )
            existing.qp_num, existing.xrcd = self.number, self.xrc.live()
            existing.qp_type = IBV_QPT_XRC_RECV
            adopt(self, ibv_open_qp(context, &existing), "ibv_open_qp")
        else:
            memset(&fresh, 0, sizeof(fresh))
            fresh.comp_mask = IBV_QP_INIT_ATTR_XRCD
            fresh.qp_type, fresh.xrcd = IBV_QPT_XRC_RECV, self.xrc.live()
            create(self, &fresh)
