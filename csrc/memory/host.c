/* Gathering from and scattering to host memory. */
#include "memory/memory.h"

#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define PREFETCH_DISTANCE (4 * KIB)

/* Scattered pieces are bound by misses in the TLB and the cache. Asking early for the first line of
 * a later piece hides the one and starts the hardware on the other. Asking for more is slower. */
static inline void prefetch_ahead(const struct iovec *span, const struct iovec *end)
{
    size_t ahead = MIN(PREFETCH_DISTANCE >> (63 - __builtin_clzll(span->iov_len)), 31) + 1;
    if (ahead < (size_t)(end - span))
        __builtin_prefetch(span[ahead].iov_base);
}

/* Copies `bytes` between the spans and `flat`, with `copy` inlined. */
static inline __attribute__((always_inline)) void
walk(struct spans *spans, char *flat, size_t bytes,
     void (*copy)(char *span, char *flat, size_t length))
{
    struct iovec *span = spans->next, *end = span + spans->count;
    spans->bytes -= bytes;
    for (; bytes && bytes >= span->iov_len; span++) {
        size_t length = span->iov_len;
        prefetch_ahead(span, end);
        copy(span->iov_base, flat, length);
        flat += length;
        bytes -= length;
    }
    if (bytes) {
        copy(span->iov_base, flat, bytes);
        *span = (struct iovec){(char *)span->iov_base + bytes, span->iov_len - bytes};
    }
    spans->next = span;
    spans->count = (size_t)(end - span);
}

static inline void copy_from_span(char *span, char *flat, size_t length)
{
    memcpy(flat, span, length);
}

static inline void copy_to_span(char *span, char *flat, size_t length)
{
    memcpy(span, flat, length);
}

void host_gather(struct spans *spans, void *to, size_t bytes)
{
    walk(spans, to, bytes, copy_from_span);
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))

/* Streaming stores do not first read the lines that they overwrite, which halves the traffic. */
AVX2 static inline void stream(char *to, char *from, size_t length)
{
    size_t at = MIN(-(uintptr_t)to % CACHE_LINE, length);
    if (at)
        memcpy(to, from, at);
    for (; at + CACHE_LINE <= length; at += CACHE_LINE) {
        const __m256i *line = (const __m256i *)(from + at);
        __m256i low = _mm256_loadu_si256(line), high = _mm256_loadu_si256(line + 1);
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at) + 1, high);
    }
    if (at < length)
        memcpy(to + at, from + at, length - at);
}

AVX2 static inline void stream_from_span(char *span, char *flat, size_t length)
{
    stream(flat, span, length);
}

AVX2 static void gather_streaming(struct spans *spans, char *to, size_t bytes)
{
    walk(spans, to, bytes, stream_from_span);
    _mm_sfence();
}

AVX2 static void scatter_streaming(struct spans *spans, char *from, size_t bytes)
{
    walk(spans, from, bytes, stream);
    _mm_sfence();
}

/* It pays for whole lines: of any large piece, or of small aligned ones in a large transfer. */
static bool suits_streaming(const struct spans *spans)
{
    const struct iovec *sample = &spans->next[spans->count / 2];
    return spans->groups && __builtin_cpu_supports("avx2") &&
           (spans->bytes >= spans->count * 2 * KIB ||
            (spans->streaming &&
             ((uintptr_t)sample->iov_base | sample->iov_len) % CACHE_LINE == 0));
}
#endif

void host_scatter(struct spans *spans, const void *from, size_t bytes)
{
#ifdef __x86_64__
    if (bytes && suits_streaming(spans)) {
        scatter_streaming(spans, (char *)from, bytes);
        return;
    }
#endif
    walk(spans, (char *)from, bytes, copy_to_span);
}

void host_gather_streaming(struct spans *spans, void *to, size_t bytes)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        gather_streaming(spans, to, bytes);
        return;
    }
#endif
    host_gather(spans, to, bytes);
}
