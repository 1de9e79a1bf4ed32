#include "base/heap.h"

static void register_memory(struct heap_node **link, struct heap_node *node)
{
    *link = node;
    if (node)
        node->link = link;
}

/* Joins two trees, of which either may be NULL. The result has no sibling. */
static struct heap_node *meld(struct heap_node *a, struct heap_node *b)
{
    struct heap_node *root = !a || (b && b->key < a->key) ? b : a, *other = root == a ? b : a;
    if (other) {
        register_memory(&other->sibling, root->child);
        register_memory(&root->child, other);
    }
    if (root)
        root->sibling = NULL;
    return root;
}

/* In pairs from the left, then those from the right, which keeps the cost logarithmic. */
static struct heap_node *meld_siblings(struct heap_node *first)
{
    struct heap_node *pairs = NULL, *root = NULL;
    while (first) {
        struct heap_node *second = first->sibling, *rest = second ? second->sibling : NULL;
        struct heap_node *pair = meld(first, second);
        pair->sibling = pairs;
        pairs = pair;
        first = rest;
    }
    while (pairs) {
        struct heap_node *rest = pairs->sibling;
        root = meld(root, pairs);
        pairs = rest;
    }
    return root;
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    if (!node->link)
        return;
    register_memory(node->link, node->sibling);
    register_memory(&heap->least, meld(heap->least, meld_siblings(node->child)));
    *node = (struct heap_node){.key = node->key};
}

void heap_put(struct heap *heap, struct heap_node *node, int64_t key)
{
    heap_remove(heap, node);
    node->key = key;
    register_memory(&heap->least, meld(heap->least, node));
}
