/* Durations, counted in buckets that are an eighth of their value wide at most. */
#pragma once

#include "base/json.h"

#define HISTOGRAM_BUCKETS (40 * 8)

struct histogram {
    uint64_t count;
    int64_t longest;
    uint64_t buckets[HISTOGRAM_BUCKETS];
};

void histogram_add(struct histogram *histogram, int64_t duration);
void histogram_merge(struct histogram *into, const struct histogram *from);
/* Writes the member "latency". */
void histogram_report(const struct histogram *histogram, struct json *json);
