"""librdmacm: the event channel and its ids. Addresses are the bytes of a `struct sockaddr`.

librdmacm never owns a queue pair here: its owner moves it with `Id.move`.
"""

from libc.errno cimport EAGAIN, EBADF, errno
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl

from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport QueuePair, fail

from collections import namedtuple


cdef extern from "<arpa/inet.h>":
    unsigned short ntohs(unsigned short value)

cdef enum:
    SOCKADDR_SIZE = 28  # of IPv6, the larger
    # A sender that finds no receive posted waits 0.64 ms, not the default of 655 ms.
    RNR_DELAY = 12

INIT = libs.IBV_QPS_INIT
READY_TO_RECEIVE = libs.IBV_QPS_RTR
READY_TO_SEND = libs.IBV_QPS_RTS

Parameters = namedtuple(
    "Parameters",
    "responder_resources initiator_depth flow_control retry_count rnr_retry_count srq qp_num",
    defaults=(0,) * 7,
)
Report = namedtuple("Report", "handle event status data parameters request")


def forget_removed_devices():
    """librdmacm closes a device that has gone only when it lists the devices again."""
    cdef libs.ibv_context** devices = libs.rdma_get_devices(NULL)
    if devices:
        libs.rdma_free_devices(devices)


cdef class EventChannel:
    cdef libs.rdma_event_channel* channel
    cdef readonly int fd

    def __init__(self):
        self.channel = libs.rdma_create_event_channel()
        if not self.channel:
            fail("rdma_create_event_channel")
        self.fd = self.channel.fd
        fcntl(self.fd, F_SETFL, O_NONBLOCK)

    def create_id(self, int port_space):
        cdef libs.rdma_cm_id* raw
        if not self.channel:
            fail("rdma_create_id", EBADF)
        if libs.rdma_create_id(self.channel, &raw, NULL, port_space):
            fail("rdma_create_id")
        return wrap(raw)

    def next_report(self):
        """A copy of the next event, or None. A request is reported on its listener's handle."""
        cdef libs.rdma_cm_event* event
        if not self.channel:
            return None
        if libs.rdma_get_cm_event(self.channel, &event):
            if errno != EAGAIN:
                fail("rdma_get_cm_event")
            return None
        try:
            return copy_event(event)
        finally:
            libs.rdma_ack_cm_event(event)  # destroying its id would hang until this is done

    def close(self):
        """Only closes the descriptor, so a forked child may call it too."""
        if self.channel:
            libs.rdma_destroy_event_channel(self.channel)
        self.channel, self.fd = NULL, -1


cdef copy_event(libs.rdma_cm_event* event):
    cdef libs.rdma_conn_param* conn = &event.param.conn
    cdef bint request = event.event == libs.RDMA_CM_EVENT_CONNECT_REQUEST
    # Both kinds of parameters begin with the private data.
    data = (<char*>conn.private_data)[:conn.private_data_len] if conn.private_data else b""
    if event.id.ps == libs.RDMA_PS_UDP:
        parameters = Parameters(qp_num=event.param.ud.qp_num)
    else:
        parameters = Parameters(
            conn.responder_resources, conn.initiator_depth, conn.flow_control, conn.retry_count,
            conn.rnr_retry_count, conn.srq, conn.qp_num,
        )
    return Report(
        <size_t>(event.listen_id if request else event.id), event.event, event.status, data,
        parameters, wrap(event.id) if request else None,
    )


cdef Id wrap(libs.rdma_cm_id* raw):
    cdef Id wrapped = Id.__new__(Id)
    wrapped.raw = raw
    wrapped.handle = <size_t>raw
    return wrapped


cdef int fill(libs.rdma_conn_param* conn, bytes data, parameters) except -1:
    memset(conn, 0, sizeof(conn[0]))
    conn.private_data = <char*>data if data else NULL
    conn.private_data_len = <object>len(data)
    (conn.responder_resources, conn.initiator_depth, conn.flow_control, conn.retry_count,
     conn.rnr_retry_count, conn.srq, conn.qp_num) = parameters
    return 0


cdef libs.sockaddr* stored(bytes address, long* storage) noexcept:
    memset(storage, 0, 128)
    memcpy(storage, <char*>address, min(len(address), 128))
    return <libs.sockaddr*>storage


cdef class Id:
    cdef libs.rdma_cm_id* raw
    cdef readonly size_t handle

    cdef libs.rdma_cm_id* live(self) except NULL:
        if not self.raw:
            fail("using an RDMA id", EBADF)
        return self.raw

    @property
    def device_name(self):
        cdef libs.ibv_context* context = self.live().verbs
        return libs.ibv_get_device_name(context.device).decode() if context else None

    @property
    def port_number(self):
        return self.live().port_num

    @property
    def local_address(self):
        return (<char*>libs.rdma_get_local_addr(self.live()))[:SOCKADDR_SIZE]

    @property
    def peer_address(self):
        return (<char*>libs.rdma_get_peer_addr(self.live()))[:SOCKADDR_SIZE]

    def path(self, bint connected):
        """Whether packets to the peer carry a global route header, its LID, and its GID.

        None for a service-id request that came with no path, as on InfiniBand.
        """
        cdef libs.rdma_route* route = &self.live().route
        cdef libs.ibv_qp_attr attr
        cdef int mask
        if not connected:
            gid = (<char*>route.addr.addr.ibaddr.dgid.raw)[:16]
            if not route.num_paths:
                return (True, 0, gid) if any(gid) else None
            return route.path_rec.hop_limit > 1, ntohs(route.path_rec.dlid), gid
        memset(&attr, 0, sizeof(attr))
        attr.qp_state = libs.IBV_QPS_RTR
        if libs.rdma_init_qp_attr(self.raw, &attr, &mask):
            fail("rdma_init_qp_attr")
        gid = (<char*>attr.ah_attr.grh.dgid.raw)[:16]
        return attr.ah_attr.is_global != 0, attr.ah_attr.dlid, gid

    def bind(self, bytes address not None):
        cdef long storage[32]
        if libs.rdma_bind_addr(self.live(), stored(address, storage)):
            fail("rdma_bind_addr")

    def listen(self, int backlog):
        if libs.rdma_listen(self.live(), backlog):
            fail("rdma_listen")

    def resolve_address(self, bytes address not None, int milliseconds):
        cdef long storage[32]
        if libs.rdma_resolve_addr(self.live(), NULL, stored(address, storage), milliseconds):
            fail("rdma_resolve_addr")

    def resolve_route(self, int milliseconds):
        if libs.rdma_resolve_route(self.live(), milliseconds):
            fail("rdma_resolve_route")

    def move(self, QueuePair pair not None, int state, int read_depth=-1):
        """Gives the queue pair this connection's attributes for `state`."""
        cdef libs.ibv_qp_attr attr
        cdef int mask, code
        memset(&attr, 0, sizeof(attr))
        attr.qp_state = state
        if libs.rdma_init_qp_attr(self.live(), &attr, &mask):
            fail("rdma_init_qp_attr")
        attr.min_rnr_timer = RNR_DELAY
        if read_depth >= 0:
            attr.max_dest_rd_atomic = attr.max_rd_atomic = read_depth  # the mask picks one
        if code := libs.ibv_modify_qp(pair.qp, &attr, mask) if pair.qp else EBADF:
            fail("ibv_modify_qp", code)

    def connect(self, bytes data not None, parameters):
        """Soft-iWARP blocks here until its TCP connection is made."""
        cdef libs.rdma_cm_id* raw = self.live()
        cdef libs.rdma_conn_param conn
        cdef int code
        fill(&conn, data, parameters)
        with nogil:
            code = errno if libs.rdma_connect(raw, &conn) else 0
        if code:
            fail("rdma_connect", code)

    def establish(self):
        if libs.rdma_establish(self.live()):
            fail("rdma_establish")

    def accept(self, bytes data not None, parameters):
        cdef libs.rdma_conn_param conn
        fill(&conn, data, parameters)
        if libs.rdma_accept(self.live(), &conn):
            fail("rdma_accept")

    def reject(self, bytes data not None):
        if libs.rdma_reject(self.live(), <char*>data if data else NULL, <object>len(data)):
            fail("rdma_reject")

    def disconnect(self):
        if libs.rdma_disconnect(self.live()):
            fail("rdma_disconnect")

    def close(self):
        cdef libs.rdma_cm_id* raw = self.raw
        self.raw = NULL
        if raw:
            with nogil:
                libs.rdma_destroy_id(raw)
