"""The arithmetic of collectives, in loops that the compiler vectorises."""

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

ctypedef fused unsigned_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused signed_t:
    int8_t
    int16_t
    int32_t
    int64_t

ctypedef fused real_t:
    float
    double

cdef extern from * nogil:
    """
    #if defined(__x86_64__)
    #include <cpuid.h>
    #include <immintrin.h>

    static int has_f16c(void) {
        unsigned a, b, c, d;
        return __builtin_cpu_supports("avx") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    }

    __attribute__((target("avx,f16c")))
    static size_t widen_by_f16c(float* into, const uint16_t* values, size_t count) {
        size_t i = 0;
        for (; i + 8 <= count; i += 8)
            _mm256_storeu_ps(into + i, _mm256_cvtph_ps(_mm_loadu_si128((__m128i*)(values + i))));
        return i;
    }

    __attribute__((target("avx,f16c")))
    static size_t narrow_by_f16c(uint16_t* into, const float* values, size_t count) {
        const __m128i magnitude = _mm_set1_epi16(0x7FFF), infinity = _mm_set1_epi16(0x7C00);
        size_t i = 0;
        for (; i + 8 <= count; i += 8) {
            __m128i half = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
            __m128i is_nan = _mm_cmpgt_epi16(_mm_and_si128(half, magnitude), infinity);
            /* A NaN loses its payload, as it does in software. */
            half = _mm_andnot_si128(_mm_srli_epi16(is_nan, 7), half);
            _mm_storeu_si128((__m128i*)(into + i), half);
        }
        return i;
    }
    #else
    #define has_f16c() 0
    #define widen_by_f16c(into, values, count) 0
    #define narrow_by_f16c(into, values, count) 0
    #endif
    """
    bint has_f16c()
    # These return how many they have converted, and leave up to seven.
    size_t widen_by_f16c(float* into, uint16_t* values, size_t count)
    size_t narrow_by_f16c(uint16_t* into, float* values, size_t count)

cdef bint F16C = has_f16c()

cdef union Word:
    float real
    uint32_t bits

cdef enum:
    RUN = 4096  # bytes of a partial result, which stay in the nearest cache


cdef void pair_unsigned(Operator operator, unsigned_t* into, unsigned_t* a, unsigned_t* b,
                        size_t count) noexcept nogil:
    cdef size_t i
    if operator == SUM:
        for i in range(count):
            into[i] = a[i] + b[i]
    elif operator == PROD:
        for i in range(count):
            into[i] = <unsigned_t>(<uint64_t>a[i] * b[i])
    elif operator == MIN:
        for i in range(count):
            into[i] = min(a[i], b[i])
    elif operator == MAX:
        for i in range(count):
            into[i] = max(a[i], b[i])
    elif operator == AND:
        for i in range(count):
            into[i] = a[i] & b[i]
    elif operator == OR:
        for i in range(count):
            into[i] = a[i] | b[i]
    else:
        for i in range(count):
            into[i] = a[i] ^ b[i]


cdef void pair_signed(Operator operator, signed_t* into, signed_t* a, signed_t* b,
                      size_t count) noexcept nogil:
    """Only an order depends on the sign."""
    cdef size_t i
    if operator == MIN:
        for i in range(count):
            into[i] = min(a[i], b[i])
    else:
        for i in range(count):
            into[i] = max(a[i], b[i])


cdef void pair_real(Operator operator, real_t* into, real_t* a, real_t* b,
                    size_t count) noexcept nogil:
    """As in NumPy, a NaN wins."""
    cdef size_t i
    cdef real_t x, y
    if operator == PROD:
        for i in range(count):
            into[i] = a[i] * b[i]
    elif operator == MIN:
        for i in range(count):
            x, y = a[i], b[i]
            into[i] = x if (x <= y) | (x != x) else y
    elif operator == MAX:
        for i in range(count):
            x, y = a[i], b[i]
            into[i] = x if (x >= y) | (x != x) else y
    else:
        for i in range(count):
            into[i] = a[i] + b[i]


cdef void multiply_complex(real_t* into, real_t* a, real_t* b, size_t count) noexcept nogil:
    cdef size_t i
    for i in range(0, count, 2):
        into[i], into[i + 1] = a[i] * b[i] - a[i + 1] * b[i + 1], a[i] * b[i + 1] + a[i + 1] * b[i]


cdef void divide(real_t* values, size_t count, int divisor) noexcept nogil:
    cdef size_t i
    for i in range(count):
        values[i] /= <real_t>divisor


cdef void pair_bool(Operator operator, uint8_t* into, uint8_t* a, uint8_t* b,
                    size_t count) noexcept nogil:
    cdef size_t i
    cdef uint8_t least = 2 if operator == PROD or operator == MIN or operator == AND else 1
    cdef uint8_t most = 1 if operator == XOR else 2, trues
    for i in range(count):
        trues = <uint8_t>(a[i] != 0) + <uint8_t>(b[i] != 0)
        into[i] = (trues >= least) & (trues <= most)


cdef void pair(Number number, Operator operator, void* into, void* a, void* b,
               size_t size) noexcept nogil:
    if INT8 <= number <= INT64 and operator != MIN and operator != MAX:
        number = <Number>(<int>number + <int>UINT8 - <int>INT8)
    if number == COMPLEX64 and operator == PROD:
        multiply_complex(<float*>into, <float*>a, <float*>b, size // 4)
    elif number == COMPLEX128 and operator == PROD:
        multiply_complex(<double*>into, <double*>a, <double*>b, size // 8)
    elif number == FLOAT32 or number == COMPLEX64:
        pair_real(operator, <float*>into, <float*>a, <float*>b, size // 4)
    elif number == FLOAT64 or number == COMPLEX128:
        pair_real(operator, <double*>into, <double*>a, <double*>b, size // 8)
    elif number == BOOL:
        pair_bool(operator, <uint8_t*>into, <uint8_t*>a, <uint8_t*>b, size)
    elif number == UINT8:
        pair_unsigned[uint8_t](operator, <uint8_t*>into, <uint8_t*>a, <uint8_t*>b, size)
    elif number == UINT16:
        pair_unsigned[uint16_t](operator, <uint16_t*>into, <uint16_t*>a, <uint16_t*>b, size // 2)
    elif number == UINT32:
        pair_unsigned[uint32_t](operator, <uint32_t*>into, <uint32_t*>a, <uint32_t*>b, size // 4)
    elif number == UINT64:
        pair_unsigned[uint64_t](operator, <uint64_t*>into, <uint64_t*>a, <uint64_t*>b, size // 8)
    elif number == INT8:
        pair_signed[int8_t](operator, <int8_t*>into, <int8_t*>a, <int8_t*>b, size)
    elif number == INT16:
        pair_signed[int16_t](operator, <int16_t*>into, <int16_t*>a, <int16_t*>b, size // 2)
    elif number == INT32:
        pair_signed[int32_t](operator, <int32_t*>into, <int32_t*>a, <int32_t*>b, size // 4)
    else:
        pair_signed[int64_t](operator, <int64_t*>into, <int64_t*>a, <int64_t*>b, size // 8)


# Floats of 16 bits. Cases are chosen by masks, since a branch would keep a loop scalar.

cdef inline uint32_t choose(bint condition, uint32_t a, uint32_t b) noexcept nogil:
    cdef uint32_t mask = -<uint32_t>condition
    return a & mask | b & ~mask


cdef inline float from_half(uint32_t half) noexcept nogil:
    cdef int32_t magnitude = half & 0x7FFF
    cdef Word word, subnormal
    subnormal.real = <float>magnitude * <float>(1.0 / (1 << 24))
    word.bits = (magnitude << 13) + choose(magnitude >= 0x7C00, 224U << 23, 112U << 23)
    word.bits = choose(magnitude < 0x400, subnormal.bits, word.bits) | (half & 0x8000U) << 16
    return word.real


cdef inline uint16_t to_half(float real) noexcept nogil:
    cdef Word word, subnormal
    cdef int32_t magnitude
    cdef uint32_t half
    word.real = real
    subnormal.bits = magnitude = word.bits & 0x7FFFFFFFU
    subnormal.real += <float>0.5  # whose last bit is that of a subnormal half, so this rounds
    half = (<uint32_t>magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13
    half = choose(magnitude < 113 << 23, subnormal.bits - (126U << 23), half)
    half = choose(magnitude >= 143 << 23, choose(magnitude > 255 << 23, 0x7E00, 0x7C00), half)
    return half | word.bits >> 16 & 0x8000U


cdef void widen(Number number, float* into, uint16_t* values, size_t count) noexcept nogil:
    cdef size_t i
    cdef Word word
    if number == FLOAT16:
        for i in range(widen_by_f16c(into, values, count) if F16C else 0, count):
            into[i] = from_half(values[i])
        return
    for i in range(count):
        word.bits = <uint32_t>values[i] << 16
        into[i] = word.real


cdef void narrow(Number number, uint16_t* into, float* values, size_t count) noexcept nogil:
    """To the nearest, and from a tie to the even one."""
    cdef size_t i
    cdef Word word
    if number == FLOAT16:
        for i in range(narrow_by_f16c(into, values, count) if F16C else 0, count):
            into[i] = to_half(values[i])
        return
    for i in range(count):
        word.real = values[i]
        into[i] = choose(
            word.real != word.real, 0x7FC0, (word.bits + 0x7FFFU + (word.bits >> 16 & 1U)) >> 16
        )


cdef void reduce_halves(Number number, Operator operator, char* into, char** operands, int count,
                        size_t start, size_t size) noexcept nogil:
    cdef float partial[RUN >> 1]
    cdef float wide[RUN >> 1]
    cdef size_t items = size // 2
    cdef int index
    widen(number, partial, <uint16_t*>(operands[0] + start), items)
    for index in range(1, count):
        widen(number, wide, <uint16_t*>(operands[index] + start), items)
        pair_real(operator, &partial[0], &partial[0], &wide[0], items)
    if operator == MEAN:
        divide(&partial[0], items, count)
    narrow(number, <uint16_t*>(into + start), partial, items)


cdef void reduce_run(Number number, Operator operator, char* into, char** operands, int count,
                     size_t start, size_t size) noexcept nogil:
    """Only the last step writes to `into`, which may be a later operand."""
    cdef double partial[RUN >> 3]
    cdef void* so_far = operands[0] + start
    cdef void* target
    cdef int index
    for index in range(1, count):
        target = <void*>(into + start) if index + 1 == count else <void*>partial
        pair(number, operator, target, so_far, operands[index] + start, size)
        so_far = target
    if operator == MEAN and (number == FLOAT32 or number == COMPLEX64):
        divide(<float*>(into + start), size // 4, count)
    elif operator == MEAN:
        divide(<double*>(into + start), size // 8, count)


cdef void reduce(Number number, Operator operator, char* into, char** operands, int count,
                 size_t size) noexcept nogil:
    cdef size_t start = 0, run
    if count == 1:
        if into != operands[0]:
            memcpy(into, operands[0], size)
        return
    while start < size:
        run = min(size - start, <size_t>RUN)
        if number == FLOAT16 or number == BFLOAT16:
            reduce_halves(number, operator, into, operands, count, start, run)
        else:
            reduce_run(number, operator, into, operands, count, start, run)
        start += run
