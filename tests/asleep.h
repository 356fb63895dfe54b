/* Seeing that a thread has blocked, which proves that its call waits where a pause would only guess. */
#ifndef TESTS_ASLEEP_H
#define TESTS_ASLEEP_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

/* The kernel's letter for the thread's state, or 0 once it has ended. */
static inline char thread_state(int thread)
{
	char path[64], state = 0;

	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", thread);

	FILE *file = fopen(path, "re");

	if (!file)
		return 0;
	if (fscanf(file, "%*s %*s %c", &state) != 1)
		state = 0;
	fclose(file);
	return state;
}

/* `*thread` is 0 until the thread stores its id there. False if it ends instead, or stays busy. */
static inline bool falls_asleep(const atomic_int *thread)
{
	enum { NAP_US = 100, NAPS = 200000 };

	for (int naps = 0; naps < NAPS; naps++, usleep(NAP_US)) {
		int id = *thread, state = id ? thread_state(id) : 'R';

		if (state == 'S' || !state)
			return state;
	}
	return false;
}

#endif
