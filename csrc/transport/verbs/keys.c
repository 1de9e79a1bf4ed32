/* What peers are told of a registered region. */
#include "transport/verbs/verbs.h"

/* The shift and the flags, then for each NIC its distance, whether it has keys, and its keys. */
void keys_publish(struct transport *transport, const struct memory *memory, struct writer *keys)
{
    struct verbs *verbs = verbs_of(transport);
    const struct attachment *attachment = memory->attachments[transport->context.slot];
    put_u8(keys, (uint8_t)attachment->shift);
    put_u8(keys, attachment->needs_flush | attachment->is_direct << 1);
    for (size_t i = 0; i < verbs->adapter_count; i++) {
        struct ibv_mr *const *mrs = region_mrs(verbs, memory, i);
        put_u8(keys, (uint8_t)adapter_distance(verbs, &verbs->adapters[i], &memory->place));
        put_u8(keys, mrs != NULL);
        for (size_t chunk = 0; chunk < attachment->chunk_count; chunk++)
            put_u32(keys, mrs ? mrs[chunk]->rkey : 0);
    }
}

struct remote_keys keys_read(struct bytes keys, uint64_t length, size_t adapter)
{
    const struct remote_keys none = {.distance = DISTANCE_NODE};
    if (keys.length < 2 || keys.data[0] > UNSPLIT)
        return none;
    size_t chunks = count_chunks(length, keys.data[0]), row = 2 + sizeof(uint32_t) * chunks;
    if (chunks > MAX_KEYS || keys.length - 2 < (adapter + 1) * row)
        return none;
    const uint8_t *entry = keys.data + 2 + adapter * row;
    return (struct remote_keys){
        .distance = MIN(entry[0], DISTANCE_NEVER),
        .shift = keys.data[0],
        .needs_flush = keys.data[1] & 1,
        .is_direct = keys.data[1] & 2,
        .rkeys = entry[1] ? entry + 2 : NULL,
    };
}
