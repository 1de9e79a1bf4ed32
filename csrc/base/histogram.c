#include "base/histogram.h"

void histogram_add(struct histogram *histogram, int64_t duration)
{
    uint64_t value = (uint64_t)MAX(duration, 8);
    unsigned shift = 60 - (unsigned)__builtin_clzll(value); /* leaves a value from 8 to 15 */
    histogram->buckets[MIN(shift * 8 + (value >> shift) - 8, HISTOGRAM_BUCKETS - 1)]++;
    histogram->count++;
    histogram->longest = MAX(histogram->longest, duration);
}

void histogram_merge(struct histogram *into, const struct histogram *from)
{
    for (size_t i = 0; i < HISTOGRAM_BUCKETS; i++)
        into->buckets[i] += from->buckets[i];
    into->count += from->count;
    into->longest = MAX(into->longest, from->longest);
}

static int64_t percentile(const struct histogram *histogram, unsigned percent)
{
    uint64_t seen = 0;
    for (int64_t i = 0; i < HISTOGRAM_BUCKETS; i++) {
        seen += histogram->buckets[i];
        if (seen * 100 >= histogram->count * percent)
            return MIN((i % 8 + 9) << i / 8, histogram->longest);
    }
    return histogram->longest;
}

void histogram_report(const struct histogram *histogram, struct json *json)
{
    json_begin_object(json, "latency");
    json_uint(json, "count", histogram->count);
    json_seconds(json, "p50", percentile(histogram, 50));
    json_seconds(json, "p90", percentile(histogram, 90));
    json_seconds(json, "p99", percentile(histogram, 99));
    json_seconds(json, "max", histogram->longest);
    json_end_object(json);
}
