#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define WHITE " \t\r\n"

bool text_is_blank(const char *text)
{
    return !text[strspn(text, WHITE)];
}

static size_t trimmed_length(const char *text)
{
    size_t length = strlen(text);
    while (length && strchr(WHITE, text[length - 1]))
        length--;
    return length;
}

char *text_trimmed(const char *text)
{
    text += strspn(text, WHITE);
    return strndup(text, trimmed_length(text));
}

bool text_next_item(const char **rest, char *item, size_t capacity)
{
    const char *start = *rest + strspn(*rest, "," WHITE);
    size_t length = strcspn(start, "," WHITE);
    text_copy(item, MIN(capacity, length + 1), start);
    *rest = start + length;
    return length > 0;
}

int text_position(const char *list, const char *item)
{
    char candidate[128];
    for (int position = 0; text_next_item(&list, candidate, sizeof candidate); position++)
        if (!strcasecmp(candidate, item))
            return position;
    return -1;
}

void text_copy(char *to, size_t capacity, const char *from)
{
    size_t length = strnlen(from, capacity - 1);
    memmove(to, from, length);
    to[length] = '\0';
}

void text_append(char *to, size_t capacity, const char *separator, const char *item)
{
    size_t used = strlen(to);
    if (used) {
        text_copy(to + used, capacity - used, separator);
        used = strlen(to);
    }
    text_copy(to + used, capacity - used, item);
}

bool text_read_file(const char *path, char *text, size_t capacity)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    size_t length = 0;
    ssize_t count = 0;
    while ((count = read(fd, text + length, capacity - 1 - length)) > 0)
        length += (size_t)count;
    close(fd);
    text[length] = '\0';
    bool is_text = strlen(text) == length;
    if (!is_text)
        errno = EILSEQ;
    text[trimmed_length(text)] = '\0';
    return count == 0 && is_text;
}

/* FNV-1a. */
uint64_t text_hash(const char *text, uint64_t seed)
{
    uint64_t hash = seed ^ UINT64_C(14695981039346656037);
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * UINT64_C(1099511628211);
    return hash;
}
