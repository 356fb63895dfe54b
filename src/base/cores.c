#include "base/cores.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/stack.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SAMPLE_PERIOD (2 * MILLISECOND)

/* A timer's thread is often ready for a moment, so one crowded sample means little. */
enum { CROWDED_SAMPLES = 3, MOST_CROWDING = 8, TEXT_SIZE = 512 };

static _Atomic uint64_t sample_at;
static int usable, online;
static atomic_int samples[CROWDED_SAMPLES], runnable; /* the least of those */

/* Kept open. Each opening would take the lowest free number for a moment, which a program with one
 * thread may be counting on: close(1), then dup(). */
static struct kept_file load;

static char *read_text(const char *path, char text[TEXT_SIZE])
{
	return fd_read_text(path, text, TEXT_SIZE);
}

static long within_quota(long cores, long quota, long period)
{
	return quota > 0 && period > 0 ? MIN(cores, quota / period) : cores;
}

/* Version 2 has it in the process's group or any above. A container sees version 1's at the top. */
static long limit_by_quota(long cores)
{
	char groups[TEXT_SIZE], path[2 * TEXT_SIZE], text[TEXT_SIZE];
	char *group = strstr(read_text("/proc/self/cgroup", groups), "0::/"), *end;

	if (group)
		group[strcspn(group, "\n")] = '\0';
	for (; group; *end = '\0') {
		snprintf(path, sizeof path, "/sys/fs/cgroup%s/cpu.max", group + strlen("0::"));

		long quota = strtol(read_text(path, text), &end, 10);

		cores = within_quota(cores, quota, strtol(end, NULL, 10));
		if (!(end = strrchr(group, '/')))
			break;
	}

	long quota = strtol(read_text("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", text), NULL, 10);

	return within_quota(cores, quota,
			    strtol(read_text("/sys/fs/cgroup/cpu/cpu.cfs_period_us", text), NULL, 10));
}

void cores_start(void)
{
	if (fd_is_kept(&load))
		return;
	online = (int)sysconf(_SC_NPROCESSORS_ONLN);
	usable = (int)limit_by_quota(online);
	fd_keep(&load, "/proc/loadavg", O_RDONLY);
}

static void sample(void *unused)
{
	char text[TEXT_SIZE] = "";
	const char *field = text;

	(void)unused;
	if (fd_is_kept(&load))
		FD_USE(load.fd, syscall(SYS_pread64, number, text, sizeof text - 1, 0L));
	for (int i = 0; i < 3 && field; i++)
		field = strchr(field + 1, ' ');

	int latest = field ? (int)strtol(field, NULL, 10) : 0, least = latest;

	for (int i = 0; i < CROWDED_SAMPLES; i++) {
		samples[i] = i + 1 < CROWDED_SAMPLES ? samples[i + 1] : latest;
		least = MIN(least, samples[i]);
	}
	runnable = least;
}

void cores_review(uint64_t now)
{
	uint64_t due = atomic_load_explicit(&sample_at, memory_order_relaxed);

	if (UNLIKELY(now >= due) &&
	    atomic_compare_exchange_strong(&sample_at, &due, now + SAMPLE_PERIOD))
		stack_call_deep(sample, NULL);
}

bool cores_are_free(uint64_t now)
{
	cores_review(now);
	return usable > 1 && runnable <= online;
}

unsigned cores_crowding(void)
{
	int cores = online, threads = runnable;

	return cores && threads > 2 * cores ? (unsigned)MIN(threads / cores, MOST_CROWDING) : 1;
}
