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

struct attempt {
    struct verbs *verbs;
    const struct memory *memory;
    struct registration *registration;
    enum method wanted;
    int dmabuf;          /* -1 if there is none */
    struct error export; /* why not */
    size_t nics;         /* that may serve this memory */
    size_t only;         /* the one adapter to register on, or ALL_ADAPTERS */
    struct job {
        struct attempt *attempt;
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
    const struct attempt *attempt = job->attempt;
    size_t length = attempt->memory->length, each = howmany(length, KIB);
    char need[128];
    snprintf(need, sizeof need, "%zu KiB more are needed (%zu KiB on each of %zu NICs)",
             each * attempt->nics, each, attempt->nics);
    if (memlock_explain(number, need, &job->error))
        return;
    errno = number;
    error_set(&job->error, PYXFER_DEVICE_ERROR, "%s cannot register %zu bytes (%m)%s",
              attempt->verbs->adapters[job->adapter].nic->name, length,
              number == EFAULT ? ": a NIC cannot pin a file's pages for writing, and read-only "
                                 "pages must be registered as read-only"
                               : "");
}

static struct chunk *chunks_on(struct registration *registration, size_t adapter)
{
    return registration->chunks + adapter * (registration->chunk_count + 1);
}

static void release_chunks(const struct verbs *verbs, struct registration *registration,
                           size_t adapter)
{
    struct chunk *chunks = chunks_on(registration, adapter);
    for (size_t i = 0; i <= registration->chunk_count; i++) {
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
    const struct verbs *verbs = job->attempt->verbs;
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
    const struct attempt *attempt = job->attempt;
    const struct memory *memory = attempt->memory;
    struct registration *registration = attempt->registration;
    struct chunk *chunks = chunks_on(registration, job->adapter);
    int access = access_flags(attempt->verbs, memory->access);
    uint64_t size = UINT64_C(1) << registration->shift;
    uint64_t into_page = (uintptr_t)memory->address % (uintptr_t)getpagesize();
    for (size_t i = 0; i < registration->chunk_count + !!registration->flush_source; i++) {
        if (i < registration->chunk_count)
            chunks[i].mr = register_range(job, memory->address + i * size,
                                          MIN(size, memory->length - i * size), access, dmabuf,
                                          into_page + i * size);
        else
            chunks[i].mr =
                register_range(job, registration->flush_source, 1, IBV_ACCESS_REMOTE_READ, -1, 0);
        if (!chunks[i].mr) {
            int failure = errno ? errno : EINVAL;
            release_chunks(attempt->verbs, registration, job->adapter);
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
    const struct memory *memory = job->attempt->memory;
    uintptr_t page = (uintptr_t)getpagesize();
    size_t share = memory->length / job->attempt->verbs->adapter_count;
    char *start = memory->address + job->adapter * share;
    madvise(start - (uintptr_t)start % page, share,
            memory->access & PYXFER_READ_ONLY ? MADV_POPULATE_READ : MADV_POPULATE_WRITE);
}

static void register_host(struct job *job)
{
    const struct attempt *attempt = job->attempt;
    if (attempt->nics > 1 && attempt->memory->length >= PARALLEL_FROM)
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
    const struct attempt *attempt = job->attempt;
    struct verbs *verbs = attempt->verbs;
    struct adapter *adapter = &verbs->adapters[job->adapter];
    if (job->method != METHOD_STAGED || (attempt->wanted && attempt->wanted != method))
        return;
    struct error why;
    bool by_dmabuf = method == METHOD_DMABUF;
    enum trial_result result = trial_look_up(verbs, adapter, &attempt->memory->location, by_dmabuf);
    int failure = 0;
    if (by_dmabuf && adapter->nic->dmabuf != DMABUF_YES) {
        error_set(&why, PYXFER_DEVICE_ERROR,
                  "the NIC takes no dma-buf (that needs Linux 5.12, rdma-core 34 and its driver's "
                  "support)");
    } else if (by_dmabuf && attempt->dmabuf < 0) {
        why = attempt->export;
    } else if (result != TRIAL_FAILED &&
               (failure = register_chunks(job, by_dmabuf ? attempt->dmabuf : -1))) {
        errno = failure;
        if (by_dmabuf)
            error_set(&why, PYXFER_DEVICE_ERROR, "the NIC refuses the dma-buf (%m)");
        else if (verbs->topology.peer_memory)
            error_set(&why, PYXFER_DEVICE_ERROR, "%s refuses the memory (%m)",
                      verbs->topology.peer_memory);
        else
            error_set(&why, PYXFER_DEVICE_ERROR,
                      "no peer-memory module is loaded (%m): run `modprobe nvidia-peermem`");
    } else if ((result ? result
                       : trial_run(verbs, adapter, attempt->memory,
                                   chunks_on(attempt->registration, job->adapter)->mr->lkey,
                                   by_dmabuf)) == TRIAL_FAILED) {
        release_chunks(verbs, attempt->registration, job->adapter);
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
    const struct adapter *adapter = &job->attempt->verbs->adapters[job->adapter];
    if (adapter->has_failed && job->attempt->only == ALL_ADAPTERS) {
        error_set(&job->error, PYXFER_DEVICE_ERROR, "%s has failed", adapter->nic->name);
    } else if (job->attempt->memory->location.kind == PYXFER_HOST_MEMORY) {
        register_host(job);
    } else if (job->attempt->wanted == METHOD_STAGED) {
        error_set(&job->error, PYXFER_OK, "the setting `rdma_gpu_route` asks for it");
    } else {
        try_gpu_method(job, METHOD_DMABUF);
        try_gpu_method(job, METHOD_PEERMEM);
    }
    return NULL;
}

static void run_jobs(struct attempt *attempt)
{
    struct verbs *verbs = attempt->verbs;
    const struct memory *memory = attempt->memory;
    struct job *jobs = attempt->jobs, *end = jobs + verbs->adapter_count;
    for (size_t i = 0; i < verbs->adapter_count; i++) {
        enum distance distance = adapter_distance(verbs, &verbs->adapters[i], &memory->location);
        bool serves =
            distance != DISTANCE_NEVER && (attempt->only == ALL_ADAPTERS || attempt->only == i);
        jobs[i] =
            (struct job){attempt, i, distance, .method = serves ? METHOD_STAGED : METHOD_UNUSED};
        attempt->nics += serves;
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

static void register_on_nics(struct attempt *attempt)
{
    const struct memory *memory = attempt->memory;
    if (memory->location.kind != PYXFER_HOST_MEMORY && attempt->wanted <= METHOD_DMABUF &&
        device_export_dmabuf(&memory->location, memory->address, memory->length, &attempt->dmabuf,
                             &attempt->export))
        attempt->dmabuf = -1;
    run_jobs(attempt);
    if (attempt->dmabuf >= 0)
        close(attempt->dmabuf);
}

/* The nearest job that ended with staging, or NULL. Host memory that hits the locked-memory limit
 * is staged on all NICs: what it held is then left for the rails' buffers. */
static const struct job *collect_results(struct attempt *attempt)
{
    struct verbs *verbs = attempt->verbs;
    struct job *jobs = attempt->jobs, *end = jobs + verbs->adapter_count, *staged = NULL;
    bool at_limit = false;
    for (struct job *job = jobs; job < end; job++)
        if (job->method == METHOD_STAGED && !at_limit) {
            at_limit = job->error.status == PYXFER_LIMIT;
            staged = !staged || at_limit || job->distance < staged->distance ? job : staged;
        }
    for (struct job *job = jobs; job < end; job++) {
        if (at_limit && job->method == METHOD_HOST) {
            release_chunks(verbs, attempt->registration, job->adapter);
            job->method = METHOD_STAGED;
        }
        if (job->method != METHOD_UNUSED && job->method != METHOD_STAGED)
            attempt->registration->adapters |= UINT64_C(1) << job->adapter;
    }
    return staged;
}

/* A NIC that is only a fallback for this memory, behind one that has taken it. */
static bool is_spare(const struct attempt *attempt, const struct job *job)
{
    for (size_t i = 0; i < attempt->verbs->adapter_count; i++)
        if (attempt->registration->adapters >> i & 1 && attempt->jobs[i].distance < job->distance)
            return true;
    return false;
}

/* Such as "dmabuf on mlx5_0, mlx5_1; staged on mlx5_2: the reason". */
static char *describe_methods(const struct attempt *attempt, const struct job *staged)
{
    static const char *const names[] = {"", "dmabuf", "peermem", "staged", "direct"};
    const struct verbs *verbs = attempt->verbs;
    char text[2048] = "";
    static const enum method best_first[] = {METHOD_HOST, METHOD_DMABUF, METHOD_PEERMEM,
                                             METHOD_STAGED};
    for (size_t rank = 0; rank < LENGTH(best_first); rank++) {
        enum method method = best_first[rank];
        char nics[400] = "";
        size_t count = 0;
        for (size_t i = 0; i < verbs->adapter_count; i++)
            if (attempt->jobs[i].method == method) {
                text_append(nics, sizeof nics, ", ", verbs->adapters[i].nic->name);
                count++;
            }
        if (count)
            text_append(text, sizeof text, "; ", names[method]);
        if (count && count < verbs->adapter_count)
            text_append(text, sizeof text, " on ", nics);
    }
    if (staged && is_spare(attempt, staged))
        text_append(text, sizeof text, " ", "(used only for failover)");
    if (staged)
        text_append(text, sizeof text, ": ", staged->error.message);
    const char *remedy = staged && staged->error.status && attempt->memory->location.kind
                             ? device_allocator_remedy(attempt->memory->address)
                             : NULL;
    if (remedy)
        text_append(text, sizeof text, "; ", remedy);
    return strdup(*text ? text : "none: the setting `nic_matrix` gives this memory no usable NIC");
}

/* Staging is the last resort, unless the settings rule it out. */
static pyxfer_status accept_staging(const struct attempt *attempt, const struct job *job,
                                    struct error *error)
{
    struct verbs *verbs = attempt->verbs;
    const char *transports = verbs->transport.context.settings->transports;
    bool on_gpu = attempt->memory->location.kind != PYXFER_HOST_MEMORY;
    if (on_gpu && attempt->wanted)
        return error_set(
            error, PYXFER_DEVICE_ERROR,
            "the setting `rdma_gpu_route` names a route that fails on %s, where `auto` "
            "would find another: %s",
            verbs->adapters[job->adapter].nic->name, job->error.message);
    if (!on_gpu && !attempt->registration->adapters && text_position(transports, "rdma") >= 0 &&
        text_position(transports, "tcp") < 0)
        return error_set(error, job->error.status, "%s", job->error.message);
    if (!atomic_exchange(&verbs->warned[on_gpu], true))
        log_write(verbs->transport.context.log, LOG_WARNING,
                  "RDMA copies %s memory through buffers, which is slower; its route is %s",
                  on_gpu ? "GPU" : "host", attempt->registration->description);
    return PYXFER_OK;
}

/* For free(); NULL if there is no memory. */
static struct attempt *attempt_new(struct verbs *verbs, struct registration *registration,
                                   size_t only)
{
    struct attempt *attempt = malloc(sizeof *attempt + verbs->adapter_count * sizeof(struct job));
    if (attempt)
        *attempt = (struct attempt){
            verbs,        registration->memory,
            registration, .dmabuf = -1,
            .only = only, .wanted = verbs->transport.context.settings->rdma_gpu_route};
    return attempt;
}

static pyxfer_status register_everywhere(struct attempt *attempt, bool is_own, struct error *error)
{
    register_on_nics(attempt);
    const struct job *staged = collect_results(attempt);
    attempt->registration->description = describe_methods(attempt, staged);
    if (!attempt->registration->description)
        return error_no_memory(error);
    if (is_own || !staged || !staged->error.status || is_spare(attempt, staged))
        return PYXFER_OK;
    return accept_staging(attempt, staged, error);
}

static void deregister_memory(struct verbs *verbs, struct memory *memory)
{
    struct registration *registration =
        memory->registrations[verbs->transport.context.transport_index];
    if (!registration)
        return;
    pthread_mutex_lock(&verbs->lock);
    list_remove(&registration->node);
    pthread_mutex_unlock(&verbs->lock);
    for (size_t i = 0; i < verbs->adapter_count; i++)
        release_chunks(verbs, registration, i);
    free(registration->description);
    free(registration);
    memory->registrations[verbs->transport.context.transport_index] = NULL;
}

static pyxfer_status register_memory(struct verbs *verbs, struct memory *memory, bool is_own,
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
    struct registration *registration =
        calloc(1, sizeof *registration + nics * (chunks + 1) * sizeof *registration->chunks);
    if (!registration)
        return error_no_memory(error);
    list_init(&registration->node);
    registration->memory = memory;
    registration->shift = shift;
    registration->chunk_count = chunks;
    registration->needs_flush =
        memory->location.kind != PYXFER_HOST_MEMORY && device_needs_flush(&memory->location);
    if (memory->access & PYXFER_REMOTE_WRITE && !(memory->access & PYXFER_REMOTE_READ))
        registration->flush_source = &verbs->flush_bytes->source;
    memory->registrations[verbs->transport.context.transport_index] = registration;
    struct attempt *attempt = attempt_new(verbs, registration, ALL_ADAPTERS);
    pyxfer_status status =
        attempt ? register_everywhere(attempt, is_own, error) : error_no_memory(error);
    free(attempt);
    if (status) {
        deregister_memory(verbs, memory);
        return status;
    }
    pthread_mutex_lock(&verbs->lock);
    list_append(&verbs->registrations, &registration->node);
    pthread_mutex_unlock(&verbs->lock);
    return PYXFER_OK;
}

pyxfer_status region_register(struct transport *transport, struct memory *memory,
                              struct error *error)
{
    struct verbs *verbs = verbs_of(transport);
    pthread_rwlock_rdlock(&verbs->registering);
    pyxfer_status status = register_memory(verbs, memory, false, error);
    pthread_rwlock_unlock(&verbs->registering);
    const struct registration *registration =
        memory->registrations[transport->context.transport_index];
    if (!status && registration->adapters && memory->location.kind != PYXFER_HOST_MEMORY &&
        (status = device_pin(transport->context.devices, memory, error)))
        region_deregister(transport, memory, error);
    return status;
}

pyxfer_status region_register_own(struct verbs *verbs, struct memory *memory, struct error *error)
{
    pthread_rwlock_rdlock(&verbs->registering);
    pyxfer_status status = register_memory(verbs, memory, true, error);
    pthread_rwlock_unlock(&verbs->registering);
    return status;
}

bool region_is_to_be_staged(const struct verbs *verbs)
{
    return verbs->transport.context.settings->rdma_gpu_route == METHOD_STAGED;
}

pyxfer_status region_deregister(struct transport *transport, struct memory *memory,
                                struct error *error)
{
    (void)error;
    struct verbs *verbs = verbs_of(transport);
    pthread_rwlock_rdlock(&verbs->registering);
    deregister_memory(verbs, memory);
    pthread_rwlock_unlock(&verbs->registering);
    return PYXFER_OK;
}

void region_release_pages(struct transport *transport, struct memory *memory)
{
    struct verbs *verbs = verbs_of(transport);
    struct registration *registration = memory->registrations[transport->context.transport_index];
    pthread_rwlock_rdlock(&verbs->registering);
    pthread_mutex_lock(&verbs->lock);
    list_remove(&registration->node);
    pthread_mutex_unlock(&verbs->lock);
    for (size_t i = 0; i < verbs->adapter_count; i++)
        release_chunks(verbs, registration, i);
    pthread_rwlock_unlock(&verbs->registering);
}

void regions_release(struct verbs *verbs, size_t adapter)
{
    LIST_EACH (registration, &verbs->registrations, struct registration, node)
        release_chunks(verbs, registration, adapter);
}

void regions_register_again(struct verbs *verbs, size_t adapter)
{
    LIST_EACH (registration, &verbs->registrations, struct registration, node) {
        struct attempt *attempt = attempt_new(verbs, registration, adapter);
        if (attempt) {
            register_on_nics(attempt);
            collect_results(attempt);
        }
        free(attempt);
        if (!chunks_on(registration, adapter)->mr)
            registration->adapters &= ~(UINT64_C(1) << adapter);
    }
}

const char *region_explain(struct transport *transport, const struct memory *memory)
{
    const struct registration *registration =
        memory->registrations[transport->context.transport_index];
    if (memory->is_remapped)
        return "staged: the application has put other pages under it; register it again";
    return registration ? registration->description : NULL;
}
