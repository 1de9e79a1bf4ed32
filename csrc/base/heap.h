/* Gives the object with the least key: an intrusive pairing heap, so it never allocates.
 * Zero the heap and its nodes to start. */
#pragma once

#include "base/util.h"

struct heap_node {
    int64_t key;
    struct heap_node *child, *sibling;
    struct heap_node **link; /* what points at this node; NULL while it is in no heap */
};

struct heap {
    struct heap_node *least;
};

/* Adds the node, or moves it. */
void heap_put(struct heap *heap, struct heap_node *node, int64_t key);
/* Does nothing if the node is in no heap. */
void heap_remove(struct heap *heap, struct heap_node *node);
