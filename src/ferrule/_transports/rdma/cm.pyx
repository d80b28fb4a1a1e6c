"""librdmacm: the event channel and its ids. Addresses are the bytes of a `struct sockaddr`.

librdmacm never owns a queue pair here: its owner moves it with `Id.move`. Calls that may wait for
an adapter's firmware let go of the GIL. Whatever first gives an id a device is among them, since
librdmacm then opens that and makes a protection domain.
"""

from libc.errno cimport EAGAIN, EBADF, errno
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl

from ferrule._transports.rdma cimport libs
from ferrule._transports.rdma.verbs cimport QueuePair, fail

from collections import namedtuple


cdef extern from "<arpa/inet.h>":
    uint16_t ntohs(uint16_t value)
    uint16_t htons(uint16_t value)
    uint32_t ntohl(uint32_t value)
    uint32_t htonl(uint32_t value)

cdef extern from "<rdma/rdma_cma.h>" nogil:
    enum:
        RDMA_OPTION_ID
        RDMA_OPTION_ID_TOS
        RDMA_OPTION_IB
        RDMA_OPTION_IB_PATH
        IBV_PATH_FLAG_GMP
        IBV_PATH_FLAG_PRIMARY
        IBV_PATH_FLAG_BIDIRECTIONAL

    ctypedef struct classed_attr "struct ibv_qp_attr":
        uint8_t traffic_class "ah_attr.grh.traffic_class"
    ctypedef struct found_path "struct ibv_sa_path_rec":
        libs.ibv_gid dgid, sgid
        uint16_t dlid, slid, pkey
        uint32_t flow_label
        int reversible
        uint8_t hop_limit, traffic_class, sl, mtu, rate, packet_life_time, preference
    struct ibv_path_record:
        libs.ibv_gid dgid, sgid
        uint16_t dlid, slid, pkey, qosclass_sl
        uint32_t flowlabel_hoplimit
        uint8_t tclass, reversible_numpath, mtu, rate, packetlifetime, preference
    struct ibv_path_data:
        uint32_t flags
        ibv_path_record path

    int rdma_set_option(libs.rdma_cm_id* id, int level, int name, void* value, size_t size)

cdef enum:
    SOCKADDR_SIZE = 28  # of IPv6, the larger
    # A sender that finds no receive posted waits 0.64 ms, not the default of 655 ms.
    RNR_DELAY = 12
    OPTION_ACK_TIMEOUT = 3  # which older headers do not name
    EXACTLY = 2 << 6  # the selector of a path's MTU, rate and lifetime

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
    cdef libs.ibv_context** devices
    with nogil:
        devices = libs.rdma_get_devices(NULL)
        if devices:
            libs.rdma_free_devices(devices)


cdef inline int error_of(int result) noexcept nogil:
    return errno if result else 0


cdef int check(str call, int code) except -1:
    return fail(call, code) if code else 0


cdef class EventChannel:
    cdef libs.rdma_event_channel* channel
    cdef readonly int fd

    def __init__(self):
        cdef int code
        with nogil:
            self.channel = libs.rdma_create_event_channel()
            code = errno
        if not self.channel:
            fail("rdma_create_event_channel", code)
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
        cdef int code
        if not self.channel:
            return None
        with nogil:
            code = error_of(libs.rdma_get_cm_event(self.channel, &event))
        if code == EAGAIN:
            return None
        check("rdma_get_cm_event", code)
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
        cdef libs.sockaddr* local = stored(address, storage)
        cdef libs.rdma_cm_id* raw = self.live()
        cdef int code
        with nogil:
            code = error_of(libs.rdma_bind_addr(raw, local))
        check("rdma_bind_addr", code)

    def listen(self, int backlog):
        cdef libs.rdma_cm_id* raw = self.live()
        cdef int code
        with nogil:
            code = error_of(libs.rdma_listen(raw, backlog))
        check("rdma_listen", code)

    def set_traffic_class(self, uint8_t value):
        """Before the route is resolved, or before listening."""
        if rdma_set_option(self.live(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, 1):
            fail("rdma_set_option")

    def set_ack_timeout(self, uint8_t exponent):
        """Linux has this from 5.1. The error before that is ENOSYS."""
        if rdma_set_option(self.live(), RDMA_OPTION_ID, OPTION_ACK_TIMEOUT, &exponent, 1):
            fail("rdma_set_option")

    def resolve_address(self, bytes address not None, int milliseconds):
        cdef long storage[32]
        if libs.rdma_resolve_addr(self.live(), NULL, stored(address, storage), milliseconds):
            fail("rdma_resolve_addr")

    def resolve_route(self, int milliseconds):
        cdef libs.rdma_cm_id* raw = self.live()
        cdef int code
        with nogil:  # it may ask the ibacm service
            code = error_of(libs.rdma_resolve_route(raw, milliseconds))
        check("rdma_resolve_route", code)

    def path_record(self):
        """The route that was resolved, as `take_route` wants it, or None."""
        cdef libs.rdma_route* route = &self.live().route
        cdef found_path* found = <found_path*>route.path_rec
        cdef ibv_path_data data
        cdef ibv_path_record* path = &data.path
        if not route.num_paths:
            return None
        memset(&data, 0, sizeof(data))
        data.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL
        path.dgid, path.sgid, path.dlid, path.slid = found.dgid, found.sgid, found.dlid, found.slid
        path.flowlabel_hoplimit = htonl(ntohl(found.flow_label) << 8 | found.hop_limit)
        path.tclass, path.pkey, path.qosclass_sl = found.traffic_class, found.pkey, htons(found.sl)
        path.reversible_numpath = (found.reversible != 0) << 7 | 1
        path.mtu, path.rate = EXACTLY | found.mtu, EXACTLY | found.rate
        path.packetlifetime, path.preference = EXACTLY | found.packet_life_time, found.preference
        return (<char*>&data)[:sizeof(data)]

    def take_route(self, bytes record not None):
        """In place of `resolve_route`, and followed by the same event."""
        cdef char* data = record
        if rdma_set_option(self.live(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, data, len(record)):
            fail("rdma_set_option")

    def move(self, QueuePair pair not None, int state, int read_depth=-1, int traffic_class=-1):
        """Gives the queue pair this connection's attributes for `state`."""
        cdef libs.ibv_qp* qp = pair.qp
        cdef libs.ibv_qp_attr attr
        cdef int mask, code
        memset(&attr, 0, sizeof(attr))
        attr.qp_state = state
        if libs.rdma_init_qp_attr(self.live(), &attr, &mask):
            fail("rdma_init_qp_attr")
        attr.min_rnr_timer = RNR_DELAY
        if read_depth >= 0:
            attr.max_dest_rd_atomic = attr.max_rd_atomic = read_depth  # the mask picks one
        if traffic_class >= 0:
            (<classed_attr*>&attr).traffic_class = traffic_class
        with nogil:
            code = libs.ibv_modify_qp(qp, &attr, mask) if qp else EBADF
        check("ibv_modify_qp", code)

    def connect(self, bytes data not None, parameters):
        """Soft-iWARP blocks here until its TCP connection is made."""
        cdef libs.rdma_cm_id* raw = self.live()
        cdef libs.rdma_conn_param conn
        cdef int code
        fill(&conn, data, parameters)
        with nogil:
            code = error_of(libs.rdma_connect(raw, &conn))
        check("rdma_connect", code)

    def establish(self):
        if libs.rdma_establish(self.live()):
            fail("rdma_establish")

    def accept(self, bytes data not None, parameters):
        cdef libs.rdma_cm_id* raw = self.live()
        cdef libs.rdma_conn_param conn
        cdef int code
        fill(&conn, data, parameters)
        with nogil:
            code = error_of(libs.rdma_accept(raw, &conn))
        check("rdma_accept", code)

    def reject(self, bytes data not None):
        cdef libs.rdma_cm_id* raw = self.live()
        cdef char* start = <char*>data if data else NULL
        cdef uint8_t size = <object>len(data)
        cdef int code
        with nogil:
            code = error_of(libs.rdma_reject(raw, start, size))
        check("rdma_reject", code)

    def disconnect(self):
        cdef libs.rdma_cm_id* raw = self.live()
        cdef int code
        with nogil:
            code = error_of(libs.rdma_disconnect(raw))
        check("rdma_disconnect", code)

    def close(self):
        cdef libs.rdma_cm_id* raw = self.raw
        self.raw = NULL
        if raw:
            with nogil:
                libs.rdma_destroy_id(raw)
