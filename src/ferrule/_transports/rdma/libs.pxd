# The parts of libibverbs and librdmacm that ferrule uses.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "<infiniband/verbs.h>" nogil:
    enum:
        IBV_TRANSPORT_IWARP
        IBV_LINK_LAYER_INFINIBAND
        IBV_DEVICE_XRC
        IBV_ACCESS_LOCAL_WRITE
        IBV_ACCESS_REMOTE_WRITE
        IBV_ACCESS_REMOTE_READ
        IBV_ACCESS_MW_BIND
        IBV_ACCESS_RELAXED_ORDERING
        IBV_MW_TYPE_2
        IBV_QP_STATE
        IBV_QPS_INIT
        IBV_QPS_RTR
        IBV_QPS_RTS
        IBV_QPS_ERR
        IBV_QPT_RC
        IBV_QPT_UD
        IBV_WR_SEND
        IBV_WR_RDMA_READ
        IBV_WR_RDMA_WRITE
        IBV_WR_BIND_MW
        IBV_WR_LOCAL_INV
        IBV_SEND_SIGNALED
        IBV_SEND_INLINE
        IBV_WC_SUCCESS
        IBV_WC_WR_FLUSH_ERR
        IBV_WC_RECV

    union ibv_gid:
        uint8_t raw[16]
    struct ibv_device:
        int transport_type
    struct ibv_context:
        ibv_device* device
        int cmd_fd
        int async_fd
        int num_comp_vectors
    struct ibv_device_attr:
        uint32_t vendor_id
        unsigned int device_cap_flags
        int max_qp
        int max_qp_wr
        int max_qp_rd_atom
        int max_qp_init_rd_atom
        int max_srq
    struct ibv_port_attr:
        uint32_t max_msg_sz
        uint8_t link_layer
    struct ibv_pd:
        pass
    struct ibv_mr:
        uint32_t lkey
        uint32_t rkey
    struct ibv_mw:
        uint32_t rkey
    struct ibv_mw_bind_info:
        ibv_mr* mr
        uint64_t addr
        uint64_t length
        unsigned int mw_access_flags
    struct ibv_comp_channel:
        int fd
    struct ibv_cq:
        pass
    struct ibv_srq:
        pass
    struct ibv_srq_attr:
        uint32_t max_wr
        uint32_t max_sge
    struct ibv_srq_init_attr:
        ibv_srq_attr attr
    struct ibv_qp:
        uint32_t qp_num
    struct ibv_qp_cap:
        uint32_t max_send_wr
        uint32_t max_recv_wr
        uint32_t max_send_sge
        uint32_t max_recv_sge
        uint32_t max_inline_data
    struct ibv_qp_init_attr:
        ibv_cq* send_cq
        ibv_cq* recv_cq
        ibv_srq* srq
        ibv_qp_cap cap
        int qp_type
    struct ibv_global_route:
        ibv_gid dgid
    struct ibv_ah_attr:
        ibv_global_route grh
        uint16_t dlid
        uint8_t is_global
    struct ibv_qp_attr:
        int qp_state
        ibv_ah_attr ah_attr
        uint8_t max_rd_atomic
        uint8_t max_dest_rd_atomic
        uint8_t min_rnr_timer
    struct ibv_sge:
        uint64_t addr
        uint32_t length
        uint32_t lkey
    struct remote_memory:
        uint64_t remote_addr
        uint32_t rkey
    union work_details:
        remote_memory rdma
    struct binding:
        ibv_mw* mw
        uint32_t rkey
        ibv_mw_bind_info bind_info
    struct ibv_send_wr:
        uint64_t wr_id
        ibv_send_wr* next
        ibv_sge* sg_list
        int num_sge
        int opcode
        unsigned int send_flags
        uint32_t invalidate_rkey
        work_details wr
        binding bind_mw
    struct ibv_recv_wr:
        uint64_t wr_id
        ibv_recv_wr* next
        ibv_sge* sg_list
        int num_sge
    struct ibv_wc:
        uint64_t wr_id
        int status
        int opcode
        uint32_t byte_len

    ibv_device** ibv_get_device_list(int* count)
    void ibv_free_device_list(ibv_device** devices)
    const char* ibv_get_device_name(ibv_device* device)
    ibv_context* ibv_open_device(ibv_device* device)
    int ibv_close_device(ibv_context* context)
    int ibv_query_device(ibv_context* context, ibv_device_attr* attr)
    int ibv_query_port(ibv_context* context, uint8_t port, ibv_port_attr* attr)
    ibv_pd* ibv_alloc_pd(ibv_context* context)
    int ibv_dealloc_pd(ibv_pd* pd)
    ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length, int access)
    int ibv_dereg_mr(ibv_mr* mr)
    ibv_mw* ibv_alloc_mw(ibv_pd* pd, int type)
    int ibv_dealloc_mw(ibv_mw* mw)
    uint32_t ibv_inc_rkey(uint32_t key)
    ibv_comp_channel* ibv_create_comp_channel(ibv_context* context)
    int ibv_destroy_comp_channel(ibv_comp_channel* channel)
    ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user,
                          ibv_comp_channel* channel, int vector)
    int ibv_destroy_cq(ibv_cq* cq)
    int ibv_req_notify_cq(ibv_cq* cq, int solicited_only)
    int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** user)
    void ibv_ack_cq_events(ibv_cq* cq, unsigned int count)
    int ibv_poll_cq(ibv_cq* cq, int count, ibv_wc* completions)
    const char* ibv_wc_status_str(int status)
    ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* attr)
    int ibv_destroy_srq(ibv_srq* srq)
    int ibv_post_srq_recv(ibv_srq* srq, ibv_recv_wr* work, ibv_recv_wr** bad)
    ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* attr)
    int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask)
    int ibv_destroy_qp(ibv_qp* qp)
    int ibv_post_send(ibv_qp* qp, ibv_send_wr* work, ibv_send_wr** bad)
    int ibv_post_recv(ibv_qp* qp, ibv_recv_wr* work, ibv_recv_wr** bad)


cdef extern from "<rdma/rdma_cma.h>" nogil:
    enum:
        RDMA_CM_EVENT_CONNECT_REQUEST
        RDMA_PS_UDP

    struct sockaddr:
        pass
    struct rdma_event_channel:
        int fd
    struct ibv_sa_path_rec:
        uint16_t dlid
        uint8_t hop_limit
    struct rdma_ib_addr:
        ibv_gid dgid
    union fabric_addresses:
        rdma_ib_addr ibaddr
    struct rdma_addr:
        fabric_addresses addr
    struct rdma_route:
        rdma_addr addr
        ibv_sa_path_rec* path_rec
        int num_paths
    struct rdma_cm_id:
        ibv_context* verbs
        rdma_route route
        int ps
        uint8_t port_num
    struct rdma_conn_param:
        const void* private_data
        uint8_t private_data_len
        uint8_t responder_resources
        uint8_t initiator_depth
        uint8_t flow_control
        uint8_t retry_count
        uint8_t rnr_retry_count
        uint8_t srq
        uint32_t qp_num
    struct rdma_ud_param:
        const void* private_data
        uint8_t private_data_len
        uint32_t qp_num
    union event_parameters:
        rdma_conn_param conn
        rdma_ud_param ud
    struct rdma_cm_event:
        rdma_cm_id* id
        rdma_cm_id* listen_id
        int event
        int status
        event_parameters param

    rdma_event_channel* rdma_create_event_channel()
    void rdma_destroy_event_channel(rdma_event_channel* channel)
    int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event)
    int rdma_ack_cm_event(rdma_cm_event* event)
    int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* user, int port_space)
    int rdma_destroy_id(rdma_cm_id* id)
    int rdma_bind_addr(rdma_cm_id* id, sockaddr* address)
    int rdma_listen(rdma_cm_id* id, int backlog)
    int rdma_resolve_addr(rdma_cm_id* id, sockaddr* source, sockaddr* target, int milliseconds)
    int rdma_resolve_route(rdma_cm_id* id, int milliseconds)
    int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* attr, int* mask)
    int rdma_connect(rdma_cm_id* id, rdma_conn_param* parameters)
    int rdma_establish(rdma_cm_id* id)
    int rdma_accept(rdma_cm_id* id, rdma_conn_param* parameters)
    int rdma_reject(rdma_cm_id* id, const void* data, uint8_t length)
    int rdma_disconnect(rdma_cm_id* id)
    sockaddr* rdma_get_local_addr(rdma_cm_id* id)
    sockaddr* rdma_get_peer_addr(rdma_cm_id* id)
    ibv_context** rdma_get_devices(int* count)
    void rdma_free_devices(ibv_context** devices)
