/* What the programs that measure a transport without roi have in common. */
#ifndef BENCH_BARE_H
#define BENCH_BARE_H

#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PORT = 18516 };

struct run {
	size_t size, rounds;
	const char *address; /* NULL in the server */
	char *buffer;
};

/* Its pages are present. */
static inline void *allocate(size_t bytes)
{
	void *memory;

	if (posix_memalign(&memory, (size_t)getpagesize(), bytes))
		errx(EXIT_FAILURE, "out of memory");
	return memset(memory, 1, bytes);
}

/* `words` are the last of the command line: SIZE ROUNDS [ADDRESS]. */
static inline struct run start_run(int count, char **words, const char *usage)
{
	struct run run = {0};

	if ((count != 2 && count != 3) || !(run.size = strtoul(words[0], NULL, 10)) ||
	    !(run.rounds = strtoul(words[1], NULL, 10)))
		errx(2, "usage: %s SIZE ROUNDS [ADDRESS]", usage);
	run.address = words[2];
	run.buffer = allocate(run.size);
	return run;
}

static inline double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* The client prints its rounds a second. */
static inline void report_rate(const struct run *run, double start)
{
	if (run->address)
		printf("%.3f\n", (double)run->rounds / (now() - start));
}

#endif
