/* What each transport has moved on each local NIC, with all the peers that there have been. */
#pragma once

#include "base/histogram.h"
#include "base/list.h"
#include "transport/transport.h"

struct traffic {
    uint64_t bytes_sent, bytes_received, slices, errors, retries;
};

struct nics {
    pthread_mutex_t lock; /* of the list, which only grows */
    struct list counters;
};

/* All of these lock for themselves. */
void nics_init(struct nics *nics);
void nics_free(struct nics *nics);
/* Makes them on first use. NULL if there is no memory. */
struct nic_counters *nics_find(struct nics *nics, unsigned transport, const char *name);
struct traffic nics_total(struct nics *nics);
/* The first writes the member "latency", and the second the array "nics". */
void nics_report_latency(struct nics *nics, unsigned transport, struct json *json);
void nics_report(struct nics *nics, struct json *json);

/* Adds to the NIC's counters and to `share`, which its lock then guards. `latency` is that of one
 * slice, or 0. `nic` is NULL for a rail that has none, whose share needs no guard. */
void nic_count(struct nic_counters *nic, struct traffic *share, const struct traffic *more,
               int64_t latency);
struct traffic nic_read(struct nic_counters *nic, const struct traffic *share);

void traffic_report(const struct traffic *traffic, struct json *json);
