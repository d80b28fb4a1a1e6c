"""The asynchronous events of libibverbs: what a device reports outside any completion."""

from libc.errno cimport EAGAIN, EBADF, errno
from libc.stdint cimport uint32_t
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl

from ferrule._transports.rdma.verbs cimport Device, fail


cdef extern from "<infiniband/verbs.h>" nogil:
    enum:
        IBV_EVENT_CQ_ERR
        IBV_EVENT_QP_FATAL
        IBV_EVENT_QP_REQ_ERR
        IBV_EVENT_QP_ACCESS_ERR
        IBV_EVENT_DEVICE_FATAL
        IBV_EVENT_PORT_ACTIVE
        IBV_EVENT_PORT_ERR
        IBV_EVENT_LID_CHANGE
        IBV_EVENT_PKEY_CHANGE
        IBV_EVENT_SM_CHANGE
        IBV_EVENT_SRQ_ERR
        IBV_EVENT_QP_LAST_WQE_REACHED
        IBV_EVENT_CLIENT_REREGISTER
        IBV_EVENT_GID_CHANGE

    ctypedef struct context "struct ibv_context":
        int async_fd
    struct ibv_async_event:
        int event_type
        uint32_t qp_num "element.qp->qp_num"
        int port_num "element.port_num"

    int ibv_get_async_event(context* device, ibv_async_event* event)
    void ibv_ack_async_event(ibv_async_event* event)
    const char* ibv_event_type_str(int kind)

LAST_RECEIVE = IBV_EVENT_QP_LAST_WQE_REACHED
DEVICE_FAULT = IBV_EVENT_DEVICE_FATAL
PORT_DOWN = IBV_EVENT_PORT_ERR
PAIR_FAULTS = frozenset([IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR])
QUEUE_FAULTS = frozenset([IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR])
PORT_CHANGES = frozenset([
    IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR, IBV_EVENT_LID_CHANGE, IBV_EVENT_PKEY_CHANGE,
    IBV_EVENT_SM_CHANGE, IBV_EVENT_CLIENT_REREGISTER, IBV_EVENT_GID_CHANGE,
])
cdef frozenset OF_PAIRS = PAIR_FAULTS | {LAST_RECEIVE}


cdef context* context_of(Device device) except NULL:
    if not device.context:
        fail("using an RDMA device", EBADF)
    return <context*>device.context


def descriptor(Device device not None):
    """It is readable while there are events, and closes with the device."""
    cdef int fd = context_of(device).async_fd
    fcntl(fd, F_SETFL, O_NONBLOCK)
    return fd


def next_event(Device device not None):
    """Its kind and the number of its queue pair or port, or None. After removal it raises."""
    cdef ibv_async_event event
    if ibv_get_async_event(context_of(device), &event):
        if errno != EAGAIN:
            fail("ibv_get_async_event")
        return None
    try:
        if event.event_type in OF_PAIRS:
            return event.event_type, event.qp_num
        return event.event_type, event.port_num if event.event_type in PORT_CHANGES else 0
    finally:
        ibv_ack_async_event(&event)  # destroying its object would hang until this is done


def describe(int kind):
    return ibv_event_type_str(kind).decode()
