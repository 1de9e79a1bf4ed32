/* Completion queues and their channels. */
#include "queues.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Each serves one completion queue. */
struct channel {
    struct ibv_comp_channel verbs;
    struct cq *cq;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct channel *channel =
        failing(context, "create_comp_channel") ? NULL : malloc(sizeof *channel);
    if (!channel)
        return NULL;
    *channel = (struct channel){{context, eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)}};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    assert(!((struct channel *)channel)->cq);
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *owner,
                             struct ibv_comp_channel *channel, int vector)
{
    assert(vector >= 0 && vector < context->num_comp_vectors);
    run_firmware(context);
    struct cq *cq =
        failing(context, "create_cq") ? NULL : calloc(1, sizeof *cq + size * sizeof *cq->entries);
    if (!cq)
        return NULL;
    cq->verbs = (struct ibv_cq){context, channel, owner, .cqe = size};
    cq->entries = (struct ibv_wc *)(cq + 1);
    ((struct channel *)channel)->cq = cq;
    return &cq->verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs)
{
    struct cq *cq = (struct cq *)verbs;
    assert(!cq->in_use && !cq->events); /* the real call would fail, or wait for ever */
    run_firmware(verbs->context);
    ((struct channel *)verbs->channel)->cq = NULL;
    free(cq);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **owner)
{
    eventfd_t one;
    if (eventfd_read(channel->fd, &one))
        return -1;
    struct cq *signalled = ((struct channel *)channel)->cq;
    signalled->events++;
    *cq = &signalled->verbs;
    *owner = signalled->verbs.cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    ((struct cq *)cq)->events -= (int)count;
}

void complete(struct qp *qp, struct ibv_wc completion)
{
    struct cq *cq = (struct cq *)qp->verbs.send_cq;
    assert(cq->tail - cq->head < (unsigned)cq->verbs.cqe);
    cq->entries[cq->tail % cq->verbs.cqe] = completion;
    cq->tail++;
    if (cq->armed)
        eventfd_write(cq->verbs.channel->fd, 1);
    cq->armed = false;
}

int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions)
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

int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    pthread_mutex_lock(&lock);
    ((struct cq *)cq)->armed = true;
    pthread_mutex_unlock(&lock);
    return 0;
}
