/* 64-bit Arm with the dot product: Apple Silicon, Graviton 2 and later, Raspberry Pi 5. */
#ifdef __aarch64__
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define LANES 4
#include "vectors.h"

enum { ROWS = 5, VECTORS = 4, SIGNED_BYTES = true };

INLINE Floats larger(Floats a, Floats b) { return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }

INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }

INLINE Ints add_products(Ints sums, Ints x, Ints weights) {
    // Older versions of Clang declare the intrinsic only if the whole file may use it.
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(weights));
    return sums;
}

INLINE void store_lowest_bytes(uint8_t *place, Ints x) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) place[lane] = x[lane];
}

INLINE Bits load_shorts(const void *place) { return (Bits)vmovl_u16(vld1_u16(place)); }

#include "kernels.h"

static bool is_supported(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

const Kernels neon_kernels = KERNELS("neon", is_supported);
#endif
