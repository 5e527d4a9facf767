#include "team.h"

#include <sched.h>

#include "program.h"

enum { SPINS = 100 }; // A part takes microseconds, which is less than waking a thread would.

static void wait_briefly(int *spins) {
#ifdef __x86_64__
    __builtin_ia32_pause(); // This leaves the core's other hardware thread its share.
#endif
    if (++*spins < SPINS) return;
    *spins = 0;
    sched_yield();
}

/* Whoever is free takes the next part, so a thread that has no core holds nobody up. */
static bool run_a_part(Team *team) {
    int left = atomic_load(&team->unclaimed);
    while (left && !atomic_compare_exchange_weak(&team->unclaimed, &left, left - 1)) {}
    if (!left) return false;
    // The job cannot change until this part is finished.
    const int first = round_up(team->count, team->part_size) - left * team->part_size;
    team->task(team->job, first, left == 1 ? team->count : first + team->part_size);
    atomic_fetch_sub(&team->unfinished, 1);
    return true;
}

static void *help(void *argument) {
    Team *team = argument;
    for (int spins = 0; !atomic_load(&team->dismissed);)
        if (!run_a_part(team)) wait_briefly(&spins);
    return NULL;
}

void team_start(Team *team, int threads) {
    atomic_store(&team->dismissed, false);
    team->helper_count = 0;
    // If the system refuses a thread, the others do its share.
    while (team->helper_count + 1 < threads && team->helper_count + 1 < MAX_THREADS &&
           !pthread_create(&team->helpers[team->helper_count], NULL, help, team))
        team->helper_count++;
}

void team_share(Team *team, Task *task, const void *job, int count, int unit) {
    if (!team->helper_count || count <= unit) {
        task(job, 0, count);
        return;
    }
    const int most_parts = 2 * (team->helper_count + 1);
    team->task = task;
    team->job = job;
    team->count = count;
    team->part_size = round_up((count + most_parts - 1) / most_parts, unit);
    const int parts = (count + team->part_size - 1) / team->part_size;
    atomic_store(&team->unfinished, parts);
    atomic_store(&team->unclaimed, parts);
    while (run_a_part(team)) {}
    for (int spins = 0; atomic_load(&team->unfinished);) wait_briefly(&spins);
}

void team_stop(Team *team) {
    atomic_store(&team->dismissed, true);
    while (team->helper_count) pthread_join(team->helpers[--team->helper_count], NULL);
}
