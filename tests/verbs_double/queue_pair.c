/* Makes, connects and destroys queue pairs, and refuses what a NIC would. */
#include "queues.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#undef ibv_query_port

static socklen_t address_of(uint32_t qp_number, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){AF_UNIX};
    return 3 + sprintf(address->sun_path + 1, "verbs-double-%u", qp_number);
}

static long power_of_two(long least)
{
    long size = 1;
    while (size < least)
        size *= 2;
    return size;
}

/* What a ConnectX pins for the three queues, by the sizes in its provider's source. */
static long queue_bytes(const struct ibv_qp_cap *cap, const struct ibv_cq *cq)
{
    long payload = MAX(16 * cap->max_send_sge, cap->max_inline_data + 4);
    long queues = power_of_two(cap->max_send_wr * roundup(192 + payload, 64)) +
                  power_of_two(cap->max_recv_wr * 16);
    return roundup(queues, 4096) + roundup(64 * power_of_two(cq->cqe + 1), 4096);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    struct ibv_context *context = pd->context;
    const struct ibv_qp_cap *cap = &wanted->cap;
    run_firmware(context);
    if (failing(context, "create_qp"))
        return NULL;
    if (cap->max_inline_data > knob(context, "max_inline", MAX_INLINE) ||
        cap->max_send_sge > knob(context, "max_sge", MAX_ENTRIES) ||
        cap->max_send_wr > knob(context, "max_qp_wr", 32768) ||
        cap->max_recv_wr > knob(context, "max_qp_wr", 32768) || wanted->qp_type != IBV_QPT_RC ||
        wanted->sq_sig_all || wanted->send_cq != wanted->recv_cq) {
        errno = EINVAL;
        return NULL;
    }
    struct qp *qp = calloc(1, sizeof *qp + cap->max_send_wr * sizeof *qp->queue);
    if (!qp)
        return NULL;
    qp->verbs = (struct ibv_qp){context, wanted->qp_context, pd, wanted->send_cq, wanted->recv_cq};
    ((struct cq *)wanted->send_cq)->in_use = true;
    qp->cap = *cap;
    qp->queue = (struct request *)(qp + 1);
    qp->null = knob(context, "null", 0);
    qp->max_message = knob(context, "max_msg_sz", 1 << 30);
    qp->max_scatter = knob(context, "max_sge_rd", MAX_ENTRIES);
    qp->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    qp->outgoing = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    qp->incoming = -1;
    struct sockaddr_un address;
    do
        getrandom(&qp->verbs.qp_num, 3, 0);
    while (bind(qp->listener, (void *)&address, address_of(qp->verbs.qp_num, &address)) &&
           errno == EADDRINUSE);
    listen(qp->listener, 1);
    qp->pinned = queue_bytes(cap, wanted->send_cq);
    note(context, "create_qp pinned=%ld", qp->pinned);
    return &qp->verbs;
}

/* A port with no LID is a RoCE port. */
static struct ibv_port_attr port_of(const struct qp *qp, uint8_t number)
{
    struct ibv_port_attr port = {0};
    ibv_query_port(qp->verbs.context, number, (struct _compat_ibv_port_attr *)&port);
    return port;
}

/* The steps and the masks of ibv_modify_qp(3), and the ranges of what each sets. */
static bool is_legal(const struct qp *qp, const struct ibv_qp_attr *to, int mask)
{
    long read_depth = knob(qp->verbs.context, "read_depth", 16);
    pthread_mutex_lock(&lock);
    enum ibv_qp_state from = qp->verbs.state;
    pthread_mutex_unlock(&lock);
    switch (to->qp_state) {
    case IBV_QPS_INIT:
        return from == IBV_QPS_RESET &&
               mask == (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) &&
               to->pkey_index < (port_of(qp, to->port_num).lid ? 128 : 1);
    case IBV_QPS_RTR:
        return from == IBV_QPS_INIT &&
               mask == (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                        IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) &&
               to->max_dest_rd_atomic <= read_depth && to->min_rnr_timer < 32 &&
               to->rq_psn < 1 << 24 && to->ah_attr.sl < 16;
    case IBV_QPS_RTS:
        return from == IBV_QPS_RTR &&
               mask == (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                        IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT) &&
               to->max_rd_atomic && to->max_rd_atomic <= read_depth && to->sq_psn < 1 << 24 &&
               to->timeout < 32 && to->retry_cnt < 8 && to->rnr_retry < 8;
    default:
        return to->qp_state == IBV_QPS_ERR && mask == IBV_QP_STATE;
    }
}

static int make_ready(struct qp *qp, const struct ibv_qp_attr *attributes)
{
    struct ibv_context *context = qp->verbs.context;
    const struct ibv_ah_attr *path = &attributes->ah_attr;
    long pause = gid_knob(context, "unreachable", &path->grh.dgid);
    if (pause) {
        while (pause-- && gid_knob(context, "unreachable", &path->grh.dgid))
            usleep(1000);
        return ETIMEDOUT;
    }
    struct ibv_port_attr port = port_of(qp, path->port_num);
    read_gid(context, path->port_num, path->grh.sgid_index, &qp->gid);
    bool needs_grh = !port.lid || port.flags & IBV_QPF_GRH_REQUIRED;
    if (attributes->path_mtu > port.active_mtu || !qp->gid.global.interface_id ||
        (needs_grh && !path->is_global))
        return EINVAL;
    qp->lid = port.lid;
    qp->gigabits = port_number(context, path->port_num, "rate", 0);
    qp->attributes = *attributes;
    struct sockaddr_un address;
    connect(qp->outgoing, (void *)&address, address_of(attributes->dest_qp_num, &address));
    note(context, "connect port=%u gid=%u lid=%u global=%u mtu=%u class=%u level=%u",
         path->port_num, path->grh.sgid_index, path->dlid, path->is_global,
         128 << attributes->path_mtu, path->grh.traffic_class, path->sl);
    return pthread_create(&qp->responder, NULL, run_responder, qp);
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attributes, int mask)
{
    struct qp *qp = (struct qp *)verbs;
    if (!is_legal(qp, attributes, mask))
        return EINVAL;
    run_firmware(verbs->context);
    if (attributes->qp_state == IBV_QPS_ERR)
        linger(verbs->context, "stop_ms", "stopping");
    int failure = attributes->qp_state == IBV_QPS_ERR ? 0 : failing(verbs->context, "modify_qp");
    if (!failure && attributes->qp_state == IBV_QPS_INIT) {
        char entry[32];
        snprintf(entry, sizeof entry, "pkeys/%u", attributes->pkey_index);
        qp->pkey = (uint16_t)port_number(verbs->context, attributes->port_num, entry, 0xffff);
        qp->access = attributes->qp_access_flags;
        note(verbs->context, "init pkey=%u", attributes->pkey_index);
    }
    if (!failure && attributes->qp_state == IBV_QPS_RTR)
        failure = make_ready(qp, attributes);
    if (!failure && attributes->qp_state == IBV_QPS_RTS) {
        note(verbs->context, "ready reads=%u timeout=%u", attributes->max_rd_atomic,
             attributes->timeout);
        failure = pthread_create(&qp->requester, NULL, run_requester, qp);
    }
    pthread_mutex_lock(&lock);
    if (attributes->qp_state == IBV_QPS_ERR)
        stop(qp);
    else if (!failure && verbs->state != IBV_QPS_ERR)
        verbs->state = attributes->qp_state;
    pthread_mutex_unlock(&lock);
    return failure;
}

int ibv_destroy_qp(struct ibv_qp *verbs)
{
    struct qp *qp = (struct qp *)verbs;
    run_firmware(verbs->context);
    pthread_mutex_lock(&lock);
    qp->destroyed = true;
    stop(qp);
    pthread_mutex_unlock(&lock);
    if (qp->requester)
        pthread_join(qp->requester, NULL);
    if (qp->responder)
        pthread_join(qp->responder, NULL);
    close(qp->listener);
    close(qp->outgoing);
    close(qp->incoming);
    note(verbs->context,
         "destroy_qp doorbells=%ld requests=%ld entries=%ld inlined=%ld signalled=%ld writes=%ld "
         "reads=%ld bytes=%ld ring_bytes=%ld pinned=%ld",
         qp->counts.doorbells, qp->counts.requests, qp->counts.entries, qp->counts.inlined,
         qp->counts.signalled, qp->counts.writes, qp->counts.reads, qp->counts.bytes,
         qp->ring_bytes, qp->pinned);
    ((struct cq *)verbs->send_cq)->in_use = false;
    free(qp);
    return 0;
}
