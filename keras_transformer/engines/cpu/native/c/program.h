/* What Python hands to the kernels, and what each instruction set provides.
 *
 * A model is a list of instructions over numbered slots. A slot has a row of floats for each token. Nothing
 * here checks a size or an index: builder.py and network.py have done that. library.py mirrors the structs.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LINE = 64,  // The bytes in a cache line, and in the widest vector.
    PANEL = 16, // A matrix is stored as panels of so many columns.
    BLOCK = 64, // Its columns are rounded up to a multiple of this.
    MAX_POSITIONS = 1026, // The longest translation, after its start mark and its language mark.
};

#define OPERATIONS(X)                                                                                        \
    X(END) X(EMBED) X(NORMALIZE) X(PRODUCT) X(ACTIVATE) X(MULTIPLY) X(ROTATE) X(REMEMBER) X(SELF_ATTENTION)  \
    X(CROSS_ATTENTION)

#define ACTIVATIONS(X)                                                                                       \
    X(LINEAR) X(RELU) X(GELU) X(GELU_TANH) X(SILU) X(GLU) X(SOFTMAX) X(LOG_SOFTMAX) X(SPARSEMAX) X(CELU)     \
    X(ELU) X(EXPONENTIAL) X(HARD_SHRINK) X(HARD_SIGMOID) X(HARD_SILU) X(HARD_TANH) X(LEAKY_RELU)             \
    X(LOG_SIGMOID) X(MISH) X(RELU6) X(SELU) X(SIGMOID) X(SOFT_SHRINK) X(SOFTPLUS) X(SOFTSIGN) X(SPARSE_PLUS) \
    X(SPARSE_SIGMOID) X(SQUAREPLUS) X(TANH) X(TANH_SHRINK)

#define AS_CONSTANT(name) name,
enum { OPERATIONS(AS_CONSTANT) };
enum { ACTIVATIONS(AS_CONSTANT) };

typedef struct {
    int operation;
    int x, y;            // The slots that it reads and writes.
    int other;           // A slot as wide as y, or -1. A product adds it, and MULTIPLY multiplies by it.
    int inputs, outputs; // The widths of x and y.
    int activation;      // A product can apply RELU itself.
    int is_signed;       // Whether a product's x may be negative.
    int layer;           // The decoder's layer whose keys and values it uses, or -1 in the encoder.
    int heads, groups, d_k, d_v;
    float number; // An embedding's factor, or a norm's epsilon.

    // A matrix is [panels][depth][LINE bytes]. A line has, for each of the panel's columns, either one row
    // of floats, or four rows of int8. Only int8 has `sums`, those of its columns.
    const char *matrix;
    const int32_t *sums;
    const float *scales; // Those of an int8 matrix's columns, a norm's gamma, or the rotations' cosines.
    // What is added, or NULL: a product's bias, a norm's beta, the positions' encodings, the rotations'
    // signed sines, or what each head adds to a score, [heads][offsets of a key from its query].
    const float *bias;
} Instruction;

typedef struct {
    const Instruction *encoder, *decoder; // Each stops at END.
    const Instruction *output;            // The product that turns the decoder's states into logits.
    int slots, widest;
    int layers, key_value_width; // Those of the decoder.
    int cached_bytes;            // Those of each of their numbers: 4, or 2 for bfloat16.
    int logit_rows;              // How many rows of logits to compute before they are used.
} Model;

static inline size_t round_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }

/* The floats from one row of a slot to the next. A vector that begins inside a row may always be read and
 * written whole. The odd size also spreads the rows over the cache's sets. */
static inline size_t stride_of(int width) { return round_up(width, BLOCK) + PANEL; }

/* The lines in one panel of a matrix with so many rows. */
static inline size_t depth_of(const Instruction *op) { return op->sums ? (op->inputs + 3) / 4 : op->inputs; }

/* y = activation(x matrix + bias) + residual. */
typedef struct {
    const Instruction *op;
    int rows;
    const char *x;           // Floats, or what `quantize` made of them.
    size_t x_stride;         // In bytes.
    const float *row_scales; // What `quantize` returned.
    const float *residual;   // Or NULL.
    float *y;
    size_t y_stride;
} Product;

/* One token's attention to `count` others. */
typedef struct {
    const float *queries;
    int position;
    const char **keys; // A token's values follow its keys. The list has room for PANEL more.
    bool in_bfloat16;
    int count;
    float *y;
    float *weights; // If not NULL, it gets [heads][weights_stride].
    size_t weights_stride;
} Attention;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    float (*quantize)(const Instruction *op, const float *x, uint8_t *bytes);
    void (*multiply)(const Product *product, int first_column, int end_column);
    void (*transform)(const Instruction *op, const float *x, const float *other, float *y, int position);
    void (*attend)(const Instruction *op, const Attention *attention);
    float (*log_sum_exp)(const float *x, int width, float *largest);
    void (*subtract)(float *x, int width, float amount);
    int (*find_above)(const float *x, int first, int end, float threshold);
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

float activate_number(int activation, float x);
void sparsemax(const float *x, float *y, int width);
