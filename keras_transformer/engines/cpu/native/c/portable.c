/* Any processor. The compiler turns these vectors into whatever its baseline has. */
#define TARGET
#define LANES 4
#include "vectors.h"

enum { ROWS = 2, VECTORS = 4, SIGNED_BYTES = true };

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t ShortBits __attribute__((vector_size(4 * LANES)));

INLINE Floats larger(Floats a, Floats b) { return where(a > b, a, b); }

INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE Shorts low_bytes(Ints x) { return (Shorts)((ShortBits)x << 8) >> 8; }

INLINE Ints add_products(Ints sums, Ints x, Ints weights) {
    const Shorts pairs = low_bytes(x) * low_bytes(weights) + ((Shorts)x >> 8) * ((Shorts)weights >> 8);
    return sums + ((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

INLINE void store_lowest_bytes(uint8_t *place, Ints x) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) place[lane] = x[lane];
}

INLINE Bits load_shorts(const void *place) {
    uint16_t shorts[LANES];
    memcpy(shorts, place, sizeof shorts);
    return (Bits){shorts[0], shorts[1], shorts[2], shorts[3]};
}

#include "kernels.h"

static bool is_supported(void) { return true; }

const Kernels portable_kernels = KERNELS("portable", is_supported);
