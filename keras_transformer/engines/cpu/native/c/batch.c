/* A batch from its sources to its end: encoding, reading whole targets, and the steps of a search. */
#include "batch.h"

#include <stdlib.h>
#include <string.h>

static int logit_width(const Batch *batch) { return round_up(batch->model.output->outputs, BLOCK); }

Batch *batch_new(const Model *model, const Kernels *kernels, int threads, int sentences,
                 const int64_t *lengths, int most_hypotheses) {
    Batch *batch = calloc(1, sizeof(Batch));
    if (!batch) return NULL;
    batch->model = *model;
    batch->kernels = kernels;
    batch->threads = threads;
    batch->sentences = sentences;
    size_t tokens = 0;
    for (int sentence = 0; sentence < sentences; sentence++) tokens += lengths[sentence];
    batch->source_starts = calloc(sentences + 1, sizeof(int));
    batch->memory = allocate(model->layers * tokens * cached_size(model));
    batch->logits = allocate((size_t)model->logit_rows * logit_width(batch) * sizeof(float));
    batch->hypotheses = allocate(most_hypotheses * sizeof(Row));
    batch->next_hypotheses = allocate(most_hypotheses * sizeof(Row));
    if (!batch->source_starts || !batch->memory || !batch->logits || !batch->hypotheses ||
        !batch->next_hypotheses) {
        batch_free(batch);
        return NULL;
    }
    for (int sentence = 0; sentence < sentences; sentence++) {
        batch->source_starts[sentence + 1] = batch->source_starts[sentence] + lengths[sentence];
        batch->hypotheses[batch->hypothesis_count++] = (Row){.sentence = sentence};
    }
    return batch;
}

static void release(Batch *batch, Entry *entry) {
    while (entry && !--entry->users) {
        Entry *previous = entry->previous;
        entry->previous = batch->spare_entries;
        batch->spare_entries = entry;
        entry = previous;
    }
}

void batch_free(Batch *batch) {
    batch_reorder(batch, NULL, 0);
    for (Entry *entry = batch->spare_entries, *next; entry; entry = next) {
        next = entry->previous;
        free(entry);
    }
    free(batch->source_starts), free(batch->memory), free(batch->hypotheses), free(batch->next_hypotheses);
    free(batch->rows), free(batch->slots), free(batch->row_scales), free(batch->bytes), free(batch->logits);
    free(batch);
}

/* `ids` has all sources end to end. */
bool batch_encode(Batch *batch, int first_sentence, int end_sentence, const int64_t *ids) {
    const int *starts = batch->source_starts;
    if (!reserve_rows(batch, starts[end_sentence] - starts[first_sentence])) return false;
    Row *row = batch->rows;
    for (int sentence = first_sentence; sentence < end_sentence; sentence++)
        for (int token = starts[sentence]; token < starts[sentence + 1]; token++)
            *row++ = (Row){.id = ids[token], .position = token - starts[sentence], .sentence = sentence};
    run_program(batch, batch->model.encoder);
    return true;
}

/* Fill `logits` for as many rows from `first_row` on as it holds, in whole `unit`s. Returns how many. */
int compute_logits(Batch *batch, int first_row, int unit) {
    const int most = batch->model.logit_rows / unit * unit, left = batch->row_count - first_row;
    const int rows = left < most ? left : most;
    run_product(batch, batch->model.output, first_row, rows, batch->logits, logit_width(batch));
    return rows;
}

static void copy_states(const Batch *batch, float *states) {
    const Instruction *op = batch->model.output;
    for (int index = 0; states && index < batch->row_count; index++)
        memcpy(states + (size_t)index * op->inputs, row_in(batch, op->x, op->inputs, index),
               op->inputs * sizeof(float));
}

/* One pass over whole targets, which lie end to end. It gives the log-probability of each `wanted` id. */
bool batch_read(Batch *batch, const int64_t *lengths, const int64_t *ids, const int64_t *wanted,
                float *log_probs, float *states) {
    int count = 0;
    for (int sentence = 0; sentence < batch->sentences; sentence++) count += lengths[sentence];
    if (!reserve_rows(batch, count)) return false;
    for (int sentence = 0, index = 0; sentence < batch->sentences; sentence++)
        for (int position = 0; position < lengths[sentence]; position++, index++)
            batch->rows[index] = (Row){.id = ids[index], .position = position, .sentence = sentence};
    run_program(batch, batch->model.decoder);
    copy_states(batch, states);

    const int width = logit_width(batch);
    for (int index = 0; index < count;) {
        const float *logits = batch->logits;
        for (int left = compute_logits(batch, index, 1); left; left--, index++, logits += width) {
            float largest;
            log_probs[index] = logits[wanted[index]] - batch->kernels->log_sum_exp(logits, width, &largest);
        }
    }
    return true;
}

/* Give each hypothesis one more token, and run the decoder on those, up to its states. */
bool batch_decode(Batch *batch, const int64_t *ids) {
    if (!reserve_rows(batch, batch->hypothesis_count)) return false;
    const size_t size = sizeof(Entry) + batch->model.layers * cached_size(&batch->model);
    for (int index = 0; index < batch->hypothesis_count; index++) {
        Row *hypothesis = &batch->hypotheses[index];
        Entry *entry = batch->spare_entries;
        if (entry) batch->spare_entries = entry->previous;
        else if (!(entry = allocate(size))) return false;
        entry->previous = hypothesis->entry; // The new entry takes over the hypothesis's use of that one.
        entry->users = 1;
        entry->id = hypothesis->id = ids[index];
        hypothesis->entry = entry;
        batch->rows[index] = *hypothesis;
        hypothesis->position++;
    }
    run_program(batch, batch->model.decoder);
    return true;
}

/* A step that gives all log-probabilities, for a search that has constraints to apply. */
bool batch_step(Batch *batch, const int64_t *ids, float *log_probs, float *states) {
    if (!batch_decode(batch, ids)) return false;
    copy_states(batch, states);
    const int width = logit_width(batch);
    run_product(batch, batch->model.output, 0, batch->row_count, log_probs, width);
    for (int index = 0; index < batch->row_count; index++, log_probs += width) {
        float largest;
        batch->kernels->subtract(log_probs, width, batch->kernels->log_sum_exp(log_probs, width, &largest));
    }
    return true;
}

void batch_reorder(Batch *batch, const int64_t *parents, int count) {
    Row *old = batch->hypotheses, *new = batch->next_hypotheses;
    for (int index = 0; index < count; index++) {
        new[index] = old[parents[index]];
        if (new[index].entry) new[index].entry->users++;
    }
    for (int index = 0; index < batch->hypothesis_count; index++) release(batch, old[index].entry);
    batch->hypotheses = new;
    batch->next_hypotheses = old;
    batch->hypothesis_count = count;
}

/* The last `length` ids of each hypothesis. */
void batch_history(const Batch *batch, int64_t *ids, int length) {
    for (int index = 0; index < batch->hypothesis_count; index++, ids += length) {
        const Entry *entry = batch->hypotheses[index].entry;
        for (int j = length - 1; j >= 0; j--, entry = entry->previous) ids[j] = entry->id;
    }
}
