// Arithmetic on vectors of LANES floats. The file that includes this defines LANES and TARGET.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#if LANES > 4
#include <immintrin.h>
#endif

#include "jobs.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define EACH(index, count) for (ptrdiff_t index = 0; index < (count); index++)
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_VECTOR(index, count) for (ptrdiff_t index = 0; index < (count); index += LANES)

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

// Two vectors side by side, which gives a loop enough independent sums to keep the multipliers busy.
enum { PAIR = 2 * LANES };
typedef Floats Pair[2];

// Adding this rounds a small number to an integer, and leaves that in the low bits.
#define ROUNDER 12582912.0f

INLINE ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t round_up(ptrdiff_t count, ptrdiff_t step) { return (count + step - 1) / step * step; }
INLINE void *allocate(ptrdiff_t floats) { return aligned_alloc(64, round_up(4 * floats, 64)); }
INLINE Floats splat(float x) { return x - (Floats){0}; }

INLINE Mask lanes(void) {
    Mask numbers;
    EACH(lane, LANES) numbers[lane] = lane;
    return numbers;
}

// `left` floats remain in the row. Lanes beyond them are zero.
INLINE Floats load(const float *from, ptrdiff_t left) {
    Floats x;
    if (__builtin_expect(left >= LANES, 1)) return memcpy(&x, from, sizeof x), x;
#if LANES == 16
    return _mm512_maskz_loadu_ps((1u << left) - 1, from);
#elif LANES == 8
    return _mm256_maskload_ps(from, (__m256i)(lanes() < (int32_t)left));
#else
    return (Floats){left > 0 ? from[0] : 0, left > 1 ? from[1] : 0, left > 2 ? from[2] : 0, 0};
#endif
}

INLINE void store(float *to, Floats x, ptrdiff_t left) {
    if (__builtin_expect(left >= LANES, 1)) memcpy(to, &x, sizeof x);
    else EACH(lane, left) to[lane] = x[lane];
}

INLINE Floats choose(Mask mask, Floats yes, Floats no) { return (Floats)((mask & (Mask)yes) | (~mask & (Mask)no)); }
INLINE Floats larger(Floats a, Floats b) { return choose(b > a, b, a); }

// Exchanges each lane with the one whose index differs in `bit`.
INLINE Floats exchanged(Floats x, int bit) {
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)(lanes() ^ bit), x);
#elif LANES == 8
    return _mm256_permutevar8x32_ps(x, (__m256i)(lanes() ^ bit));
#else
    return (Floats){x[0 ^ bit], x[1 ^ bit], x[2 ^ bit], x[3 ^ bit]};
#endif
}

// Keeps each lane's lowest byte.
INLINE void store_bytes(uint8_t *to, Bits x) {
#if LANES == 16
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)x));
#elif LANES == 8
    __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64((__m128i *)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
    EACH(lane, LANES) to[lane] = x[lane];
#endif
}

INLINE float total(Floats x) {
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) x += exchanged(x, bit);
    return x[0];
}

// NaN stays NaN. Below -60 the result is zero, since some CPUs are very slow on subnormal numbers.
INLINE Floats exponential(Floats x) {
    x = choose(x > 87.0f, splat(87.0f), x);
    Floats shifted = x * 1.44269504f + ROUNDER, whole = shifted - ROUNDER;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED EACH(n, 7) series = series * r + terms[n];
    return choose(x < -60.0f, splat(0), series * (Floats)(((Bits)shifted + 127) << 23));
}

INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }

INLINE float sum_of_squares(const float *row, ptrdiff_t width) {
    Floats sum = {0};
    EACH_VECTOR(c, width) sum += load(row + c, width - c) * load(row + c, width - c);
    return total(sum);
}

INLINE const float *row_of(const Scaled *matrix, ptrdiff_t row) { return matrix->values + row * matrix->width; }
INLINE float scale_of(const Scaled *matrix, ptrdiff_t row) { return matrix->scales[row * matrix->scale_per_row]; }
