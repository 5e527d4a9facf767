/* The state of one batch of sentences. Functions that return false have run out of memory. */
#pragma once

#include "program.h"
#include "team.h"

/* One token's keys and values in all of the decoder's layers. Hypotheses that share a past share its entries,
 * so a new beam copies nothing, and an entry is used again once no hypothesis descends from it. */
typedef struct Entry {
    struct Entry *previous;
    int users, id;
    _Alignas(LINE) char layers[];
} Entry;

/* A token on its way through the model. In a search, it is the newest one of a hypothesis. */
typedef struct {
    int id, position, sentence;
    Entry *entry; // NULL if the sentence's other tokens are the neighbouring rows.
} Row;

typedef struct {
    Model model;
    const Kernels *kernels;
    Team team;
    int threads;

    int sentences;
    int *source_starts; // Where each sentence begins among all the sources' tokens, and where the last ends.
    char *memory;       // The sources' keys and values, [layers][tokens].

    Row *rows;
    int row_count;
    Row *hypotheses, *next_hypotheses; // Only their `sentence`, `position` and `entry` count.
    int hypothesis_count;
    Entry *spare_entries;

    int capacity; // How many rows the slots hold.
    float *slots, *row_scales, *logits;
    uint8_t *bytes;

    float *weights; // If not NULL, it gets the cross-attention, [rows][layers][heads][weights_stride].
    size_t weights_stride;
} Batch;

/* The bytes of one token's keys and values in one layer. */
static inline size_t cached_size(const Model *model) {
    return stride_of(model->key_value_width) * model->cached_bytes;
}

/* interpreter.c */
void *allocate(size_t bytes);
bool reserve_rows(Batch *batch, int count);
float *row_in(const Batch *batch, int slot, int width, int row);
void run_program(Batch *batch, const Instruction *program);
void run_product(Batch *batch, const Instruction *op, int first_row, int rows, float *y, size_t y_stride);

/* batch.c */
Batch *batch_new(const Model *model, const Kernels *kernels, int threads, int sentences,
                 const int64_t *lengths, int most_hypotheses);
void batch_free(Batch *batch);
bool batch_encode(Batch *batch, int first_sentence, int end_sentence, const int64_t *ids);
bool batch_read(Batch *batch, const int64_t *lengths, const int64_t *ids, const int64_t *wanted,
                float *log_probs, float *states);
bool batch_decode(Batch *batch, const int64_t *ids);
bool batch_step(Batch *batch, const int64_t *ids, float *log_probs, float *states);
void batch_reorder(Batch *batch, const int64_t *parents, int count);
void batch_history(const Batch *batch, int64_t *ids, int length);
int compute_logits(Batch *batch, int first_row, int unit);

/* choosing.c */
typedef struct {
    int width, beam_size;     // How many hypotheses a sentence has, and how many it is to get.
    int end_id;
    const uint8_t *forbidden; // For each id.
    float *so_far, *endings;  // [sentences][width]: the log-probabilities without and with the end mark.
    float *best;              // [sentences][beam_size], best first, and so are the next two.
    int64_t *parents, *ids;
} Choice;

int batch_advance(Batch *batch, const int64_t *ids, const Choice *choice, int most_unseen);
