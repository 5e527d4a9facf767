/* Vectors of LANES floats or integers, in the notation that GCC and Clang share.
 *
 * The kernels are written once over these. An instruction set's file defines LANES and TARGET, includes this,
 * defines the few functions that need its own instructions, and then includes kernels.h.
 */
#include <math.h>
#include <string.h>

#include "program.h"

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

#if LANES == 16
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif LANES == 8
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15
#else
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#endif

#ifdef __clang__
#define PICK(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define PICK(a, b, lanes) __builtin_shuffle(a, b, (Ints){lanes})
#endif

// Adding this rounds a small float to an integer, which is then in the sum's lowest bits.
#define ROUNDER 12582912.0f

INLINE Floats larger(Floats a, Floats b);
INLINE bool any(Ints mask);
/* Each lane gains the products of its four bytes of x with its four of `weights`. */
INLINE Ints add_products(Ints sums, Ints x, Ints weights);
INLINE void store_lowest_bytes(uint8_t *place, Ints x);
/* LANES numbers of 16 bits, each in a lane of its own. */
INLINE Bits load_shorts(const void *place);

INLINE Floats load(const void *place) {
    Floats x;
    memcpy(&x, place, sizeof x);
    return x;
}

INLINE void store(float *place, Floats x) { memcpy(place, &x, sizeof x); }

INLINE Floats all(float x) { return x - (Floats){0}; }

INLINE Floats where(Ints mask, Floats a, Floats b) { return (Floats)(((Ints)a & mask) | ((Ints)b & ~mask)); }

INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

/* x, with `filler` in all but its first `count` lanes. */
INLINE Floats first_lanes(Floats x, int count, float filler) {
    return __builtin_expect(count >= LANES, 1) ? x : where((Ints){EVENS} < 2 * count, x, all(filler));
}

/* The sums of neighbouring lanes: those of a, and then those of b. */
INLINE Floats add_pairs(Floats a, Floats b) { return PICK(a, b, EVENS) + PICK(a, b, ODDS); }

INLINE float sum_of(Floats x) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) x = add_pairs(x, x);
    return x[0];
}

INLINE float largest_of(Floats x) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) x = larger(PICK(x, x, EVENS), PICK(x, x, ODDS));
    return x[0];
}

/* e^x as 2^n e^r, for x up to 88. It is 0 below -60, because subnormal numbers are very slow. */
INLINE Floats exponential(Floats x) {
    Floats rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; // The two parts of log 2 keep r exact.
    Floats series = r * (1.0f / 720) + 1.0f / 120;
    series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    return where(x < -60.0f, all(0), series * (Floats)(((Bits)rounded + 127) << 23));
}
