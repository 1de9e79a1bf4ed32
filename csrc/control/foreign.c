#include "control/foreign.h"

#include <string.h>

#define UCX_MAGIC UINT64_C(0xcafebabe12345678)
#define LONGEST_MESSAGE (1 << 30)
#define MOONCAKE_TYPES 16

/* Mooncake and NIXL start with the u64 length of a message, which may follow in a later packet.
 * NIXL's starts with its name. Mooncake's is a byte for its type, unless it is old, and JSON. */
enum foreign_caller foreign_identify(struct bytes first)
{
    struct reader in = reader_of(first);
    uint64_t length = get_u64(&in);
    if (length == UCX_MAGIC)
        return FOREIGN_UCX;
    if (!length || length > LONGEST_MESSAGE)
        return FOREIGN_OTHER;
    static const char nixl[] = "NIXL";
    _Static_assert(sizeof length + sizeof nixl - 1 == FOREIGN_BYTES, "the longest to look at");
    size_t known = MIN(in.rest.length, strlen(nixl));
    if (!memcmp(in.rest.data, nixl, known))
        return known == strlen(nixl) ? FOREIGN_NIXL : FOREIGN_UNDECIDED;
    uint8_t opening = get_u8(&in);
    if (opening < MOONCAKE_TYPES)
        opening = get_u8(&in);
    if (in.failed)
        return FOREIGN_UNDECIDED;
    return opening == '{' ? FOREIGN_MOONCAKE : FOREIGN_OTHER;
}
