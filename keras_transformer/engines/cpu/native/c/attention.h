/* Equation 1 for one token. Its keys come as a list of addresses, so no cache is ever gathered or padded. */

// A head's work is a chain of results that wait for each other, so a few heads take each stage together.
enum { HEADS_AT_ONCE = 4 };

INLINE Floats load_cached(const char *token, int index, const bool in_bfloat16) {
    return in_bfloat16 ? (Floats)(load_shorts(token + index * 2) << 16) : load(token + index * 4);
}

/* The products of one head's query with LANES keys, which begin `offset` numbers after their addresses. */
INLINE Floats score_keys(const float *query, const char *const *keys, int offset, int d_k,
                         const bool in_bfloat16) {
    Floats sums[LANES];
    UNROLLED for (int j = 0; j < LANES; j++) sums[j] = all(0);
    for (int i = 0; i < d_k; i += LANES) {
        UNROLLED for (int j = 0; j < LANES; j++) {
            const Floats key = load_cached(keys[j], offset + i, in_bfloat16);
            sums[j] += first_lanes(load(query + i), d_k - i, 0) * first_lanes(key, d_k - i, 0);
        }
    }
    // Adding neighbours again and again leaves key j's total in lane j.
    UNROLLED for (int left = LANES / 2; left; left /= 2)
        UNROLLED for (int j = 0; j < left; j++) sums[j] = add_pairs(sums[2 * j], sums[2 * j + 1]);
    return sums[0];
}

/* The weighted sum of so many `vectors` of each value. */
INLINE void weigh_values(const Attention *attention, const float *odds, float factor, int offset, float *y,
                         const int vectors, const bool in_bfloat16) {
    Floats sums[4] = {all(0), all(0), all(0), all(0)};
    for (int j = 0; j < attention->count; j++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[v] += odds[j] * load_cached(attention->keys[j], offset + v * LANES, in_bfloat16);
    UNROLLED for (int v = 0; v < vectors; v++) store(y + v * LANES, sums[v] * factor);
}

/* Turn scores into their exponentials, and return what those are to be multiplied by. */
INLINE float soften(float *scores, int count) {
    Floats tops = load(scores), sums = all(0);
    for (int j = LANES; j < count; j += LANES) tops = larger(tops, load(scores + j));
    const float top = largest_of(tops);
    for (int j = 0; j < count; j += LANES) {
        const Floats odds = exponential(load(scores + j) - top);
        store(scores + j, odds);
        sums += odds;
    }
    return 1 / sum_of(sums);
}

INLINE void attend_as(const Instruction *op, const Attention *attention, const int d_k, const int d_v,
                      const bool in_bfloat16) {
    const int count = attention->count, group_size = op->heads / op->groups;
    const float scale = 1 / sqrtf(d_k);
    const char **keys = attention->keys;
    _Alignas(LINE) float odds[HEADS_AT_ONCE][(MAX_POSITIONS / PANEL + 1) * PANEL];
    float factors[HEADS_AT_ONCE];
    for (int j = count; j % LANES; j++) keys[j] = keys[0];

    for (int first = 0; first < op->heads; first += HEADS_AT_ONCE) {
        const int heads = op->heads - first < HEADS_AT_ONCE ? op->heads - first : HEADS_AT_ONCE;
        for (int h = 0, head = first; h < heads; h++, head++) {
            const size_t biases = head * stride_of(2 * MAX_POSITIONS) + MAX_POSITIONS - attention->position;
            const int offset = head / group_size * d_k;
            const float *query = attention->queries + head * d_k;
            for (int j = 0; j < count; j += LANES) {
                Floats scores = score_keys(query, keys + j, offset, d_k, in_bfloat16) * scale;
                if (op->bias) scores += load(op->bias + biases + j);
                store(odds[h] + j, first_lanes(scores, count - j, -INFINITY));
            }
        }
        for (int h = 0; h < heads; h++) factors[h] = soften(odds[h], count);
        for (int h = 0, head = first; h < heads; h++, head++) {
            for (int j = 0; attention->weights && j < count; j++)
                attention->weights[head * attention->weights_stride + j] = odds[h][j] * factors[h];
            // The last vector may spill into the next head's place, which that head then overwrites.
            const int offset = op->groups * d_k + head / group_size * d_v;
            float *y = attention->y + head * d_v;
            int i = 0;
            for (; i + 4 * LANES <= d_v; i += 4 * LANES)
                weigh_values(attention, odds[h], factors[h], offset + i, y + i, 4, in_bfloat16);
            for (; i + 2 * LANES <= d_v; i += 2 * LANES)
                weigh_values(attention, odds[h], factors[h], offset + i, y + i, 2, in_bfloat16);
            for (; i < d_v; i += LANES)
                weigh_values(attention, odds[h], factors[h], offset + i, y + i, 1, in_bfloat16);
        }
    }
}

/* The usual widths get code of their own, without loops over a head. */
KERNEL void attend(const Instruction *op, const Attention *attention) {
    const int width = op->d_k == op->d_v ? op->d_k : 0;
    if (attention->in_bfloat16 && width == 64) attend_as(op, attention, 64, 64, true);
    else if (attention->in_bfloat16) attend_as(op, attention, op->d_k, op->d_v, true);
    else if (width == 64) attend_as(op, attention, 64, 64, false);
    else if (width == 32) attend_as(op, attention, 32, 32, false);
    else attend_as(op, attention, op->d_k, op->d_v, false);
}
