/* Atomics, the clock and copies between cores, which Cython has no words for. */
#pragma once
#include <stdint.h>
#include <string.h>
#include <time.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "ferrule needs a 64-bit, little-endian machine"
#endif

static inline uint64_t load_acquire(uint64_t *p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
static inline void store_release(uint64_t *p, uint64_t v) { __atomic_store_n(p, v, __ATOMIC_RELEASE); }
static inline uint64_t exchange(uint64_t *p, uint64_t v) { return __atomic_exchange_n(p, v, __ATOMIC_SEQ_CST); }
static inline void full_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

static inline int compare_and_swap(uint64_t *p, uint64_t old, uint64_t v) {
    return __atomic_compare_exchange_n(p, &old, v, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static inline void prefetch(void *p, int for_write) {
    if (!for_write) {
        __builtin_prefetch(p);
        return;
    }
#if defined(__x86_64__)
    __asm__ volatile("prefetchw %0" : : "m"(*(char *)p));
#else
    __builtin_prefetch(p, 1);
#endif
}

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* From about here glibc copies with `rep movsb`, which crawls over lines that another core holds. */
enum { LONG_COPY_BETWEEN_CORES = 2048 };

static inline void copy_from_peer(char *into, const char *data, size_t size) {
#if defined(__x86_64__)
    if (size >= LONG_COPY_BETWEEN_CORES)
        for (; size >= 64; into += 64, data += 64, size -= 64) {
            const __m128i *line = (const __m128i *)data;
            __m128i a = _mm_loadu_si128(line), b = _mm_loadu_si128(line + 1);
            __m128i c = _mm_loadu_si128(line + 2), d = _mm_loadu_si128(line + 3);
            _mm_storeu_si128((__m128i *)into, a);
            _mm_storeu_si128((__m128i *)into + 1, b);
            _mm_storeu_si128((__m128i *)into + 2, c);
            _mm_storeu_si128((__m128i *)into + 3, d);
        }
#endif
    memcpy(into, data, size);
}

/* Writes past the cache, so that no line has to be won back from the reader's core. Between cores
 * that share no cache that is several times faster. Call `end_streaming` before publishing. */
static inline void stream_to_peer(char *into, const char *data, size_t size) {
#if defined(__x86_64__)
    size_t head = -(uintptr_t)into % 16;
    if (size >= head + 16) {
        memcpy(into, data, head);
        for (into += head, data += head, size -= head; size >= 16; into += 16, data += 16, size -= 16)
            _mm_stream_si128((__m128i *)into, _mm_loadu_si128((const __m128i *)data));
    }
#endif
    memcpy(into, data, size);
}

static inline void end_streaming(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

static inline double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}
