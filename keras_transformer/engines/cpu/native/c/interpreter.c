/* Running a list of instructions over a batch's rows. */
#include <stdlib.h>
#include <string.h>

#include "batch.h"

enum { ROWS_WORTH_SHARING = 16 };

typedef struct {
    const Batch *batch;
    const Instruction *op;
    int first_row;
    Product product;
} Job;

void *allocate(size_t bytes) {
    void *place;
    return posix_memalign(&place, LINE, bytes) ? NULL : place;
}

bool reserve_rows(Batch *batch, int count) {
    batch->row_count = count;
    if (count <= batch->capacity) return true;
    free(batch->rows), free(batch->slots), free(batch->row_scales), free(batch->bytes);
    const size_t floats = count * stride_of(batch->model.widest);
    batch->rows = allocate(count * sizeof(Row));
    batch->slots = allocate(batch->model.slots * floats * sizeof(float));
    batch->row_scales = allocate(count * sizeof(float));
    batch->bytes = allocate(floats);
    batch->capacity = batch->rows && batch->slots && batch->row_scales && batch->bytes ? count : 0;
    return batch->capacity;
}

float *row_in(const Batch *batch, int slot, int width, int row) {
    if (slot < 0) return NULL;
    return batch->slots + slot * (batch->row_count * stride_of(batch->model.widest)) + row * stride_of(width);
}

/* The keys and values that a layer of the decoder has of one token of a source. */
static char *remembered(const Batch *batch, int layer, int sentence, int position) {
    const size_t tokens = batch->source_starts[batch->sentences];
    const size_t place = layer * tokens + batch->source_starts[sentence] + position;
    return batch->memory + place * cached_size(&batch->model);
}

static void keep(const Model *model, char *restrict place, const float *restrict keys_and_values) {
    if (model->cached_bytes == sizeof(float)) {
        memcpy(place, keys_and_values, model->key_value_width * sizeof(float));
        return;
    }
    for (int i = 0, width = model->key_value_width; i < width; i++) {
        uint32_t bits;
        memcpy(&bits, keys_and_values + i, sizeof bits);
        const uint16_t rounded = (bits + 0x8000) >> 16; // A bfloat16 is a float's upper half.
        memcpy(place + i * sizeof rounded, &rounded, sizeof rounded);
    }
}

/* A token's embedding is a column of a matrix, so that a tied output layer needs no second copy. */
static void embed(const Instruction *op, Row row, float *restrict y) {
    const int width = op->outputs;
    const char *column = op->matrix + row.id / PANEL * depth_of(op) * LINE + row.id % PANEL * 4;
    if (op->sums) {
        const float scale = op->scales[row.id];
        for (int i = 0; i < width; i++) y[i] = (int8_t)column[i / 4 * LINE + i % 4] * scale;
    } else {
        for (int i = 0; i < width; i++) memcpy(y + i, column + (size_t)i * LINE, sizeof(float));
    }
    for (int i = 0; i < width; i++) y[i] *= op->number;
    for (int i = 0; op->bias && i < width; i++) y[i] += op->bias[(size_t)row.position * width + i];
}

static void attend(const Batch *batch, const Instruction *op, int index, const float *x, float *y) {
    const Row row = batch->rows[index];
    const int source_length = batch->source_starts[row.sentence + 1] - batch->source_starts[row.sentence];
    const char *keys[MAX_POSITIONS + PANEL];
    Attention attention = {.queries = x, .position = row.position, .keys = keys, .y = y};
    const bool is_causal = op->operation == SELF_ATTENTION && op->layer >= 0;
    attention.count = is_causal ? row.position + 1 : source_length;

    const size_t stride = cached_size(&batch->model);
    attention.in_bfloat16 = batch->model.cached_bytes < 4 && (op->operation == CROSS_ATTENTION || row.entry);
    const float *own_keys = x + op->heads * op->d_k;
    if (op->operation == CROSS_ATTENTION) {
        const char *first = remembered(batch, op->layer, row.sentence, 0);
        for (int j = 0; j < attention.count; j++) keys[j] = first + j * stride;
        if (batch->weights) {
            const size_t place = ((size_t)index * batch->model.layers + op->layer) * op->heads;
            attention.weights = batch->weights + place * batch->weights_stride;
            attention.weights_stride = batch->weights_stride;
        }
    } else if (row.entry) {
        keep(&batch->model, row.entry->layers + op->layer * stride, own_keys);
        int j = row.position;
        for (const Entry *entry = row.entry; entry; entry = entry->previous)
            keys[j--] = entry->layers + op->layer * stride;
    } else {
        const float *first = own_keys - row.position * stride_of(op->inputs);
        for (int j = 0; j < attention.count; j++) keys[j] = (const char *)(first + j * stride_of(op->inputs));
    }
    batch->kernels->attend(op, &attention);
}

static void run_rows(const void *argument, int first, int end) {
    const Job *job = argument;
    const Batch *batch = job->batch;
    const Instruction *op = job->op;
    for (int index = first; index < end; index++) {
        const Row row = batch->rows[index];
        const float *x = row_in(batch, op->x, op->inputs, index);
        float *y = row_in(batch, op->y, op->outputs, index);
        switch (op->operation) {
        case EMBED: embed(op, row, y); break;
        case REMEMBER:
            keep(&batch->model, remembered(batch, op->layer, row.sentence, row.position), x);
            break;
        case SELF_ATTENTION:
        case CROSS_ATTENTION: attend(batch, op, index, x, y); break;
        default:
            batch->kernels->transform(op, x, row_in(batch, op->other, op->outputs, index), y, row.position);
        }
    }
}

static void quantize_rows(const void *argument, int first, int end) {
    const Job *job = argument;
    const Batch *batch = job->batch;
    const Instruction *op = job->op;
    for (int index = first; index < end; index++) {
        const float *x = row_in(batch, op->x, op->inputs, job->first_row + index);
        uint8_t *bytes = batch->bytes + index * job->product.x_stride;
        batch->row_scales[index] = batch->kernels->quantize(op, x, bytes);
    }
}

static void multiply_columns(const void *argument, int first, int end) {
    const Job *job = argument;
    job->batch->kernels->multiply(&job->product, first, end);
}

void run_product(Batch *batch, const Instruction *op, int first_row, int rows, float *y, size_t y_stride) {
    Job job = {batch, op, first_row, {.op = op, .rows = rows, .y = y, .y_stride = y_stride}};
    job.product.residual = row_in(batch, op->other, op->outputs, first_row);
    if (op->sums) {
        job.product.x = (const char *)batch->bytes;
        job.product.x_stride = stride_of(op->inputs);
        job.product.row_scales = batch->row_scales;
        team_share(&batch->team, quantize_rows, &job, rows, ROWS_WORTH_SHARING);
    } else {
        job.product.x = (const char *)row_in(batch, op->x, op->inputs, first_row);
        job.product.x_stride = stride_of(op->inputs) * sizeof(float);
    }
    team_share(&batch->team, multiply_columns, &job, round_up(op->outputs, BLOCK), BLOCK);
}

void run_program(Batch *batch, const Instruction *program) {
    for (const Instruction *op = program; op->operation != END; op++) {
        if (op->operation == PRODUCT) {
            float *y = row_in(batch, op->y, op->outputs, 0);
            run_product(batch, op, 0, batch->row_count, y, stride_of(op->outputs));
        } else {
            const bool is_costly = op->operation == SELF_ATTENTION || op->operation == CROSS_ATTENTION;
            const Job job = {.batch = batch, .op = op};
            team_share(&batch->team, run_rows, &job, batch->row_count, is_costly ? 2 : ROWS_WORTH_SHARING);
        }
    }
}
