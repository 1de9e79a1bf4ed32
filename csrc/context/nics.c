#include "context/nics.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

struct nic_counters {
    struct list node;
    unsigned transport;
    char name[MAX_END_NAME];
    pthread_mutex_t lock; /* a leaf */
    struct traffic traffic;
    struct histogram latency;
};

void nics_init(struct nics *nics)
{
    *nics = (struct nics){.lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&nics->counters);
}

void nics_free(struct nics *nics)
{
    LIST_EACH (nic, &nics->counters, struct nic_counters, node)
        free(nic);
}

static struct nic_counters *find_or_add(struct nics *nics, unsigned transport, const char *name)
{
    LIST_EACH (nic, &nics->counters, struct nic_counters, node)
        if (nic->transport == transport && !strcmp(nic->name, name))
            return nic;
    struct nic_counters *nic = malloc(sizeof *nic);
    if (nic) {
        *nic = (struct nic_counters){.transport = transport,
                                     .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
        text_copy(nic->name, sizeof nic->name, name);
        list_append(&nics->counters, &nic->node);
    }
    return nic;
}

struct nic_counters *nics_find(struct nics *nics, unsigned transport, const char *name)
{
    pthread_mutex_lock(&nics->lock);
    struct nic_counters *nic = find_or_add(nics, transport, name);
    pthread_mutex_unlock(&nics->lock);
    return nic;
}

static void add_traffic(struct traffic *total, const struct traffic *more)
{
    total->bytes_sent += more->bytes_sent;
    total->bytes_received += more->bytes_received;
    total->slices += more->slices;
    total->errors += more->errors;
    total->retries += more->retries;
}

void nic_count(struct nic_counters *nic, struct traffic *share, const struct traffic *more,
               int64_t latency)
{
    if (!nic) {
        add_traffic(share, more);
        return;
    }
    pthread_mutex_lock(&nic->lock);
    add_traffic(share, more);
    add_traffic(&nic->traffic, more);
    if (latency)
        histogram_add(&nic->latency, latency);
    pthread_mutex_unlock(&nic->lock);
}

struct traffic nic_read(struct nic_counters *nic, const struct traffic *share)
{
    if (!nic)
        return *share;
    pthread_mutex_lock(&nic->lock);
    struct traffic traffic = *share;
    pthread_mutex_unlock(&nic->lock);
    return traffic;
}

struct traffic nics_total(struct nics *nics)
{
    struct traffic total = {0};
    pthread_mutex_lock(&nics->lock);
    LIST_EACH (nic, &nics->counters, struct nic_counters, node) {
        struct traffic traffic = nic_read(nic, &nic->traffic);
        add_traffic(&total, &traffic);
    }
    pthread_mutex_unlock(&nics->lock);
    return total;
}

static void merge_latency(struct histogram *into, struct nic_counters *nic)
{
    pthread_mutex_lock(&nic->lock);
    histogram_merge(into, &nic->latency);
    pthread_mutex_unlock(&nic->lock);
}

void nics_report_latency(struct nics *nics, unsigned transport, struct json *json)
{
    struct histogram latency = {0};
    pthread_mutex_lock(&nics->lock);
    LIST_EACH (nic, &nics->counters, struct nic_counters, node)
        if (nic->transport == transport)
            merge_latency(&latency, nic);
    pthread_mutex_unlock(&nics->lock);
    histogram_report(&latency, json);
}

void traffic_report(const struct traffic *traffic, struct json *json)
{
    json_uint(json, "bytes_sent", traffic->bytes_sent);
    json_uint(json, "bytes_received", traffic->bytes_received);
    json_uint(json, "slices", traffic->slices);
    json_uint(json, "errors", traffic->errors);
    json_uint(json, "retries", traffic->retries);
}

void nics_report(struct nics *nics, struct json *json)
{
    json_begin_array(json, "nics");
    pthread_mutex_lock(&nics->lock);
    LIST_EACH (nic, &nics->counters, struct nic_counters, node) {
        struct traffic traffic = nic_read(nic, &nic->traffic);
        struct histogram latency = {0};
        merge_latency(&latency, nic);
        json_begin_object(json, NULL);
        json_text(json, "transport", transport_table[nic->transport]->name);
        json_text(json, "name", nic->name);
        traffic_report(&traffic, json);
        histogram_report(&latency, json);
        json_end_object(json);
    }
    pthread_mutex_unlock(&nics->lock);
    json_end_array(json);
}
