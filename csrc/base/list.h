/* Intrusive, circular, doubly linked lists. An unlinked node points at itself. */
#pragma once

#include "base/util.h"

struct list {
    struct list *previous, *next;
};

static inline void list_init(struct list *list)
{
    list->previous = list->next = list;
}

static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

static inline void list_append(struct list *list, struct list *node)
{
    *node = (struct list){list->previous, list};
    list->previous->next = node;
    list->previous = node;
}

static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Takes the first node off a list that is not empty. */
static inline struct list *list_pop(struct list *list)
{
    struct list *first = list->next;
    list->next = first->next;
    list->next->previous = list;
    list_init(first);
    return first;
}

static inline void list_move(struct list *list, struct list *node)
{
    list_remove(node);
    list_append(list, node);
}

static inline void *list_item(const struct list *list, struct list *node, size_t offset)
{
    return node == list ? NULL : (char *)node - offset;
}

/* The first item, or NULL. */
#define LIST_FRONT(list, type, member)                                                             \
    ((type *)list_item(list, (list)->next, offsetof(type, member)))

/* The body may remove `item`, but no other. */
#define LIST_EACH(item, list, type, member)                                                        \
    for (type *item = LIST_FRONT(list, type, member), *item##_next = NULL;                         \
         item && (item##_next = list_item(list, item->member.next, offsetof(type, member)), 1);    \
         item = item##_next)
