/* Copies into and out of memory that another core is using, where memcpy can be ten times slower. */
#pragma once
#include <stdint.h>
#include <string.h>

enum { LONG_MOVE = 2048 }; /* from about here glibc uses `rep movsb` */

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>

/* From Zen 5, `rep movsb` overwrites whole lines without first winning them back from the core that
 * holds them. That was measured on Zen 5 alone; its successors are assumed to be alike. */
static inline int moves_whole_lines(void) {
    static int known, answer;
    if (!known) {
        unsigned version, vendor, c, d;
        __cpuid(0, version, vendor, c, d);
        int is_amd = vendor == signature_AMD_ebx;
        __cpuid(1, version, vendor, c, d);
        answer = is_amd && (version >> 8 & 15) + (version >> 20 & 255) >= 26;
        known = 1;
    }
    return answer;
}

static inline void move_string(char *into, const char *data, size_t size) {
    __asm__ volatile("rep movsb" : "+D"(into), "+S"(data), "+c"(size) : : "memory");
}

/* A line at a time: a loop of single moves runs at half speed if its code straddles two lines.
 * To go past the cache, `into` must be aligned. */
static inline void move_lines(char *into, const char *data, size_t size, int past_cache) {
    for (; size >= 64; into += 64, data += 64, size -= 64) {
        const __m128i *line = (const __m128i *)data;
        __m128i *target = (__m128i *)into;
        __m128i a = _mm_loadu_si128(line), b = _mm_loadu_si128(line + 1);
        __m128i c = _mm_loadu_si128(line + 2), d = _mm_loadu_si128(line + 3);
        if (past_cache) {
            _mm_stream_si128(target, a), _mm_stream_si128(target + 1, b);
            _mm_stream_si128(target + 2, c), _mm_stream_si128(target + 3, d);
        } else {
            _mm_storeu_si128(target, a), _mm_storeu_si128(target + 1, b);
            _mm_storeu_si128(target + 2, c), _mm_storeu_si128(target + 3, d);
        }
    }
    memcpy(into, data, size);
}

/* No line is fetched to be overwritten, and none is evicted. */
static inline void copy_past_cache(char *into, const char *data, size_t size) {
    if (size < LONG_MOVE) {
        memcpy(into, data, size);
        return;
    }
    size_t head = -(uintptr_t)into % 64;
    memcpy(into, data, head);
    move_lines(into + head, data + head, size - head, 1);
    _mm_sfence();
}

/* The processor compares only the offsets in a page, so it takes such a copy for an overlapping
 * one, and gives up moving whole lines. */
static inline int seems_to_overlap(const char *into, const char *data) {
    return ((uintptr_t)into - (uintptr_t)data - 1) % 4096 < 63;
}

static inline void copy_to_peer(char *into, const char *data, size_t size) {
    if (size >= LONG_MOVE && moves_whole_lines() && !seems_to_overlap(into, data))
        move_string(into, data, size);
    else
        copy_past_cache(into, data, size);
}

static inline void copy_from_peer(char *into, const char *data, size_t size) {
    if (size < LONG_MOVE)
        memcpy(into, data, size);
    else if (moves_whole_lines())
        move_string(into, data, size);
    else
        move_lines(into, data, size, 0);
}

#else
#define copy_past_cache memcpy
#define copy_to_peer memcpy
#define copy_from_peer memcpy
#define seems_to_overlap(into, data) 0
#endif
