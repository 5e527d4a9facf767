/* Choosing each sentence's likeliest continuations, without ever storing log-probabilities. */
#include <math.h>
#include <string.h>
#include <time.h>

#include "batch.h"

#define IMPOSSIBLE -1e9f
#define LONGEST_CALL 0.02 // In seconds. Python then sees whether the request was cancelled.

typedef struct {
    const Batch *batch;
    const Choice *choice;
    int first_sentence; // The one whose logits come first.
} Job;

static void choose_for(const Batch *batch, const Choice *choice, int sentence, const float *logits) {
    const Kernels *kernels = batch->kernels;
    const int size = batch->model.output->outputs, width = round_up(size, BLOCK);
    const int last = choice->beam_size - 1;
    float *best = choice->best + sentence * choice->beam_size;
    int64_t *parents = choice->parents + sentence * choice->beam_size;
    int64_t *ids = choice->ids + sentence * choice->beam_size;
    for (int k = 0; k <= last; k++) best[k] = IMPOSSIBLE, parents[k] = sentence * choice->width, ids[k] = 0;

    for (int row = sentence * choice->width; row < (sentence + 1) * choice->width; row++, logits += width) {
        float largest;
        const float total = kernels->log_sum_exp(logits, width, &largest), so_far = choice->so_far[row];
        choice->endings[row] = so_far + (logits[choice->end_id] - total);
        // Only a logit above the threshold can beat the worst that is kept. Many hypotheses have none.
        for (int id = 0;; id++) {
            const float threshold = best[last] - so_far + total;
            id = largest > threshold ? kernels->find_above(logits, id, width, threshold) : size;
            if (id >= size) break;
            const float log_prob = so_far + (logits[id] - total);
            if (choice->forbidden[id] || !(log_prob > best[last])) continue;
            int k = last;
            for (; k && best[k - 1] < log_prob; k--)
                best[k] = best[k - 1], parents[k] = parents[k - 1], ids[k] = ids[k - 1];
            best[k] = log_prob, parents[k] = row, ids[k] = id;
        }
    }
}

static void choose_for_sentences(const void *argument, int first, int end) {
    const Job *job = argument;
    const size_t floats = job->choice->width * round_up(job->batch->model.output->outputs, BLOCK);
    for (int index = first; index < end; index++)
        choose_for(job->batch, job->choice, job->first_sentence + index, job->batch->logits + index * floats);
}

static bool any_may_end(const Choice *choice, int rows) {
    for (int row = 0; row < rows; row++) {
        const float *best = choice->best + row / choice->width * choice->beam_size;
        if (choice->endings[row] >= best[choice->beam_size - 1]) return true;
    }
    return false;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Take a step and fill in the `choice`. While no hypothesis may end there is nothing for Python to decide, so
 * up to `most_unseen` choices are taken up here. Returns how many were, or -1 if memory ran out. */
int batch_advance(Batch *batch, const int64_t *ids, const Choice *choice, int most_unseen) {
    const int rows = batch->hypothesis_count;
    const double deadline = seconds() + LONGEST_CALL;
    for (int unseen = 0;; unseen++) {
        if (!batch_decode(batch, ids)) return -1;
        for (int row = 0, count; row < rows; row += count) {
            count = compute_logits(batch, row, choice->width);
            const Job job = {batch, choice, row / choice->width};
            team_share(&batch->team, choose_for_sentences, &job, count / choice->width, 1);
        }
        if (unseen == most_unseen || any_may_end(choice, rows) || seconds() > deadline) return unseen;
        batch_reorder(batch, choice->parents, rows);
        memcpy(choice->so_far, choice->best, rows * sizeof(float));
        ids = choice->ids;
    }
}
