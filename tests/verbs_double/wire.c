/* Work requests, and the wire between queue pairs. */
#include "queues.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define RETRIES_MS 30 /* unless the knob says otherwise */

struct packet {
    int opcode, mtu, read_depth;
    uint32_t psn, length, rkey, immediate;
    uint64_t address;
    union ibv_gid from, to;
    uint16_t to_lid, pkey;
    bool global;
};

static bool transmit(int fd, const void *data, size_t length)
{
    for (ssize_t count = 0; length; length -= count, data = (const char *)data + count)
        if ((count = send(fd, data, length, MSG_NOSIGNAL)) < 0)
            return false;
    return true;
}

static bool take(int fd, void *data, size_t length)
{
    for (ssize_t count = 0; length; length -= count, data = (char *)data + count)
        if ((count = recv(fd, data, length, 0)) <= 0)
            return false;
    return true;
}

/* Under the lock. A read pushes the writes before it into memory, and so does a completion, but
 * only those that take its own way through PCIe. */
static void place_late_writes(struct qp *qp, bool to_gpu)
{
    for (struct late_write **link = &qp->late_writes, *write; (write = *link);) {
        if (is_on_gpu(write->rkey) != to_gpu) {
            link = &write->next;
            continue;
        }
        char *memory = resolve(qp->verbs.pd, write->rkey, write->address, write->length,
                               IBV_ACCESS_REMOTE_WRITE);
        if (memory)
            memcpy(memory, write->bytes, write->length);
        *link = write->next;
        free(write);
    }
}

static bool place_later(struct qp *qp, const struct packet *packet, const char *bytes)
{
    struct late_write *write = malloc(sizeof *write + packet->length), **end = &qp->late_writes;
    if (!write)
        return false;
    *write = (struct late_write){NULL, packet->address, packet->rkey, packet->length};
    memcpy(write->bytes, bytes, packet->length);
    while (*end)
        end = &(*end)->next;
    *end = write;
    return true;
}

void stop(struct qp *qp)
{
    place_late_writes(qp, false);
    place_late_writes(qp, true);
    qp->verbs.state = IBV_QPS_ERR;
    for (; qp->receives; qp->receives--)
        complete(qp, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR});
    shutdown(qp->listener, SHUT_RDWR);
    shutdown(qp->outgoing, SHUT_RDWR);
    shutdown(qp->incoming, SHUT_RDWR);
    pthread_cond_broadcast(&qp->verbs.cond);
}

/* Under the lock: copies between a request's entries and a packet's bytes. */
static int copy_local(struct qp *qp, const struct request *request, char *bytes, bool scatter)
{
    if (request->wr.send_flags & IBV_SEND_INLINE) {
        memcpy(bytes, request->inlined, request->length);
        return IBV_WC_SUCCESS;
    }
    for (int i = 0; i < request->wr.num_sge; bytes += request->entries[i++].length) {
        const struct ibv_sge *entry = &request->entries[i];
        char *memory = resolve(qp->verbs.pd, entry->lkey, entry->addr, entry->length,
                               scatter ? IBV_ACCESS_LOCAL_WRITE : 0);
        if (!memory)
            return IBV_WC_LOC_PROT_ERR;
        memcpy(scatter ? memory : bytes, scatter ? bytes : memory, entry->length);
    }
    return IBV_WC_SUCCESS;
}

static int exchange(struct qp *qp, const struct request *request, char *bytes)
{
    const struct ibv_qp_attr *attributes = &qp->attributes;
    const struct ibv_send_wr *wr = &request->wr;
    struct packet packet = {wr->opcode,
                            attributes->path_mtu,
                            attributes->max_rd_atomic,
                            attributes->sq_psn,
                            request->length,
                            wr->wr.rdma.rkey,
                            wr->imm_data,
                            wr->wr.rdma.remote_addr,
                            qp->gid,
                            attributes->ah_attr.grh.dgid,
                            attributes->ah_attr.dlid,
                            qp->pkey,
                            attributes->ah_attr.is_global};
    bool reads = wr->opcode == IBV_WR_RDMA_READ;
    int status = IBV_WC_RETRY_EXC_ERR;
    long wire_us = qp->gigabits ? packet.length / (125 * qp->gigabits) : 0;
    if (wire_us)
        usleep(wire_us);
    if (knob(qp->verbs.context, "cut", 0) || is_void(qp->verbs.context) ||
        !transmit(qp->outgoing, &packet, sizeof packet) ||
        (!reads && !transmit(qp->outgoing, bytes, packet.length)) ||
        !take(qp->outgoing, &status, sizeof status) ||
        (reads && !status && !take(qp->outgoing, bytes, packet.length)))
        status = IBV_WC_RETRY_EXC_ERR;
    return status;
}

/* Both under the lock, which they give up meanwhile. */
static void pause_unless_stopped(struct qp *qp, long microseconds)
{
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += (end.tv_nsec += microseconds * 1000) / 1000000000;
    end.tv_nsec %= 1000000000;
    while (qp->verbs.state != IBV_QPS_ERR && !pthread_cond_timedwait(&qp->verbs.cond, &lock, &end))
        continue;
}

static int perform(struct qp *qp, const struct request *request)
{
    bool reads = request->wr.opcode == IBV_WR_RDMA_READ;
    if (request->length > qp->max_message || (reads && request->wr.num_sge > qp->max_scatter))
        return IBV_WC_LOC_LEN_ERR;
    int status = (int)knob(qp->verbs.context, "status", 0);
    char *bytes = malloc(request->length + 1);
    if (!bytes)
        return IBV_WC_GENERAL_ERR;
    if (!status && !reads)
        status = copy_local(qp, request, bytes, false);
    if (!status) {
        pthread_mutex_unlock(&lock);
        status = exchange(qp, request, bytes);
        pthread_mutex_lock(&lock);
    }
    if (status == IBV_WC_RETRY_EXC_ERR)
        pause_unless_stopped(qp, 1000 * knob(qp->verbs.context, "retries_ms", RETRIES_MS));
    if (qp->verbs.state == IBV_QPS_ERR)
        status = IBV_WC_WR_FLUSH_ERR;
    if (!status && reads)
        status = copy_local(qp, request, bytes, true);
    free(bytes);
    return status;
}

void *run_requester(void *argument)
{
    struct qp *qp = argument;
    pthread_mutex_lock(&lock);
    while (!qp->destroyed) {
        if (qp->finished == qp->queued) {
            pthread_cond_wait(&qp->verbs.cond, &lock);
            continue;
        }
        const struct request *request = &qp->queue[qp->finished++ % qp->cap.max_send_wr];
        int status = qp->verbs.state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : perform(qp, request);
        if (status || (request->wr.send_flags & IBV_SEND_SIGNALED && !qp->null))
            complete(qp, (struct ibv_wc){request->wr.wr_id, status, .src_qp = request->serial});
        if (status && qp->verbs.state != IBV_QPS_ERR)
            stop(qp);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static bool arrives(const struct qp *qp, const struct packet *packet)
{
    const struct ibv_context *context = qp->verbs.context;
    long most = knob(context, "switch_mtu", 4096);
    /* One partition, of which at least one end is a full member. */
    bool may_talk = !((packet->pkey ^ qp->pkey) & 0x7fff) && (packet->pkey | qp->pkey) & 0x8000;
    return may_talk && !is_void(context) && packet->psn == qp->attributes.rq_psn &&
           packet->to_lid == qp->lid &&
           (packet->global ? !memcmp(&packet->to, &qp->gid, sizeof qp->gid) : qp->lid) &&
           (packet->length <= most || 128 << packet->mtu <= most) && !knob(context, "cut", 0) &&
           !gid_knob(context, "deaf", &packet->from);
}

/* Under the lock. */
static int apply(struct qp *qp, const struct packet *packet, char *bytes)
{
    bool reads = packet->opcode == IBV_WR_RDMA_READ;
    bool receives = packet->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    while (receives && !qp->receives && qp->verbs.state != IBV_QPS_ERR)
        pthread_cond_wait(&qp->verbs.cond, &lock);
    if (qp->verbs.state == IBV_QPS_ERR)
        return IBV_WC_RETRY_EXC_ERR;
    if (packet->mtu != (int)qp->attributes.path_mtu ||
        packet->read_depth > qp->attributes.max_dest_rd_atomic) {
        stop(qp);
        return IBV_WC_REM_INV_REQ_ERR;
    }
    int access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    char *memory = resolve(qp->verbs.pd, packet->rkey, packet->address, packet->length, access);
    if ((packet->length && !memory) || !(qp->access & access)) /* no bytes need no key */
        return IBV_WC_REM_ACCESS_ERR;
    if (receives || (reads && packet->length))
        place_late_writes(qp, reads && is_on_gpu(packet->rkey));
    bool is_late = !reads && !receives && knob(qp->verbs.context, "acks_early", 0) &&
                   place_later(qp, packet, bytes);
    if (packet->length && !is_late)
        memcpy(reads ? bytes : memory, reads ? memory : bytes, packet->length);
    if (receives) {
        qp->receives--;
        complete(qp, (struct ibv_wc){.opcode = IBV_WC_RECV_RDMA_WITH_IMM,
                                     .imm_data = packet->immediate});
    }
    return IBV_WC_SUCCESS;
}

/* The sender gives up on a write, which waits in the network until the knob is turned off. */
static void deliver_late(struct qp *qp, const struct packet *packet, char *bytes)
{
    transmit(qp->incoming, &(int){IBV_WC_RETRY_EXC_ERR}, sizeof(int));
    note(qp->verbs.context, "held length=%u", packet->length);
    pthread_mutex_lock(&lock);
    while (qp->verbs.state != IBV_QPS_ERR && knob(qp->verbs.context, "hold", 0)) {
        pthread_mutex_unlock(&lock);
        usleep(1000);
        pthread_mutex_lock(&lock);
    }
    int status = apply(qp, packet, bytes);
    pthread_mutex_unlock(&lock);
    note(qp->verbs.context, "released landed=%d", !status);
}

static bool respond(struct qp *qp, const struct packet *packet, char *bytes)
{
    bool reads = packet->opcode == IBV_WR_RDMA_READ;
    if (!reads && !take(qp->incoming, bytes, packet->length))
        return false;
    if (packet->opcode == IBV_WR_RDMA_WRITE && packet->length &&
        knob(qp->verbs.context, "hold", 0)) {
        deliver_late(qp, packet, bytes);
        return false;
    }
    int status = IBV_WC_RETRY_EXC_ERR;
    if (arrives(qp, packet)) {
        long megabits = knob(qp->verbs.context, "megabits", 0);
        pthread_mutex_lock(&lock);
        if (megabits)
            pause_unless_stopped(qp, 8L * packet->length / megabits);
        status = apply(qp, packet, bytes);
        pthread_mutex_unlock(&lock);
    }
    return transmit(qp->incoming, &status, sizeof status) && !status &&
           (!reads || transmit(qp->incoming, bytes, packet->length));
}

void *run_responder(void *argument)
{
    struct qp *qp = argument;
    int fd = accept4(qp->listener, NULL, NULL, SOCK_CLOEXEC);
    pthread_mutex_lock(&lock);
    qp->incoming = fd;
    bool alive = qp->verbs.state != IBV_QPS_ERR;
    pthread_mutex_unlock(&lock);
    for (struct packet packet; alive && take(fd, &packet, sizeof packet);) {
        char *bytes = malloc(packet.length + 1);
        alive = bytes && respond(qp, &packet, bytes);
        free(bytes);
    }
    shutdown(fd, SHUT_RDWR);
    return NULL;
}

static void enqueue(struct qp *qp, const struct ibv_send_wr *wr, uint32_t length)
{
    struct request *request = &qp->queue[qp->queued++ % qp->cap.max_send_wr];
    request->wr = *wr;
    request->length = length;
    request->serial = qp->posted;
    char *inlined = request->inlined;
    for (int i = 0; i < wr->num_sge; i++) {
        request->entries[i] = wr->sg_list[i];
        if (wr->send_flags & IBV_SEND_INLINE)
            inlined = mempcpy(inlined, (void *)wr->sg_list[i].addr, wr->sg_list[i].length);
    }
    pthread_cond_broadcast(&qp->verbs.cond);
}

/* A write of no bytes only asks whether the far NIC answers, as a heartbeat does. */
static bool is_counted(const struct ibv_send_wr *wr)
{
    return wr->opcode == IBV_WR_RDMA_READ || (wr->opcode == IBV_WR_RDMA_WRITE && wr->num_sge);
}

static int post_one(struct qp *qp, const struct ibv_send_wr *wr)
{
    uint32_t length = 0;
    for (int i = 0; i < wr->num_sge; i++)
        length += wr->sg_list[i].length;
    bool inlined = wr->send_flags & IBV_SEND_INLINE, reads = wr->opcode == IBV_WR_RDMA_READ;
    if (qp->posted - ((struct cq *)qp->verbs.send_cq)->retired == qp->cap.max_send_wr)
        return ENOMEM;
    if (!qp->requester || wr->num_sge > (int)qp->cap.max_send_sge ||
        (inlined && (reads || length > qp->cap.max_inline_data)))
        return EINVAL;
    qp->posted++;
    bool one_sided = wr->opcode != IBV_WR_RDMA_WRITE_WITH_IMM;
    qp->ring_bytes += one_sided ? 0 : length;
    if (is_counted(wr)) {
        qp->counts.requests++;
        qp->counts.entries += wr->num_sge;
        qp->counts.inlined += inlined;
        qp->counts.signalled += !!(wr->send_flags & IBV_SEND_SIGNALED);
        qp->counts.writes += !reads;
        qp->counts.reads += reads;
        qp->counts.bytes += length;
    }
    if (!one_sided || !qp->null)
        enqueue(qp, wr, length);
    if (qp->null && wr->send_flags & IBV_SEND_SIGNALED)
        complete(qp, (struct ibv_wc){wr->wr_id, .src_qp = qp->posted});
    return 0;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **refused)
{
    struct qp *qp = (struct qp *)verbs;
    int failure = 0;
    pthread_mutex_lock(&lock);
    qp->counts.doorbells += is_counted(wr);
    while (wr && !(failure = post_one(qp, wr)))
        wr = wr->next;
    pthread_mutex_unlock(&lock);
    *refused = wr;
    return failure;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
    struct qp *qp = (struct qp *)verbs;
    pthread_mutex_lock(&lock);
    for (; wr && qp->receives < qp->cap.max_recv_wr; wr = wr->next)
        qp->receives++;
    pthread_cond_broadcast(&verbs->cond);
    pthread_mutex_unlock(&lock);
    *refused = wr;
    return wr ? ENOMEM : 0;
}

const struct ibv_context_ops data_path = {
    .poll_cq = poll_cq,
    .req_notify_cq = req_notify_cq,
    .post_send = post_send,
    .post_recv = post_recv,
};
