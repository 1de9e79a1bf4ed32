/* Text as people type it. */
#pragma once

#include "base/util.h"

bool text_is_blank(const char *text);

/* A copy without the white space around it, for free(); NULL if there is no memory. */
char *text_trimmed(const char *text);

/* Copies the next item of a list, cut to fit, and moves `*rest` past it. Commas and white space
 * part the items, and empty ones are skipped. Returns false at the end. */
bool text_next_item(const char **rest, char *item, size_t capacity);

/* Where `item` stands in such a list, whatever its letter case; -1 if nowhere. */
int text_position(const char *list, const char *item);

/* Both cut the text to fit. The separator goes only between items. */
void text_copy(char *to, size_t capacity, const char *from);
void text_append(char *to, size_t capacity, const char *separator, const char *item);

uint64_t text_hash(const char *text, uint64_t seed);

/* Reads a small file, cut to fit and without the white space at its end. Sets errno on
 * failure, to EILSEQ if the file holds a NUL. */
bool text_read_file(const char *path, char *text, size_t capacity);
