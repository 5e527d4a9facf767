/* Matrix products in float32 and int8. A tile of ROWS rows by VECTORS vectors stays in registers.
 *
 * Each sum is taken in the same order in any tile, so a row's result never depends on the other rows.
 */

enum { TILE_COLUMNS = VECTORS * LANES, TILE_PANELS = TILE_COLUMNS / PANEL };

/* A row becomes bytes from 0 to 255, and its zero becomes 128 if it is signed. Where the processor
 * multiplies signed bytes, they are all 128 less. */
INLINE int zero_point(const Instruction *op) { return (op->is_signed ? 128 : 0) - (SIGNED_BYTES ? 128 : 0); }

/* Each row has a scale of its own, which is returned: its largest magnitude. */
KERNEL float quantize(const Instruction *op, const float *x, uint8_t *bytes) {
    const int width = op->inputs;
    Floats magnitudes = all(1e-30f);
    for (int i = 0; i < width; i += LANES)
        magnitudes = larger(magnitudes, absolute(first_lanes(load(x + i), width - i, 0)));
    const float largest = largest_of(magnitudes), factor = (op->is_signed ? 127 : 255) / largest;
    const float shift = ROUNDER + zero_point(op);
    for (int i = 0; i < width; i += LANES)
        store_lowest_bytes(bytes + i, (Ints)(load(x + i) * factor + shift));
    return largest;
}

/* `rows` and `in_int8` are constants wherever this is inlined, so its inner loops vanish. */
INLINE void multiply_tile(const Product *product, int row, int column, uintptr_t upcoming, size_t pace,
                          const int rows, const bool in_int8) {
    const Instruction op = *product->op;
    const size_t panel_bytes = depth_of(&op) * LINE, x_stride = product->x_stride;
    const char *x = product->x + row * x_stride, *line = op.matrix + column / PANEL * panel_bytes;
    Floats floats[ROWS][VECTORS];
    Ints ints[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) floats[r][v] = all(0), ints[r][v] = (Ints){0};

    for (const char *end = line + panel_bytes; line < end; line += LINE, upcoming += pace, x += 4) {
        Floats weights[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            weights[v] = load(line + v * LANES / PANEL * panel_bytes + v * LANES % PANEL * 4);
        UNROLLED for (int panel = 0; panel < TILE_PANELS; panel++)
            __builtin_prefetch((const void *)(upcoming + panel * panel_bytes));
        UNROLLED for (int r = 0; r < rows; r++) {
            float number;
            int32_t four_bytes;
            memcpy(&number, x + r * x_stride, 4);
            memcpy(&four_bytes, x + r * x_stride, 4);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                if (in_int8) ints[r][v] = add_products(ints[r][v], four_bytes + (Ints){0}, (Ints)weights[v]);
                else floats[r][v] += number * weights[v];
            }
        }
    }

    const Product own = *product; // The compiler knows that no store changes a copy.
    const Floats least = all(op.activation == RELU ? 0 : -INFINITY);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const int at = column + v * LANES;
        const Floats bias = load(op.bias + at), scales = in_int8 ? load(op.scales + at) : all(1);
        const Ints offsets = in_int8 ? (Ints)load(op.sums + at) * zero_point(&op) : (Ints){0};
        UNROLLED for (int r = 0; r < rows; r++) {
            const size_t place = (row + r) * own.y_stride + at;
            const Floats rounded = __builtin_convertvector(ints[r][v] - offsets, Floats) * scales;
            const Floats sum = in_int8 ? rounded * own.row_scales[row + r] : floats[r][v];
            const Floats y = larger(least, sum + bias);
            store(own.y + place, own.residual ? y + load(own.residual + place) : y);
        }
    }
}

#define TILE_OF(count)                                                                                       \
    case count:                                                                                              \
        if (count <= ROWS && in_int8) multiply_tile(product, row, column, upcoming, pace, count, true);      \
        if (count <= ROWS && !in_int8) multiply_tile(product, row, column, upcoming, pace, count, false);    \
        break;

/* The weights are read from memory once, and serve all rows while they are in the cache. */
KERNEL void multiply(const Product *product, int first_column, int end_column) {
    const Instruction *op = product->op;
    const bool in_int8 = op->sums;
    const int tiles = (product->rows + ROWS - 1) / ROWS;
    const int fewer = product->rows / tiles, taller_tiles = product->rows % tiles;
    const size_t depth = depth_of(op), pace = (LINE + tiles - 1) / tiles;
    for (int column = first_column; column < end_column; column += TILE_COLUMNS) {
        // The tiles take turns to fetch the next columns. After the last ones comes the next matrix.
        uintptr_t upcoming = (uintptr_t)op->matrix + (column / PANEL + TILE_PANELS) * depth * LINE;
        for (int tile = 0, row = 0; tile < tiles; tile++, upcoming += depth * pace) {
            const int rows = fewer + (tile < taller_tiles);
            switch (rows) { TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6) }
            row += rows;
        }
    }
}
