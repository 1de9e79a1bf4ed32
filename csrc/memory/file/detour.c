#include "memory/file/detour.h"

#define TRIALS 6 /* by each way in turn */
/* Other memory, or other pieces, may have another answer. */
#define BYTES_BETWEEN_TRIALS (UINT64_C(4096) * MIB)
/* A copy also takes a core from somebody. */
#define LEAST_GAIN 1.5

struct detour *detour_find(struct detours *detours, uint64_t device, bool writes)
{
    for (struct detour *at = detours->all; at < detours->all + detours->count; at++)
        if (at->device == device && at->writes == writes)
            return at;
    if (detours->count == MAX_DETOURS)
        return NULL;
    detours->all[detours->count] = (struct detour){.device = device, .writes = writes};
    return &detours->all[detours->count++];
}

bool detour_is_on_trial(const struct detour *detour)
{
    return detour->trials < TRIALS;
}

bool detour_is_taken(const struct detour *detour)
{
    if (detour_is_on_trial(detour))
        return detour->trials % 2;
    return detour->best_straight > 0 && detour->best_staged > LEAST_GAIN * detour->best_straight;
}

void detour_note_trial(struct detour *detour, bool was_staged, uint64_t bytes, int64_t time)
{
    double *best = was_staged ? &detour->best_staged : &detour->best_straight;
    *best = MAX(*best, (double)bytes / (double)MAX(time, 1));
    detour->trials++;
}

void detour_note_use(struct detour *detour, uint64_t bytes)
{
    if (!detour_is_on_trial(detour) && (detour->bytes += bytes) >= BYTES_BETWEEN_TRIALS)
        *detour = (struct detour){
            .device = detour->device, .writes = detour->writes, .users = detour->users};
}
