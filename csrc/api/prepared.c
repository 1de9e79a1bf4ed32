/* The exported functions on prepared lists, which belong to no engine. */
#include "batch/prepared.h"

#include "api/call.h"

pyxfer_status pyxfer_index_snapshot(pyxfer_snapshot *snapshot)
{
    return snapshot_index(snapshot, call_error());
}

pyxfer_status pyxfer_prepare(const pyxfer_descriptors *descriptors, const pyxfer_snapshot *snapshot,
                             pyxfer_prepared **prepared)
{
    if (descriptors->columns != 3 && descriptors->columns != 5)
        return call_invalid("a descriptor has three numbers, or five");
    return prepared_new(descriptors, snapshot, prepared, call_error());
}

pyxfer_status pyxfer_pick(const pyxfer_prepared *local, const uint64_t *local_indexes,
                          const pyxfer_prepared *remote, const uint64_t *remote_indexes,
                          size_t count, pyxfer_picked **picked)
{
    return picked_new((const pyxfer_prepared *[]){local, remote},
                      (const uint64_t *[]){local_indexes, remote_indexes}, count, picked,
                      call_error());
}

uint64_t pyxfer_picked_count_merged(const pyxfer_picked *picked)
{
    return picked_count_merged(picked);
}

void pyxfer_picked_free(pyxfer_picked *picked)
{
    picked_release(picked);
}
