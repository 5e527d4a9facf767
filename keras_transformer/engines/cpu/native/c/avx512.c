/* AVX-512 with VNNI: Intel since Cascade Lake, and AMD since Zen 4. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#define LANES 16
#include "vectors.h"

enum { ROWS = 6, VECTORS = 4, SIGNED_BYTES = false };

INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }

INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

INLINE Ints add_products(Ints sums, Ints x, Ints weights) {
    // With the intrinsic, GCC copies each sum to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
    return sums;
}

INLINE void store_lowest_bytes(uint8_t *place, Ints x) {
    _mm_storeu_si128((void *)place, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE Bits load_shorts(const void *place) { return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(place)); }

#include "kernels.h"

static bool is_supported(void) {
    return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

const Kernels avx512_kernels = KERNELS("avx512", is_supported);
#endif
