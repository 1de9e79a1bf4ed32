/* Registers memory with the NICs, each by the best route that works. */
#include "transport/verbs/rail.h"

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

/* The first four are the choices of the setting rdma_gpu_route. */
enum route { ROUTE_AUTO, ROUTE_DMABUF, ROUTE_PEERMEM, ROUTE_STAGED, ROUTE_HOST, ROUTE_UNUSED };

struct registration {
    struct verbs *verbs;
    const struct memory *memory;
    struct attachment *attachment;
    enum route wanted;
    int dmabuf;          /* -1 if there is none */
    struct error export; /* why not */
    size_t nics;         /* that may serve this memory */
    struct job {
        struct registration *registration;
        size_t adapter;
        enum route route;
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

static void release_mrs(const struct library *ibv, struct ibv_mr **mrs, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (mrs[i])
            ibv->dereg_mr(mrs[i]);
        mrs[i] = NULL;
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

static struct ibv_mr **job_mrs(const struct registration *registration, const struct job *job)
{
    struct attachment *attachment = registration->attachment;
    return attachment->mrs + job->adapter * attachment->chunk_count;
}

/* Registers every chunk or none, from a dma-buf unless that is -1. Returns 0 or an errno. */
static int register_chunks(const struct job *job, int dmabuf)
{
    const struct registration *registration = job->registration;
    const struct library *ibv = &registration->verbs->ibv;
    const struct memory *memory = registration->memory;
    struct ibv_pd *pd = registration->verbs->adapters[job->adapter].pd;
    struct ibv_mr **mrs = job_mrs(registration, job);
    int access = access_flags(registration->verbs, memory->access);
    uint64_t chunk = UINT64_C(1) << registration->attachment->shift;
    uint64_t into_page = (uintptr_t)memory->address % (uintptr_t)getpagesize();
    for (size_t i = 0; i < registration->attachment->chunk_count; i++) {
        char *start = memory->address + i * chunk;
        size_t length = MIN(chunk, memory->length - i * chunk);
        if (dmabuf >= 0)
            mrs[i] = ibv->reg_dmabuf_mr(pd, into_page + i * chunk, length, (uintptr_t)start, dmabuf,
                                        access);
        else if (access & IBV_ACCESS_RELAXED_ORDERING)
            mrs[i] = ibv->reg_mr_iova2(pd, start, length, (uintptr_t)start, (unsigned)access);
        else
            mrs[i] = ibv->reg_mr(pd, start, length, access);
        if (!mrs[i]) {
            int failure = errno ? errno : EINVAL;
            release_mrs(ibv, mrs, i);
            return failure;
        }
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
        job->route = ROUTE_HOST;
}

/* A NIC may accept a GPU's memory, and yet be unable to reach it. */
static bool prove_gpu(const struct job *job)
{
    struct verbs *verbs = job->registration->verbs;
    struct adapter *adapter = &verbs->adapters[job->adapter];
    const struct memory *memory = job->registration->memory;
    pthread_mutex_lock(&verbs->lock);
    bool proven = !memcmp(&adapter->proven_gpu, &memory->place, sizeof memory->place);
    pthread_mutex_unlock(&verbs->lock);
    enum trial trial = proven ? TRIAL_PASSED
                              : adapter_try(verbs, adapter, memory->address,
                                            job_mrs(job->registration, job)[0]->lkey);
    if (trial != TRIAL_PASSED)
        return trial == TRIAL_UNCLEAR;
    pthread_mutex_lock(&verbs->lock);
    adapter->proven_gpu = memory->place;
    pthread_mutex_unlock(&verbs->lock);
    return true;
}

/* Each route that fails adds its reason and its remedy to the job's error. */
static void try_gpu_route(struct job *job, enum route route)
{
    const struct registration *registration = job->registration;
    const struct verbs *verbs = registration->verbs;
    if (job->route != ROUTE_STAGED || (registration->wanted && registration->wanted != route))
        return;
    struct error why;
    bool by_dmabuf = route == ROUTE_DMABUF;
    int failure = 0;
    if (by_dmabuf && verbs->adapters[job->adapter].nic->dmabuf != DMABUF_YES) {
        error_set(&why, PYXFER_DEVICE_ERROR,
                  "the NIC takes no dma-buf (that needs Linux 5.12, rdma-core 34 and its driver's "
                  "support)");
    } else if (by_dmabuf && registration->dmabuf < 0) {
        why = registration->export;
    } else if ((failure = register_chunks(job, by_dmabuf ? registration->dmabuf : -1))) {
        errno = failure;
        if (by_dmabuf)
            error_set(&why, PYXFER_DEVICE_ERROR, "the NIC refuses the dma-buf (%m)");
        else if (verbs->topology.peer_memory)
            error_set(&why, PYXFER_DEVICE_ERROR, "%s refuses the memory (%m)",
                      verbs->topology.peer_memory);
        else
            error_set(&why, PYXFER_DEVICE_ERROR,
                      "no peer-memory module is loaded (%m): run `modprobe nvidia-peermem`");
    } else if (!prove_gpu(job)) {
        release_mrs(&verbs->ibv, job_mrs(registration, job), registration->attachment->chunk_count);
        error_set(&why, PYXFER_DEVICE_ERROR,
                  "the NIC cannot reach the GPU by %s: check the IOMMU and PCIe ACS",
                  by_dmabuf ? "dma-buf" : "peer memory");
    } else {
        job->route = route;
        return;
    }
    job->error.status = PYXFER_DEVICE_ERROR;
    text_append(job->error.message, sizeof job->error.message, "; ", why.message);
}

static void *run_job(void *argument)
{
    struct job *job = argument;
    if (job->registration->memory->place.kind == PYXFER_HOST_MEMORY) {
        register_host(job);
    } else if (job->registration->wanted == ROUTE_STAGED) {
        error_set(&job->error, PYXFER_OK, "the setting `rdma_gpu_route` asks for it");
    } else {
        try_gpu_route(job, ROUTE_DMABUF);
        try_gpu_route(job, ROUTE_PEERMEM);
    }
    return NULL;
}

static void run_jobs(struct registration *registration)
{
    struct verbs *verbs = registration->verbs;
    const struct memory *memory = registration->memory;
    struct job *jobs = registration->jobs, *end = jobs + verbs->adapter_count;
    for (size_t i = 0; i < verbs->adapter_count; i++) {
        bool serves =
            adapter_distance(verbs, &verbs->adapters[i], &memory->place) != DISTANCE_NEVER;
        jobs[i] = (struct job){registration, i, .route = serves ? ROUTE_STAGED : ROUTE_UNUSED};
        registration->nics += serves;
    }
    struct error ignored; /* a job that gets no thread runs on this one */
    for (struct job *job = jobs + 1; job < end && memory->length >= PARALLEL_FROM; job++)
        job->threaded = job->route != ROUTE_UNUSED &&
                        !thread_start(&job->thread, "pyxfer-register", run_job, job, &ignored);
    for (struct job *job = jobs; job < end; job++)
        if (job->threaded)
            pthread_join(job->thread, NULL);
        else if (job->route != ROUTE_UNUSED)
            run_job(job);
}

static void register_gpu(struct registration *registration)
{
    const struct memory *memory = registration->memory;
    if (registration->wanted <= ROUTE_DMABUF &&
        device_export_dmabuf(&memory->place, memory->address, memory->length, &registration->dmabuf,
                             &registration->export))
        registration->dmabuf = -1;
    run_jobs(registration);
    if (registration->dmabuf >= 0)
        close(registration->dmabuf);
    registration->attachment->needs_flush = device_needs_flush(&memory->place);
}

/* The first job that ended with staging, or NULL. Host memory that hits the locked-memory limit is
 * staged on all NICs: what it held is then left for the rails' buffers. */
static const struct job *settle(struct registration *registration)
{
    struct verbs *verbs = registration->verbs;
    struct job *jobs = registration->jobs, *end = jobs + verbs->adapter_count, *staged = jobs;
    while (staged < end && staged->route != ROUTE_STAGED)
        staged++;
    bool at_limit = staged < end && staged->error.status == PYXFER_LIMIT;
    for (struct job *job = jobs; job < end; job++) {
        if (at_limit && job->route == ROUTE_HOST) {
            release_mrs(&verbs->ibv, job_mrs(registration, job),
                        registration->attachment->chunk_count);
            job->route = ROUTE_STAGED;
        }
        registration->attachment->is_direct |= *job_mrs(registration, job) != NULL;
    }
    return staged < end ? staged : NULL;
}

/* Such as "dmabuf on mlx5_0, mlx5_1; staged on mlx5_2: the reason". */
static char *describe_routes(const struct registration *registration, const struct job *staged)
{
    static const char *const names[] = {"", "dmabuf", "peermem", "staged", "direct"};
    const struct verbs *verbs = registration->verbs;
    char text[2048] = "";
    static const enum route best_first[] = {ROUTE_HOST, ROUTE_DMABUF, ROUTE_PEERMEM, ROUTE_STAGED};
    for (size_t rank = 0; rank < LENGTH(best_first); rank++) {
        enum route route = best_first[rank];
        char nics[400] = "";
        size_t count = 0;
        for (size_t i = 0; i < verbs->adapter_count; i++)
            if (registration->jobs[i].route == route) {
                text_append(nics, sizeof nics, ", ", verbs->adapters[i].nic->name);
                count++;
            }
        if (count)
            text_append(text, sizeof text, "; ", names[route]);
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
    if (!on_gpu && !registration->attachment->is_direct && text_position(transports, "rdma") >= 0 &&
        text_position(transports, "tcp") < 0)
        return error_set(error, job->error.status, "%s", job->error.message);
    if (!atomic_exchange(&verbs->warned[on_gpu], true))
        log_write(verbs->transport.context.log, LOG_WARNING,
                  "RDMA copies %s memory through buffers, which is slower; its route is %s",
                  on_gpu ? "GPU" : "host", registration->attachment->route);
    return PYXFER_OK;
}

static pyxfer_status register_everywhere(struct registration *registration, struct error *error)
{
    if (registration->memory->place.kind == PYXFER_HOST_MEMORY)
        run_jobs(registration);
    else
        register_gpu(registration);
    const struct job *staged = settle(registration);
    registration->attachment->route = describe_routes(registration, staged);
    if (!registration->attachment->route)
        return error_no_memory(error);
    return staged && staged->error.status ? accept_staging(registration, staged, error) : PYXFER_OK;
}

pyxfer_status region_attach(struct transport *transport, struct memory *memory, struct error *error)
{
    struct verbs *verbs = verbs_of(transport);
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
        calloc(1, sizeof *attachment + nics * chunks * sizeof *attachment->mrs);
    struct registration *registration = malloc(sizeof *registration + nics * sizeof(struct job));
    if (!attachment || !registration) {
        free(attachment);
        free(registration);
        return error_no_memory(error);
    }
    attachment->shift = shift;
    attachment->chunk_count = chunks;
    memory->attachments[transport->context.slot] = attachment;
    *registration = (struct registration){verbs, memory, attachment, .dmabuf = -1,
                                          .wanted = transport->context.settings->rdma_gpu_route};
    pyxfer_status status = register_everywhere(registration, error);
    free(registration);
    if (status)
        region_detach(transport, memory, error);
    return status;
}

pyxfer_status region_detach(struct transport *transport, struct memory *memory, struct error *error)
{
    (void)error;
    struct verbs *verbs = verbs_of(transport);
    struct attachment *attachment = memory->attachments[transport->context.slot];
    if (attachment) {
        release_mrs(&verbs->ibv, attachment->mrs, verbs->adapter_count * attachment->chunk_count);
        free(attachment->route);
        free(attachment);
    }
    memory->attachments[transport->context.slot] = NULL;
    return PYXFER_OK;
}

const char *region_explain(struct transport *transport, const struct memory *memory)
{
    const struct attachment *attachment = memory->attachments[transport->context.slot];
    return attachment ? attachment->route : NULL;
}
