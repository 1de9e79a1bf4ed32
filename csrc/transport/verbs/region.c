/* Registers memory with the NICs, each by the best method that works. */
#include "transport/verbs/verbs.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ /* since Linux 5.14 */
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

#define PARALLEL_FROM (4 * MIB) /* less is pinned sooner than threads start */

#define ALL_ADAPTERS SIZE_MAX

/* The first four are the choices of the setting rdma_gpu_route. */
enum method {
    METHOD_AUTO,
    METHOD_DMABUF,
    METHOD_PEERMEM,
    METHOD_STAGED,
    METHOD_HOST,
    METHOD_UNUSED
};

struct registration {
    struct verbs *verbs;
    const struct memory *memory;
    struct attachment *attachment;
    enum method wanted;
    int dmabuf;          /* -1 if there is none */
    struct error export; /* why not */
    size_t nics;         /* that may serve this memory */
    size_t only;         /* the one adapter to register on, or ALL_ADAPTERS */
    struct job {
        struct registration *registration;
        size_t adapter;
        enum distance distance;
        enum method method;
        struct error error; /* why it is staged */
        pthread_t thread;
        bool threaded;
    } jobs[];
};

static void explain_host_refusal(struct job *job, int number)
{
    const struct registration *registration = job->registration;
    size_t length = registration->memory->length, each = howmany(length, KIB);
    char need[128];
    snprintf(need, sizeof need, "%zu KiB more are needed (%zu KiB on each of %zu NICs)",
             each * registration->nics, each, registration->nics);
    if (memlock_blame(number, need, &job->error))
        return;
    errno = number;
    error_set(&job->error, PYXFER_DEVICE_ERROR, "%s cannot register %zu bytes (%m)%s",
              registration->verbs->adapters[job->adapter].nic->name, length,
              number == EFAULT ? ": a NIC cannot pin a file's pages for writing, and read-only "
                                 "pages must be registered as read-only"
                               : "");
}

static struct chunk *chunks_on(struct attachment *attachment, size_t adapter)
{
    return attachment->chunks + adapter * (attachment->chunk_count + 1);
}

static void release_chunks(const struct verbs *verbs, struct attachment *attachment, size_t adapter)
{
    struct chunk *chunks = chunks_on(attachment, adapter);
    for (size_t i = 0; i <= attachment->chunk_count; i++) {
        if (chunks[i].mr)
            verbs->ibv.dereg_mr(chunks[i].mr);
        chunks[i].mr = NULL;
    }
}

static int access_flags(const struct verbs *verbs, uint32_t access)
{
    bool relaxed =
        verbs->transport.context.settings->rdma_relaxed_ordering && verbs->ibv.reg_mr_iova2;
    return (access & PYXFER_READ_ONLY ? 0 : IBV_ACCESS_LOCAL_WRITE) |
           (access & PYXFER_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
           (access & PYXFER_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0) |
           (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

static struct ibv_mr *register_range(const struct job *job, char *start, size_t length, int access,
                                     int dmabuf, uint64_t offset)
{
    const struct verbs *verbs = job->registration->verbs;
    struct ibv_pd *pd = verbs->adapters[job->adapter].pd;
    if (dmabuf >= 0)
        return verbs->ibv.reg_dmabuf_mr(pd, offset, length, (uintptr_t)start, dmabuf, access);
    if (access & IBV_ACCESS_RELAXED_ORDERING)
        return verbs->ibv.reg_mr_iova2(pd, start, length, (uintptr_t)start, (unsigned)access);
    return verbs->ibv.reg_mr(pd, start, length, access);
}

/* Registers every chunk or none, from a dma-buf unless that is -1. Returns 0 or an errno. */
static int register_chunks(const struct job *job, int dmabuf)
{
    const struct registration *registration = job->registration;
    const struct memory *memory = registration->memory;
    struct attachment *attachment = registration->attachment;
    struct chunk *chunks = chunks_on(attachment, job->adapter);
    int access = access_flags(registration->verbs, memory->access);
    uint64_t size = UINT64_C(1) << attachment->shift;
    uint64_t into_page = (uintptr_t)memory->address % (uintptr_t)getpagesize();
    for (size_t i = 0; i < attachment->chunk_count + !!attachment->readable_word; i++) {
        if (i < attachment->chunk_count)
            chunks[i].mr = register_range(job, memory->address + i * size,
                                          MIN(size, memory->length - i * size), access, dmabuf,
                                          into_page + i * size);
        else
            chunks[i].mr =
                register_range(job, attachment->readable_word, 1, IBV_ACCESS_REMOTE_READ, -1, 0);
        if (!chunks[i].mr) {
            int failure = errno ? errno : EINVAL;
            release_chunks(registration->verbs, attachment, job->adapter);
            return failure;
        }
        chunks[i].rkey = chunks[i].mr->rkey;
        chunks[i].lkey = chunks[i].mr->lkey;
    }
    return 0;
}

/* Every NIC pins every page, but each job can fault in a share of them first. */
static void fault_in_share(const struct job *job)
{
    const struct memory *memory = job->registration->memory;
    uintptr_t page = (uintptr_t)getpagesize();
    size_t share = memory->length / job->registration->verbs->adapter_count;
    char *start = memory->address + job->adapter * share;
    madvise(start - (uintptr_t)start % page, share,
            memory->access & PYXFER_READ_ONLY ? MADV_POPULATE_READ : MADV_POPULATE_WRITE);
}

static void register_host(struct job *job)
{
    const struct registration *registration = job->registration;
    if (registration->nics > 1 && registration->memory->length >= PARALLEL_FROM)
        fault_in_share(job);
    int failure = register_chunks(job, -1);
    if (failure)
        explain_host_refusal(job, failure);
    else
        job->method = METHOD_HOST;
}

/* Each method that fails adds its reason and its remedy to the job's error. */
static void try_gpu_method(struct job *job, enum method method)
{
    const struct registration *registration = job->registration;
    struct verbs *verbs = registration->verbs;
    struct adapter *adapter = &verbs->adapters[job->adapter];
    if (job->method != METHOD_STAGED || (registration->wanted && registration->wanted != method))
        return;
    struct error why;
    bool by_dmabuf = method == METHOD_DMABUF;
    enum verdict verdict = trial_recall(verbs, adapter, &registration->memory->place, by_dmabuf);
    int failure = 0;
    if (by_dmabuf && adapter->nic->dmabuf != DMABUF_YES) {
        error_set(&why, PYXFER_DEVICE_ERROR,
                  "the NIC takes no dma-buf (that needs Linux 5.12, rdma-core 34 and its driver's "
                  "support)");
    } else if (by_dmabuf && registration->dmabuf < 0) {
        why = registration->export;
    } else if (verdict != VERDICT_FAILS &&
               (failure = register_chunks(job, by_dmabuf ? registration->dmabuf : -1))) {
        errno = failure;
        if (by_dmabuf)
            error_set(&why, PYXFER_DEVICE_ERROR, "the NIC refuses the dma-buf (%m)");
        else if (verbs->topology.peer_memory)
            error_set(&why, PYXFER_DEVICE_ERROR, "%s refuses the memory (%m)",
                      verbs->topology.peer_memory);
        else
            error_set(&why, PYXFER_DEVICE_ERROR,
                      "no peer-memory module is loaded (%m): run `modprobe nvidia-peermem`");
    } else if ((verdict ? verdict
                        : trial_run(verbs, adapter, registration->memory,
                                    chunks_on(registration->attachment, job->adapter)->mr->lkey,
                                    by_dmabuf)) == VERDICT_FAILS) {
        release_chunks(verbs, registration->attachment, job->adapter);
        error_set(&why, PYXFER_DEVICE_ERROR,
                  "the NIC cannot reach the GPU by %s: check the IOMMU and PCIe ACS",
                  by_dmabuf ? "dma-buf" : "peer memory");
    } else {
        job->method = method;
        return;
    }
    job->error.status = PYXFER_DEVICE_ERROR;
    text_append(job->error.message, sizeof job->error.message, "; ", why.message);
}

static void *run_job(void *argument)
{
    struct job *job = argument;
    const struct adapter *adapter = &job->registration->verbs->adapters[job->adapter];
    if (adapter->has_failed && job->registration->only == ALL_ADAPTERS) {
        error_set(&job->error, PYXFER_DEVICE_ERROR, "%s has failed", adapter->nic->name);
    } else if (job->registration->memory->place.kind == PYXFER_HOST_MEMORY) {
        register_host(job);
    } else if (job->registration->wanted == METHOD_STAGED) {
        error_set(&job->error, PYXFER_OK, "the setting `rdma_gpu_route` asks for it");
    } else {
        try_gpu_method(job, METHOD_DMABUF);
        try_gpu_method(job, METHOD_PEERMEM);
    }
    return NULL;
}

static void run_jobs(struct registration *registration)
{
    struct verbs *verbs = registration->verbs;
    const struct memory *memory = registration->memory;
    struct job *jobs = registration->jobs, *end = jobs + verbs->adapter_count;
    for (size_t i = 0; i < verbs->adapter_count; i++) {
        enum distance distance = adapter_distance(verbs, &verbs->adapters[i], &memory->place);
        bool serves = distance != DISTANCE_NEVER &&
                      (registration->only == ALL_ADAPTERS || registration->only == i);
        jobs[i] = (struct job){registration, i, distance,
                               .method = serves ? METHOD_STAGED : METHOD_UNUSED};
        registration->nics += serves;
    }
    struct error ignored; /* a job that gets no thread runs on this one */
    for (struct job *job = jobs + 1; job < end && memory->length >= PARALLEL_FROM; job++)
        job->threaded = job->method != METHOD_UNUSED &&
                        !thread_start(&job->thread, "pyxfer-register", run_job, job, &ignored);
    for (struct job *job = jobs; job < end; job++)
        if (job->threaded)
            pthread_join(job->thread, NULL);
        else if (job->method != METHOD_UNUSED)
            run_job(job);
}

static void register_memory(struct registration *registration)
{
    const struct memory *memory = registration->memory;
    if (memory->place.kind != PYXFER_HOST_MEMORY && registration->wanted <= METHOD_DMABUF &&
        device_export_dmabuf(&memory->place, memory->address, memory->length, &registration->dmabuf,
                             &registration->export))
        registration->dmabuf = -1;
    run_jobs(registration);
    if (registration->dmabuf >= 0)
        close(registration->dmabuf);
}

/* The nearest job that ended with staging, or NULL. Host memory that hits the locked-memory limit
 * is staged on all NICs: what it held is then left for the rails' buffers. */
static const struct job *conclude(struct registration *registration)
{
    struct verbs *verbs = registration->verbs;
    struct job *jobs = registration->jobs, *end = jobs + verbs->adapter_count, *staged = NULL;
    bool at_limit = false;
    for (struct job *job = jobs; job < end; job++)
        if (job->method == METHOD_STAGED && !at_limit) {
            at_limit = job->error.status == PYXFER_LIMIT;
            staged = !staged || at_limit || job->distance < staged->distance ? job : staged;
        }
    for (struct job *job = jobs; job < end; job++) {
        if (at_limit && job->method == METHOD_HOST) {
            release_chunks(verbs, registration->attachment, job->adapter);
            job->method = METHOD_STAGED;
        }
        if (job->method != METHOD_UNUSED && job->method != METHOD_STAGED)
            registration->attachment->adapters |= UINT64_C(1) << job->adapter;
    }
    return staged;
}

/* A NIC that is only a fallback for this memory, behind one that has taken it. */
static bool is_spare(const struct registration *registration, const struct job *job)
{
    for (size_t i = 0; i < registration->verbs->adapter_count; i++)
        if (registration->attachment->adapters >> i & 1 &&
            registration->jobs[i].distance < job->distance)
            return true;
    return false;
}

/* Such as "dmabuf on mlx5_0, mlx5_1; staged on mlx5_2: the reason". */
static char *describe_methods(const struct registration *registration, const struct job *staged)
{
    static const char *const names[] = {"", "dmabuf", "peermem", "staged", "direct"};
    const struct verbs *verbs = registration->verbs;
    char text[2048] = "";
    static const enum method best_first[] = {METHOD_HOST, METHOD_DMABUF, METHOD_PEERMEM,
                                             METHOD_STAGED};
    for (size_t rank = 0; rank < LENGTH(best_first); rank++) {
        enum method method = best_first[rank];
        char nics[400] = "";
        size_t count = 0;
        for (size_t i = 0; i < verbs->adapter_count; i++)
            if (registration->jobs[i].method == method) {
                text_append(nics, sizeof nics, ", ", verbs->adapters[i].nic->name);
                count++;
            }
        if (count)
            text_append(text, sizeof text, "; ", names[method]);
        if (count && count < verbs->adapter_count)
            text_append(text, sizeof text, " on ", nics);
    }
    if (staged)
        text_append(text, sizeof text, ": ", staged->error.message);
    const char *remedy = staged && staged->error.status && registration->memory->place.kind
                             ? device_allocator_remedy(registration->memory->address)
                             : NULL;
    if (remedy)
        text_append(text, sizeof text, "; ", remedy);
    return strdup(*text ? text : "none: the setting `nic_matrix` gives this memory no usable NIC");
}

/* Staging is the last resort, unless the settings rule it out. */
static pyxfer_status accept_staging(const struct registration *registration, const struct job *job,
                                    struct error *error)
{
    struct verbs *verbs = registration->verbs;
    const char *transports = verbs->transport.context.settings->transports;
    bool on_gpu = registration->memory->place.kind != PYXFER_HOST_MEMORY;
    if (on_gpu && registration->wanted)
        return error_set(
            error, PYXFER_DEVICE_ERROR,
            "the setting `rdma_gpu_route` names a route that fails on %s, where `auto` "
            "would find another: %s",
            verbs->adapters[job->adapter].nic->name, job->error.message);
    if (!on_gpu && !registration->attachment->adapters && text_position(transports, "rdma") >= 0 &&
        text_position(transports, "tcp") < 0)
        return error_set(error, job->error.status, "%s", job->error.message);
    if (!atomic_exchange(&verbs->warned[on_gpu], true))
        log_write(verbs->transport.context.log, LOG_WARNING,
                  "RDMA copies %s memory through buffers, which is slower; its route is %s",
                  on_gpu ? "GPU" : "host", registration->attachment->description);
    return PYXFER_OK;
}

/* For free(); NULL if there is no memory. */
static struct registration *registration_new(struct verbs *verbs, struct attachment *attachment,
                                             size_t only)
{
    struct registration *registration =
        malloc(sizeof *registration + verbs->adapter_count * sizeof(struct job));
    if (registration)
        *registration = (struct registration){
            verbs,        attachment->memory,
            attachment,   .dmabuf = -1,
            .only = only, .wanted = verbs->transport.context.settings->rdma_gpu_route};
    return registration;
}

static pyxfer_status register_everywhere(struct registration *registration, bool is_own,
                                         struct error *error)
{
    register_memory(registration);
    const struct job *staged = conclude(registration);
    registration->attachment->description = describe_methods(registration, staged);
    if (!registration->attachment->description)
        return error_no_memory(error);
    if (is_own || !staged || !staged->error.status || is_spare(registration, staged))
        return PYXFER_OK;
    return accept_staging(registration, staged, error);
}

static void detach(struct verbs *verbs, struct memory *memory)
{
    struct attachment *attachment = memory->attachments[verbs->transport.context.slot];
    if (!attachment)
        return;
    pthread_mutex_lock(&verbs->lock);
    list_remove(&attachment->node);
    pthread_mutex_unlock(&verbs->lock);
    for (size_t i = 0; i < verbs->adapter_count; i++)
        release_chunks(verbs, attachment, i);
    free(attachment->description);
    free(attachment);
    memory->attachments[verbs->transport.context.slot] = NULL;
}

static pyxfer_status attach(struct verbs *verbs, struct memory *memory, bool is_own,
                            struct error *error)
{
    size_t nics = verbs->adapter_count;
    unsigned shift = UNSPLIT;
    for (size_t i = 0; i < nics; i++) {
        uint64_t most = verbs->adapters[i].limits.max_mr_size;
        while (most && most < memory->length && UINT64_C(1) << shift > most)
            shift--;
    }
    size_t chunks = count_chunks(memory->length, shift);
    if (chunks > MAX_KEYS || chunks * nics > MAX_KEYS)
        return error_set(error, PYXFER_LIMIT,
                         "the NICs would need more than %d registrations for this region: register "
                         "it in parts",
                         MAX_KEYS);
    struct attachment *attachment =
        calloc(1, sizeof *attachment + nics * (chunks + 1) * sizeof *attachment->chunks);
    if (!attachment)
        return error_no_memory(error);
    list_init(&attachment->node);
    attachment->memory = memory;
    attachment->shift = shift;
    attachment->chunk_count = chunks;
    attachment->needs_flush =
        memory->place.kind != PYXFER_HOST_MEMORY && device_needs_flush(&memory->place);
    if (memory->access & PYXFER_REMOTE_WRITE && !(memory->access & PYXFER_REMOTE_READ))
        attachment->readable_word = &verbs->words->readable;
    memory->attachments[verbs->transport.context.slot] = attachment;
    struct registration *registration = registration_new(verbs, attachment, ALL_ADAPTERS);
    pyxfer_status status =
        registration ? register_everywhere(registration, is_own, error) : error_no_memory(error);
    free(registration);
    if (status) {
        detach(verbs, memory);
        return status;
    }
    pthread_mutex_lock(&verbs->lock);
    list_append(&verbs->attachments, &attachment->node);
    pthread_mutex_unlock(&verbs->lock);
    return PYXFER_OK;
}

pyxfer_status region_attach(struct transport *transport, struct memory *memory, struct error *error)
{
    struct verbs *verbs = verbs_of(transport);
    pthread_rwlock_rdlock(&verbs->registering);
    pyxfer_status status = attach(verbs, memory, false, error);
    pthread_rwlock_unlock(&verbs->registering);
    const struct attachment *attachment = memory->attachments[transport->context.slot];
    if (!status && attachment->adapters && memory->place.kind != PYXFER_HOST_MEMORY &&
        (status = device_pin(transport->context.devices, memory, error)))
        region_detach(transport, memory, error);
    return status;
}

pyxfer_status region_attach_own(struct verbs *verbs, struct memory *memory, struct error *error)
{
    pthread_rwlock_rdlock(&verbs->registering);
    pyxfer_status status = attach(verbs, memory, true, error);
    pthread_rwlock_unlock(&verbs->registering);
    return status;
}

bool region_is_to_be_staged(const struct verbs *verbs)
{
    return verbs->transport.context.settings->rdma_gpu_route == METHOD_STAGED;
}

pyxfer_status region_detach(struct transport *transport, struct memory *memory, struct error *error)
{
    (void)error;
    struct verbs *verbs = verbs_of(transport);
    pthread_rwlock_rdlock(&verbs->registering);
    detach(verbs, memory);
    pthread_rwlock_unlock(&verbs->registering);
    return PYXFER_OK;
}

void region_release_pages(struct transport *transport, struct memory *memory)
{
    struct verbs *verbs = verbs_of(transport);
    struct attachment *attachment = memory->attachments[transport->context.slot];
    pthread_rwlock_rdlock(&verbs->registering);
    pthread_mutex_lock(&verbs->lock);
    list_remove(&attachment->node);
    pthread_mutex_unlock(&verbs->lock);
    for (size_t i = 0; i < verbs->adapter_count; i++)
        release_chunks(verbs, attachment, i);
    pthread_rwlock_unlock(&verbs->registering);
}

void regions_release(struct verbs *verbs, size_t adapter)
{
    LIST_EACH (attachment, &verbs->attachments, struct attachment, node)
        release_chunks(verbs, attachment, adapter);
}

void regions_register_again(struct verbs *verbs, size_t adapter)
{
    LIST_EACH (attachment, &verbs->attachments, struct attachment, node) {
        struct registration *registration = registration_new(verbs, attachment, adapter);
        if (registration) {
            register_memory(registration);
            conclude(registration);
        }
        free(registration);
        if (!chunks_on(attachment, adapter)->mr)
            attachment->adapters &= ~(UINT64_C(1) << adapter);
    }
}

const char *region_explain(struct transport *transport, const struct memory *memory)
{
    const struct attachment *attachment = memory->attachments[transport->context.slot];
    if (memory->is_remapped)
        return "staged: the application has put other pages under it; register it again";
    return attachment ? attachment->description : NULL;
}
