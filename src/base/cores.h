/* Whether waiting by spinning would take a core from anyone. Any thread may ask. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Before the others, and again in a child of fork(). */
void cores_start(void);

/* The host has two cores or more, the cgroup's quota allows two, and lately no more threads have been
 * ready to run than there are cores. */
bool cores_are_free(uint64_t now);

/* How many threads want each core, up to 8, if that is more than two. Otherwise 1. It is as of the last
 * review, which cores_are_free() also makes. */
unsigned cores_crowding(void);
void cores_review(uint64_t now);
