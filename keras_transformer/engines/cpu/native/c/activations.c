/* Keras's rarer activations, with its default constants, one number at a time. */
#include <math.h>

#include "program.h"

static float clip(float x, float least, float most) { return fminf(fmaxf(x, least), most); }

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

float activate_number(int activation, float x) {
    switch (activation) {
    case RELU: return fmaxf(x, 0);
    case CELU:
    case ELU: return x > 0 ? x : expm1f(x);
    case EXPONENTIAL: return expf(x);
    case HARD_SHRINK: return fabsf(x) > 0.5f ? x : 0;
    case HARD_SIGMOID: return clip(x / 6 + 0.5f, 0, 1);
    case HARD_SILU: return x * clip(x / 6 + 0.5f, 0, 1);
    case HARD_TANH: return clip(x, -1, 1);
    case LEAKY_RELU: return x > 0 ? x : 0.2f * x;
    case LOG_SIGMOID: return -softplus(-x);
    case MISH: return x * tanhf(softplus(x));
    case RELU6: return clip(x, 0, 6);
    case SELU: return 1.05070098f * (x > 0 ? x : 1.67326324f * expm1f(x));
    case SIGMOID: return 1 / (1 + expf(-x));
    case SOFT_SHRINK: return x - clip(x, -0.5f, 0.5f);
    case SOFTPLUS: return softplus(x);
    case SOFTSIGN: return x / (1 + fabsf(x));
    case SPARSE_PLUS: return x <= -1 ? 0 : x < 1 ? (x + 1) * (x + 1) / 4 : x;
    case SPARSE_SIGMOID: return clip(x / 2 + 0.5f, 0, 1);
    case SQUAREPLUS: return (x + sqrtf(x * x + 4)) / 2;
    case TANH: return tanhf(x);
    case TANH_SHRINK: return x - tanhf(x);
    default: return x;
    }
}

/* Michelot's method: raise the threshold until what exceeds it sums to 1. */
void sparsemax(const float *x, float *y, int width) {
    float threshold = -INFINITY;
    for (int before = width + 1;;) {
        float sum = 0;
        int count = 0;
        for (int i = 0; i < width; i++)
            if (x[i] > threshold) sum += x[i], count++;
        if (!count || count >= before) break;
        threshold = (sum - 1) / count;
        before = count;
    }
    for (int i = 0; i < width; i++) y[i] = fmaxf(x[i] - threshold, 0);
}
