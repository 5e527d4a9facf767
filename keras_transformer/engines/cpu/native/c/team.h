/* Several threads on one batch. They last for one call from Python, so a fork finds none to lose. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_THREADS = 8 }; // More would only wait for memory, and each takes time to start.

typedef void Task(const void *job, int first, int end);

typedef struct {
    pthread_t helpers[MAX_THREADS];
    int helper_count;
    Task *task;
    const void *job;
    int count, part_size;
    atomic_int unclaimed, unfinished; // Both count parts.
    atomic_bool dismissed;
} Team;

void team_start(Team *team, int threads);
/* Run `task` over the items from 0 to `count`, in parts that are multiples of `unit`. */
void team_share(Team *team, Task *task, const void *job, int count, int unit);
void team_stop(Team *team);
