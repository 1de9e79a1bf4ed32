/* What we use of libibverbs' ABI, so that building needs no RDMA headers. A test compares every
 * size, offset and constant with <infiniband/verbs.h>. Members called unused_* hold the place of
 * others, and a struct that ends with unused_tail is longer, but only the library allocates it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    IBV_PORT_ACTIVE = 4,
    IBV_QPF_GRH_REQUIRED = 1,
    IBV_MTU_256 = 1,
    IBV_MTU_1024 = 3,
    IBV_MTU_4096 = 5,
    IBV_FORK_DISABLED = 0,

    IBV_ACCESS_LOCAL_WRITE = 1,
    IBV_ACCESS_REMOTE_WRITE = 2,
    IBV_ACCESS_REMOTE_READ = 4,
    IBV_ACCESS_RELAXED_ORDERING = 1 << 20,

    IBV_QPT_RC = 2,
    IBV_QPS_INIT = 1,
    IBV_QPS_RTR = 2,
    IBV_QPS_RTS = 3,
    IBV_QPS_ERR = 6,

    IBV_QP_STATE = 1 << 0,
    IBV_QP_ACCESS_FLAGS = 1 << 3,
    IBV_QP_PKEY_INDEX = 1 << 4,
    IBV_QP_PORT = 1 << 5,
    IBV_QP_AV = 1 << 7,
    IBV_QP_PATH_MTU = 1 << 8,
    IBV_QP_TIMEOUT = 1 << 9,
    IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11,
    IBV_QP_RQ_PSN = 1 << 12,
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
    IBV_QP_MIN_RNR_TIMER = 1 << 15,
    IBV_QP_SQ_PSN = 1 << 16,
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    IBV_QP_DEST_QPN = 1 << 20,

    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_RDMA_WRITE_WITH_IMM = 1,
    IBV_WR_RDMA_READ = 4,
    IBV_SEND_SIGNALED = 2,
    IBV_SEND_INLINE = 8,

    IBV_WC_SUCCESS = 0,
    IBV_WC_LOC_PROT_ERR = 4,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_REM_INV_REQ_ERR = 9,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WC_REM_OP_ERR = 11,
    IBV_WC_RETRY_EXC_ERR = 12,
    IBV_WC_RECV_RDMA_WITH_IMM = 129,

    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_PORT_ACTIVE = 9,
    IBV_EVENT_PORT_ERR = 10,
    IBV_EVENT_LID_CHANGE = 11,
    IBV_EVENT_PKEY_CHANGE = 12,
    IBV_EVENT_GID_CHANGE = 18,
};

struct ibv_device;
struct ibv_pd;

struct ibv_device_attr {
    uint64_t unused_1[10];
    uint64_t max_mr_size;
    uint32_t unused_2[6];
    int max_qp_wr;
    uint32_t unused_3;
    int max_sge;
    int max_sge_rd;
    uint32_t unused_4[4];
    int max_qp_rd_atom;
    uint32_t unused_5[2];
    int max_qp_init_rd_atom;
    uint32_t unused_6[18];
};

/* Later releases append to it, but the exported ibv_query_port() fills no more than this. */
struct ibv_port_attr {
    int state;
    int unused_1;
    int active_mtu;
    uint32_t unused_2[2];
    uint32_t max_msg_sz;
    uint16_t unused_3[5];
    uint16_t lid;
    uint8_t unused_4[11];
    uint8_t flags;
    uint32_t unused_tail[4];
};

struct ibv_mr {
    void *unused_1[4];
    uint32_t unused_2;
    uint32_t lkey;
    uint32_t rkey;
};

struct ibv_comp_channel {
    void *unused_1;
    int fd;
    int unused_2;
};

struct ibv_cq {
    void *unused_1[2];
    void *cq_context;
    char unused_tail;
};

struct ibv_qp {
    void *unused_1;
    void *qp_context;
    void *unused_2[4];
    uint32_t unused_3;
    uint32_t qp_num;
    char unused_tail;
};

struct ibv_qp_cap {
    uint32_t max_send_wr;
    uint32_t max_recv_wr;
    uint32_t max_send_sge;
    uint32_t max_recv_sge;
    uint32_t max_inline_data;
};

struct ibv_qp_init_attr {
    void *qp_context;
    struct ibv_cq *send_cq;
    struct ibv_cq *recv_cq;
    void *unused_1;
    struct ibv_qp_cap cap;
    int qp_type;
    int unused_2;
};

union ibv_gid {
    uint8_t raw[16];
    uint64_t unused_1;
};

struct ibv_global_route {
    union ibv_gid dgid;
    uint32_t unused_1;
    uint8_t sgid_index;
    uint8_t hop_limit;
    uint8_t traffic_class;
};

struct ibv_ah_attr {
    struct ibv_global_route grh;
    uint16_t dlid;
    uint8_t sl;
    uint8_t unused_1[2];
    uint8_t is_global;
    uint8_t port_num;
};

struct ibv_qp_attr {
    int qp_state;
    int unused_1;
    int path_mtu;
    uint32_t unused_2[2];
    uint32_t rq_psn;
    uint32_t sq_psn;
    uint32_t dest_qp_num;
    unsigned qp_access_flags;
    struct ibv_qp_cap unused_3;
    struct ibv_ah_attr ah_attr;
    struct ibv_ah_attr unused_4;
    uint16_t pkey_index;
    uint8_t unused_5[4];
    uint8_t max_rd_atomic;
    uint8_t max_dest_rd_atomic;
    uint8_t min_rnr_timer;
    uint8_t port_num;
    uint8_t timeout;
    uint8_t retry_cnt;
    uint8_t rnr_retry;
    uint8_t unused_6[2];
    uint32_t unused_7;
};

struct ibv_sge {
    uint64_t addr;
    uint32_t length;
    uint32_t lkey;
};

struct ibv_send_wr {
    uint64_t wr_id;
    struct ibv_send_wr *next;
    struct ibv_sge *sg_list;
    int num_sge;
    int opcode;
    unsigned send_flags;
    uint32_t imm_data;
    union {
        struct {
            uint64_t remote_addr;
            uint32_t rkey;
        } rdma;
        uint64_t unused_1[4];
    } wr;
    uint64_t unused_2[7];
};

struct ibv_recv_wr {
    uint64_t wr_id;
    struct ibv_recv_wr *next;
    struct ibv_sge *sg_list;
    int num_sge;
};

struct ibv_wc {
    uint64_t wr_id;
    int status;
    int opcode;
    uint32_t vendor_err;
    uint32_t unused_1;
    uint32_t imm_data;
    uint32_t unused_2[5];
};

struct ibv_async_event {
    union {
        struct ibv_cq *cq;
        struct ibv_qp *qp;
        int port_num;
    } element;
    int event_type;
};

struct ibv_context_ops {
    void *unused_1[11];
    int (*poll_cq)(struct ibv_cq *cq, int count, struct ibv_wc *completions);
    int (*req_notify_cq)(struct ibv_cq *cq, int solicited_only);
    void *unused_2[12];
    int (*post_send)(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused);
    int (*post_recv)(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **refused);
    void *unused_3[5];
};

struct ibv_context {
    void *unused_1;
    struct ibv_context_ops ops;
    int cmd_fd;
    int async_fd;
    int num_comp_vectors;
    char unused_tail;
};
