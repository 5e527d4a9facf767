/* What works on one row at a time: norms, activations, rotary positions, and the passes over logits. */

/* LayerNorm, or RMSNorm if there is no beta. */
INLINE void normalize(const Instruction *op, const float *x, float *y) {
    const int width = op->inputs;
    const float *gamma = op->scales, *beta = op->bias;
    Floats sums = all(0), squares = all(0);
    for (int i = 0; beta && i < width; i += LANES) sums += first_lanes(load(x + i), width - i, 0);
    const float mean = beta ? sum_of(sums) / width : 0;
    for (int i = 0; i < width; i += LANES) {
        Floats centred = first_lanes(load(x + i) - mean, width - i, 0);
        squares += centred * centred;
    }
    const float factor = 1 / sqrtf(sum_of(squares) / width + op->number);
    for (int i = 0; i < width; i += LANES)
        store(y + i, (load(x + i) - mean) * factor * load(gamma + i) + (beta ? load(beta + i) : all(0)));
}

/* log(sum(e^x)). It also gives the `largest` of x. */
KERNEL float log_sum_exp(const float *x, int width, float *largest) {
    const int whole = width / (2 * LANES) * (2 * LANES);
    Floats tops = all(-INFINITY), sums = all(0);
    for (int i = 0; i < whole; i += 2 * LANES) tops = larger(tops, larger(load(x + i), load(x + i + LANES)));
    for (int i = whole; i < width; i += LANES)
        tops = larger(tops, first_lanes(load(x + i), width - i, -INFINITY));
    const float top = *largest = largest_of(tops);
    for (int i = 0; i < whole; i += 2 * LANES)
        sums += exponential(load(x + i) - top) + exponential(load(x + i + LANES) - top);
    for (int i = whole; i < width; i += LANES)
        sums += first_lanes(exponential(load(x + i) - top), width - i, 0);
    return top + logf(sum_of(sums));
}

KERNEL void subtract(float *x, int width, float amount) {
    for (int i = 0; i < width; i += LANES) store(x + i, load(x + i) - amount);
}

/* The first index from `first` on whose x is above the threshold, or `end`, which is a multiple of BLOCK. */
KERNEL int find_above(const float *x, int first, int end, float threshold) {
    for (int start = first / LANES * LANES; start < end; start += LANES) {
        if (!any(load(x + start) > threshold)) continue;
        for (int i = start > first ? start : first; i < start + LANES; i++)
            if (x[i] > threshold) return i;
    }
    return end;
}

INLINE Floats sigmoid(Floats x) {
    const Floats small = exponential(-absolute(x));
    return where(x < 0, small, all(1)) / (1 + small);
}

/* x Φ(x), with erfc by formula 7.1.26 of Abramowitz and Stegun, whose error is under 1.5e-7. */
INLINE Floats gelu(Floats x) {
    const Floats z = absolute(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    Floats series = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
    const Floats tail = 0.5f * (series * t + 0.254829592f) * t * exponential(-z * z);
    return x * where(x < 0, tail, 1 - tail);
}

/* The activations of published models are in vectors. activations.c has the rare ones. */
INLINE void activate(const Instruction *op, const float *x, float *y) {
    const int width = op->outputs, kind = op->activation;
    float largest, total = kind == SOFTMAX || kind == LOG_SOFTMAX ? log_sum_exp(x, width, &largest) : 0;
    for (int i = 0; kind != SPARSEMAX && i < width; i += LANES) {
        const Floats own = load(x + i);
        switch (kind) {
        case GELU: store(y + i, gelu(own)); break;
        case GELU_TANH: store(y + i, own * sigmoid(1.59576912f * (own + 0.044715f * own * own * own))); break;
        case SILU: store(y + i, own * sigmoid(own)); break;
        case GLU: store(y + i, own * sigmoid(load(x + width + i))); break;
        case SOFTMAX: store(y + i, exponential(own - total)); break;
        case LOG_SOFTMAX: store(y + i, own - total); break;
        default:
            for (int lane = i; lane < i + LANES; lane++) y[lane] = activate_number(kind, x[lane]);
        }
    }
    if (kind == SPARSEMAX) sparsemax(x, y, width);
}

/* Turn each pair of dimensions of the queries and keys, which are at the start of the row. */
INLINE void rotate(const Instruction *op, float *restrict row, int position) {
    const int d_k = op->d_k;
    const float *cosines = op->scales + position * d_k, *sines = op->bias + position * d_k;
    for (float *head = row; head < row + (op->heads + op->groups) * d_k; head += d_k) {
        for (int i = 0; i < d_k; i += 2) {
            const float first = head[i], second = head[i + 1];
            head[i] = first * cosines[i] + second * sines[i];
            head[i + 1] = second * cosines[i + 1] + first * sines[i + 1];
        }
    }
}

KERNEL void transform(const Instruction *op, const float *x, const float *other, float *y, int position) {
    switch (op->operation) {
    case NORMALIZE: normalize(op, x, y); break;
    case ACTIVATE: activate(op, x, y); break;
    case ROTATE: rotate(op, y, position); break;
    case MULTIPLY:
        for (int i = 0; i < op->outputs; i += LANES) store(y + i, load(x + i) * load(other + i));
    }
}
