/* Completion queues, queue pairs and the wire between them. */
#include "double.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#undef ibv_query_port

#define MAX_ENTRIES 32
#define MAX_INLINE 256
#define RETRIES_US 30000 /* how long a lost packet takes to become an error */

/* Each serves one queue pair. */
struct cq {
    struct ibv_cq verbs;
    struct ibv_wc *entries; /* a send's src_qp holds how many requests it retires in all */
    atomic_uint head, tail, retired;
    bool armed;
};

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge entries[MAX_ENTRIES];
    char inlined[MAX_INLINE];
    uint32_t length, serial;
};

struct qp {
    struct ibv_qp verbs;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    union ibv_gid gid;
    uint16_t lid;
    long max_message, max_scatter;
    bool null, destroyed;
    int listener, outgoing, incoming;
    pthread_t requester, responder;
    struct request *queue;
    uint32_t posted, queued, finished, receives;
    struct {
        long doorbells, requests, entries, inlined, signalled, writes, reads, bytes;
    } counts; /* of one-sided requests */
};

struct packet {
    int opcode, mtu, read_depth;
    uint32_t psn, length, rkey, immediate;
    uint64_t address;
    union ibv_gid from, to;
    uint16_t to_lid;
    bool global;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *channel =
        failing(context, "create_comp_channel") ? NULL : malloc(sizeof *channel);
    if (channel)
        *channel = (struct ibv_comp_channel){context, eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), 0};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *owner,
                             struct ibv_comp_channel *channel, int vector)
{
    struct cq *cq =
        failing(context, "create_cq") ? NULL : calloc(1, sizeof *cq + size * sizeof *cq->entries);
    if (!cq)
        return NULL;
    cq->verbs = (struct ibv_cq){context, channel, owner, .cqe = size};
    cq->entries = (struct ibv_wc *)(cq + 1);
    return &cq->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    free(cq);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **owner)
{
    eventfd_t one;
    return eventfd_read(channel->fd, &one);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
}

/* Under the lock. */
static void complete(struct qp *qp, struct ibv_wc completion)
{
    struct cq *cq = (struct cq *)qp->verbs.send_cq;
    if (cq->tail - cq->head == (unsigned)cq->verbs.cqe)
        abort();
    cq->entries[cq->tail % cq->verbs.cqe] = completion;
    cq->tail++;
    if (cq->armed)
        eventfd_write(cq->verbs.channel->fd, 1);
    cq->armed = false;
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions)
{
    struct cq *cq = (struct cq *)verbs;
    int count = 0;
    for (; count < most && cq->head != cq->tail; count++, cq->head++) {
        completions[count] = cq->entries[cq->head % verbs->cqe];
        if (completions[count].src_qp)
            cq->retired = completions[count].src_qp;
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    pthread_mutex_lock(&lock);
    ((struct cq *)cq)->armed = true;
    pthread_mutex_unlock(&lock);
    return 0;
}

static socklen_t address_of(uint32_t qp_number, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){AF_UNIX};
    return 3 + sprintf(address->sun_path + 1, "verbs-double-%u", qp_number);
}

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

/* Under the lock. */
static void stop(struct qp *qp)
{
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
                            attributes->ah_attr.is_global};
    bool reads = wr->opcode == IBV_WR_RDMA_READ;
    int status = IBV_WC_RETRY_EXC_ERR;
    if (knob(qp->verbs.context, "cut", 0) || !transmit(qp->outgoing, &packet, sizeof packet) ||
        (!reads && !transmit(qp->outgoing, bytes, packet.length)) ||
        !take(qp->outgoing, &status, sizeof status) ||
        (reads && !status && !take(qp->outgoing, bytes, packet.length)))
        status = IBV_WC_RETRY_EXC_ERR;
    return status;
}

/* Under the lock, which it gives up meanwhile. */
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
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += (end.tv_nsec += RETRIES_US * 1000L) / 1000000000;
    end.tv_nsec %= 1000000000;
    while (status == IBV_WC_RETRY_EXC_ERR && qp->verbs.state != IBV_QPS_ERR &&
           !pthread_cond_timedwait(&qp->verbs.cond, &lock, &end))
        continue;
    if (qp->verbs.state == IBV_QPS_ERR)
        status = IBV_WC_WR_FLUSH_ERR;
    if (!status && reads)
        status = copy_local(qp, request, bytes, true);
    free(bytes);
    return status;
}

static void *run_requester(void *argument)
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
    return packet->psn == qp->attributes.rq_psn && packet->to_lid == qp->lid &&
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
    char *memory = resolve(qp->verbs.pd, packet->rkey, packet->address, packet->length,
                           reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
    if (!memory)
        return IBV_WC_REM_ACCESS_ERR;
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
    if (packet->opcode == IBV_WR_RDMA_WRITE && knob(qp->verbs.context, "hold", 0)) {
        deliver_late(qp, packet, bytes);
        return false;
    }
    int status = IBV_WC_RETRY_EXC_ERR;
    if (arrives(qp, packet)) {
        pthread_mutex_lock(&lock);
        status = apply(qp, packet, bytes);
        pthread_mutex_unlock(&lock);
    }
    return transmit(qp->incoming, &status, sizeof status) && !status &&
           (!reads || transmit(qp->incoming, bytes, packet->length));
}

static void *run_responder(void *argument)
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

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    struct ibv_context *context = pd->context;
    const struct ibv_qp_cap *cap = &wanted->cap;
    if (failing(context, "create_qp"))
        return NULL;
    if (cap->max_inline_data > knob(context, "max_inline", MAX_INLINE) ||
        cap->max_send_sge > knob(context, "max_sge", MAX_ENTRIES) ||
        cap->max_send_wr > knob(context, "max_qp_wr", 32768) ||
        wanted->send_cq != wanted->recv_cq) {
        errno = EINVAL;
        return NULL;
    }
    struct qp *qp = calloc(1, sizeof *qp + cap->max_send_wr * sizeof *qp->queue);
    if (!qp)
        return NULL;
    qp->verbs = (struct ibv_qp){context, wanted->qp_context, pd, wanted->send_cq, wanted->recv_cq};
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
    note(context, "create_qp");
    return &qp->verbs;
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
    struct ibv_port_attr port = {0};
    ibv_query_port(context, path->port_num, (struct _compat_ibv_port_attr *)&port);
    read_gid(context, path->port_num, path->grh.sgid_index, &qp->gid);
    if (attributes->path_mtu > port.active_mtu || !qp->gid.global.interface_id)
        return EINVAL;
    qp->lid = port.lid;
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
    int failure = attributes->qp_state == IBV_QPS_ERR ? 0 : failing(verbs->context, "modify_qp");
    if (!failure && attributes->qp_state == IBV_QPS_INIT)
        note(verbs->context, "init pkey=%u", attributes->pkey_index);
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
         "reads=%ld bytes=%ld",
         qp->counts.doorbells, qp->counts.requests, qp->counts.entries, qp->counts.inlined,
         qp->counts.signalled, qp->counts.writes, qp->counts.reads, qp->counts.bytes);
    free(qp);
    return 0;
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
    if (one_sided) {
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
    qp->counts.doorbells += wr->opcode != IBV_WR_RDMA_WRITE_WITH_IMM;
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
