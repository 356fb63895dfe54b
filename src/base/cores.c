#include "base/cores.h"

#include "base/clock.h"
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
enum { CROWDED_SAMPLES = 3, TEXT_SIZE = 512 };

static _Atomic uint64_t sample_at;
static atomic_int crowded, usable, online;

/* Empty if it cannot be read. Not an owned descriptor, which would cost more than the read. */
static char *read_text(const char *path, char text[TEXT_SIZE])
{
	long fd = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
	long length = fd < 0 ? 0 : syscall(SYS_read, fd, text, TEXT_SIZE - 1);

	if (fd >= 0)
		syscall(SYS_close, fd);
	text[MAX(length, 0)] = '\0';
	return text;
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

static void sample(void *unused)
{
	char text[TEXT_SIZE];
	const char *field = text;

	(void)unused;
	if (!online) {
		long cores = sysconf(_SC_NPROCESSORS_ONLN);

		usable = (int)limit_by_quota(cores);
		online = (int)cores;
	}
	read_text("/proc/loadavg", text);
	for (int i = 0; i < 3 && field; i++)
		field = strchr(field + 1, ' ');
	crowded = field && strtol(field, NULL, 10) > online ? MIN(crowded + 1, CROWDED_SAMPLES) : 0;
}

bool cores_are_free(uint64_t now)
{
	uint64_t due = atomic_load_explicit(&sample_at, memory_order_relaxed);

	if (UNLIKELY(now >= due) &&
	    atomic_compare_exchange_strong(&sample_at, &due, now + SAMPLE_PERIOD))
		stack_call_deep(sample, NULL);
	return usable > 1 && crowded < CROWDED_SAMPLES;
}
