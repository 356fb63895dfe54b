/* A process whose main thread has called pthread_exit() ends with its last thread. roi's threads never
 * end, and they block every signal, so one more watches for the program's to be gone. */
#include "base/clock.h"
#include "base/log.h"
#include "base/loop.h"
#include "verbs/hooks/hook.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define INTERVAL (50 * MILLISECOND)

enum { LINE_SIZE = 256 };

/* Each holds the process that it is true of, so that a child of fork() starts afresh. */
static _Atomic pid_t without_main, with_device, watched;

/* What follows `field` in a thread's status, or "". */
static const char *read_status(pid_t thread, const char *field, char line[LINE_SIZE])
{
	snprintf(line, LINE_SIZE, "/proc/self/task/%d/status", thread);

	FILE *status = fopen(line, "re");
	bool found = false;

	if (!status)
		return "";
	while (!found && fgets(line, LINE_SIZE, status))
		found = !strncmp(line, field, strlen(field));
	fclose(status);
	return found ? line + strlen(field) : "";
}

/* A program's threads have its name unless it gives them others, and that may start like ours. */
static bool is_ours(pid_t thread)
{
	char line[LINE_SIZE], main_line[LINE_SIZE];
	const char *name = read_status(thread, "Name:\t", line);

	return !strncmp(name, "roi-", strlen("roi-")) &&
	       strcmp(name, read_status(getpid(), "Name:\t", main_line)) != 0;
}

struct census {
	long count, sum_of_ids;
};

static struct census count_ours(void)
{
	DIR *threads = opendir("/proc/self/task");
	struct census ours = {0};

	for (struct dirent *entry; threads && (entry = readdir(threads));) {
		pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);

		if (thread && is_ours(thread)) {
			ours.count++;
			ours.sum_of_ids += thread;
		}
	}
	if (threads)
		closedir(threads);
	return ours;
}

/* A listing can miss a thread while others come and go, but the kernel's total cannot. The main
 * thread stays in that total, as a zombie. */
static bool only_ours_are_left(void)
{
	char line[LINE_SIZE];

	if (*read_status(getpid(), "State:\t", line) != 'Z')
		return false;

	struct census before = count_ours();

	return strtol(read_status(getpid(), "Threads:\t", line), NULL, 10) == before.count + 1 &&
	       count_ours().sum_of_ids == before.sum_of_ids;
}

static void *watch(void *unused)
{
	(void)unused;
	while (!only_ours_are_left())
		nanosleep(&(struct timespec){.tv_nsec = INTERVAL}, NULL);
	exit(EXIT_SUCCESS);
}

static void note(_Atomic pid_t *fact)
{
	pid_t self = getpid();

	*fact = self;
	if (without_main == self && with_device == self && atomic_exchange(&watched, self) != self &&
	    thread_start("roi-exit", watch, NULL))
		log_warn("cannot start a thread, so the process will outlive the program's last");
}

void last_thread_note_device(void)
{
	note(&with_device);
}

HOOK(void, pthread_exit, void *result)
{
	if (gettid() == getpid())
		note(&without_main);
	NEXT(pthread_exit)(result);
}
