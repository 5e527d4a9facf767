/* AVX2 with FMA: nearly every x86-64 processor since 2013. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#include "vectors.h"

enum { ROWS = 4, VECTORS = 2, SIGNED_BYTES = false };

INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }

INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }

INLINE Ints add_products(Ints sums, Ints x, Ints weights) {
    // Two products are added in 16 bits. They fit because a weight has only 7.
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)x, (__m256i)weights);
    return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

INLINE void store_lowest_bytes(uint8_t *place, Ints x) {
    const __m256i bytes = (__m256i)(x & 255);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
    _mm_storel_epi64((void *)place, _mm_packus_epi16(shorts, shorts));
}

INLINE Bits load_shorts(const void *place) { return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(place)); }

#include "kernels.h"

static bool is_supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

const Kernels avx2_kernels = KERNELS("avx2", is_supported);
#endif
